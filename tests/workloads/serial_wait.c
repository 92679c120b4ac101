/* Waits in the serial library until standard input has a line. */
#include "stub_mpi.h"

int main(void) {
    MPI_Init(0, 0);
    MPI_Recv(0, 0, 0, 0, 0, 0, 0);
    return MPI_Finalize();
}
