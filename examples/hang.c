/* An MPI program with a bug for gputally to find: in step 10 the last rank waits for a tag that nobody sends. */
#include <mpi.h>

static int rank, ranks;

/* Passes a value around the ring of ranks. */
static void exchange(double *value, int step) {
    int tag = step == 10 && rank == ranks - 1 ? 7 : 0;
    double sent = *value;
    MPI_Request request;
    MPI_Isend(&sent, 1, MPI_DOUBLE, (rank + 1) % ranks, 0, MPI_COMM_WORLD, &request);
    MPI_Recv(value, 1, MPI_DOUBLE, (rank + ranks - 1) % ranks, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double value = rank;
    for (int step = 1; step <= 20; step++) {
        exchange(&value, step);
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
