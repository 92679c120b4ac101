/* Three ranks that say how many bytes each function has moved for them. Arguments that MPI ignores hold rubbish. */
#include <mpi.h>
#include <stdio.h>

#define WORLD MPI_COMM_WORLD
#define RUBBISH 999, MPI_DATATYPE_NULL
/* The second call from a place takes the shim's faster path. */
#define TWICE(function, bytes, ...)                                                      \
    for (volatile int time = 0; time < 2; time++) function(__VA_ARGS__);                 \
    printf("{\"name\": \"%s\", \"count\": 2, \"bytes\": %d}\n", #function, 2 * (bytes)); \
    fflush(stdout)

int main(void) {
    static int out[256], in[256];
    const int counts[] = {1, 2, 3}, starts[] = {0, 10, 20};
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    const int own = counts[rank], owns[] = {own, own, own};

    TWICE(MPI_Send, 0, out, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    TWICE(MPI_Sendrecv, 24, out, 3, MPI_DOUBLE, (rank + 1) % 3, 0, in, 99, MPI_DOUBLE, (rank + 2) % 3, 0, WORLD, MPI_STATUS_IGNORE);
    TWICE(MPI_Allreduce, 28, MPI_IN_PLACE, in, 7, MPI_INT, MPI_MAX, WORLD);
    TWICE(MPI_Reduce, 4, out, in, 2, MPI_SHORT, MPI_MAX, 1, WORLD);
    TWICE(MPI_Allgather, 8, MPI_IN_PLACE, RUBBISH, in, 2, MPI_INT, WORLD);
    TWICE(MPI_Allgatherv, 4 * own, MPI_IN_PLACE, RUBBISH, in, counts, starts, MPI_INT, WORLD);
    TWICE(MPI_Alltoall, 24, out, 2, MPI_INT, in, 2, MPI_INT, WORLD);
    TWICE(MPI_Alltoallv, 12 * own, out, counts, starts, MPI_INT, in, owns, starts, MPI_INT, WORLD);
    TWICE(MPI_Reduce_scatter, 24, out, in, counts, MPI_INT, MPI_MAX, WORLD);
    if (rank == 1) {
        TWICE(MPI_Gather, 8, MPI_IN_PLACE, RUBBISH, in, 2, MPI_INT, 1, WORLD);
        TWICE(MPI_Gatherv, 4 * own, MPI_IN_PLACE, RUBBISH, in, counts, starts, MPI_INT, 1, WORLD);
        TWICE(MPI_Scatter, 8, out, 2, MPI_INT, MPI_IN_PLACE, RUBBISH, 1, WORLD);
        TWICE(MPI_Scatterv, 4 * own, out, counts, starts, MPI_INT, MPI_IN_PLACE, RUBBISH, 1, WORLD);
    } else {
        TWICE(MPI_Gather, 8, out, 2, MPI_INT, NULL, RUBBISH, 1, WORLD);
        TWICE(MPI_Gatherv, 4 * own, out, own, MPI_INT, NULL, NULL, NULL, MPI_DATATYPE_NULL, 1, WORLD);
        TWICE(MPI_Scatter, 8, NULL, RUBBISH, in, 2, MPI_INT, 1, WORLD);
        TWICE(MPI_Scatterv, 4 * own, NULL, NULL, NULL, MPI_DATATYPE_NULL, in, own, MPI_INT, 1, WORLD);
    }
    /* Each type may get the handle of the one before. */
    for (int length = 1; length <= 3; length++) {
        MPI_Datatype type;
        MPI_Type_contiguous(length, MPI_INT, &type);
        MPI_Type_commit(&type);
        TWICE(MPI_Bcast, 8 * length, in, 2, type, 0, WORLD);
        MPI_Type_free(&type);
    }
    return MPI_Finalize();
}
