/* Sends to nobody from device and from host memory. Prints the count and the best nanoseconds for a call. */
#include <cuda_runtime_api.h>
#include <mpi.h>
#include <stdio.h>

enum { BATCHES = 20, CALLS = 10000 };

static double cost(void *buffer) {
    double best = 1;
    for (int batch = 0; batch < BATCHES; batch++) {
        double began = MPI_Wtime();
        for (int i = 0; i < CALLS; i++) MPI_Send(buffer, 1, MPI_BYTE, MPI_PROC_NULL, 0, MPI_COMM_SELF);
        double each = (MPI_Wtime() - began) / CALLS;
        if (each < best) best = each;
    }
    return best * 1e9;
}

int main(void) {
    void *device;
    char host = 0;
    MPI_Init(NULL, NULL);
    if (cudaMalloc(&device, 256)) return 1;
    double from_device = cost(device), from_host = cost(&host);
    printf("{\"calls\": %d, \"device\": %f, \"host\": %f}\n", BATCHES * CALLS, from_device, from_host);
    MPI_Finalize();
}
