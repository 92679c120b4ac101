/* An independent profile, through the PMPI interface, of the calls that LAMMPS makes most. */
#include <mpi.h>
#include <stdio.h>

#define FUNCTIONS(each)                                                                                              \
    each(Send, (const void *a, int b, MPI_Datatype c, int d, int e, MPI_Comm f), (a, b, c, d, e, f))                 \
    each(Irecv, (void *a, int b, MPI_Datatype c, int d, int e, MPI_Comm f, MPI_Request *g), (a, b, c, d, e, f, g))   \
    each(Wait, (MPI_Request *a, MPI_Status *b), (a, b))                                                              \
    each(Barrier, (MPI_Comm a), (a))                                                                                 \
    each(Bcast, (void *a, int b, MPI_Datatype c, int d, MPI_Comm e), (a, b, c, d, e))                                \
    each(Allreduce, (const void *a, void *b, int c, MPI_Datatype d, MPI_Op e, MPI_Comm f), (a, b, c, d, e, f))       \
    each(Sendrecv, (const void *a, int b, MPI_Datatype c, int d, int e, void *f, int g, MPI_Datatype h, int i, int j, \
                    MPI_Comm k, MPI_Status *l), (a, b, c, d, e, f, g, h, i, j, k, l))

#define WRAP(name, parameters, arguments)       \
    static double seconds_##name;               \
    static long count_##name;                   \
    int MPI_##name parameters {                 \
        double start = PMPI_Wtime();            \
        int result = PMPI_##name arguments;     \
        seconds_##name += PMPI_Wtime() - start; \
        count_##name++;                         \
        return result;                          \
    }
FUNCTIONS(WRAP)

#define PRINT(name, ...) \
    printf("{\"name\": \"MPI_" #name "\", \"count\": %ld, \"seconds\": %f}\n", count_##name, seconds_##name), fflush(stdout);

int MPI_Finalize(void) {
    FUNCTIONS(PRINT)
    return PMPI_Finalize();
}
