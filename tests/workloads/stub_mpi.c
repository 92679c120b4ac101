#include "stub_mpi.h"

#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#ifndef ANSWER
#define ANSWER 0
#endif

int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }
int MPI_Barrier(int comm) { return 0; }
int MPI_Cancel(void *request) { return ANSWER; }

int MPI_Recv(void *buffer, int count, int type, int source, int tag, int comm, void *status) {
    char byte;
    while (read(0, &byte, 1) == 1 && byte != '\n') {
    }
    return 0;
}

int MPI_Start(void (*callback)(void)) {
    callback();
    return 0;
}
