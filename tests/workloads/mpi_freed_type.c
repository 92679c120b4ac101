/* One thread frees a datatype while another is in a send of it, which MPI allows. */
#include <mpi.h>
#include <pthread.h>

#define WORLD MPI_COMM_WORLD
static MPI_Datatype pair;

static void *free_it(void *unused) {
    int word;
    MPI_Datatype copy = pair;
    MPI_Recv(&word, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&copy);
    MPI_Send(&word, 1, MPI_INT, 1, 2, WORLD);
    return unused;
}

int main(void) {
    int rank, level, data[2] = {0};
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    if (rank == 0) {
        pthread_t other;
        MPI_Type_contiguous(2, MPI_INT, &pair);
        MPI_Type_commit(&pair);
        pthread_create(&other, NULL, free_it, NULL);
        MPI_Ssend(data, 1, pair, 1, 0, WORLD);
        pthread_join(other, NULL);
    } else {
        MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(data, 1, MPI_INT, 0, 1, WORLD);
        MPI_Recv(data, 1, MPI_INT, 0, 2, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(data, 2, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    /* MPICH numbers this predefined type as it does derived ones. */
    MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_FLOAT_INT, MPI_MAXLOC, WORLD);
    return MPI_Finalize();
}
