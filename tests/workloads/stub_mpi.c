#include "stub_mpi.h"

#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#ifndef ANSWER
#define ANSWER 0
#endif

int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }
int MPI_Session_init(int info, int handler, int *session) { return 0; }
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

void mpi_init_(int *error) {
    *error = MPI_Init(NULL, NULL);
    usleep(500000);
}

void mpi_finalize_(int *error) { *error = MPI_Finalize(); }

void mpi_recv_(void *buffer, int *count, int *type, int *source, int *tag, int *comm, void *status, int *error) {
    *error = MPI_Recv(buffer, *count, *type, *source, *tag, *comm, status);
}

void mpi_recv_f08ts_(void **descriptor, int *count, int *type, int *source, int *tag, int *comm, void *status, int *error) {
    int code = MPI_Recv(*descriptor, *count, *type, *source, *tag, *comm, status);
    if (error) *error = code;
}
