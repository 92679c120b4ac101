/* Waits in MPI, inside a region, for a line of input. It prints for how long by the node's clock. */
#include "../../shim/include/gputally.h"
#include <stdio.h>
#include <time.h>

#include "stub_mpi.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
    MPI_Init(0, 0);
    puts("ready"), fflush(stdout);
    double began = now();
    gputally_region_begin("wait");
    MPI_Recv(0, 0, 0, 0, 0, 0, 0);
    gputally_region_end("wait");
    printf("{\"mpi\": %f}\n", now() - began);
    MPI_Finalize();
}
