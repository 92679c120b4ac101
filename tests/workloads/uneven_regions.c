/* Enters a region for each argument, in which rank 1 waits longer each time for rank 0. */
#include <gputally.h>
#include <mpi.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 1; i < argc; i++) {
        gputally_region_begin(argv[i]);
        usleep(rank == 0 ? i * 100000 : 50000);
        MPI_Barrier(MPI_COMM_WORLD);
        gputally_region_end(argv[i]);
    }
    MPI_Finalize();
}
