/* Ranks whose call fails, and whose error handler takes its time or jumps out of the call. */
#include "corpus.h"

#include <setjmp.h>

static jmp_buf escape;
static MPI_Comm failing;

static void check(MPI_Comm *comm, int *code) {
    int class;
    MPI_Error_class(*code, &class);
    if (*comm != failing || class != MPI_ERR_COUNT) abort();
}

static void pause_and_return(MPI_Comm *comm, int *code, ...) { check(comm, code), sleep_for(quiet); }

static void jump(MPI_Comm *comm, int *code, ...) { check(comm, code), longjmp(escape, 1); }

/* The same handler may be made any number of times. */
static void fail_with(MPI_Comm_errhandler_function *function) {
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &failing);
    for (int round = 0; round < 20; round++) {
        MPI_Comm_create_errhandler(function, &handler), MPI_Comm_set_errhandler(failing, handler);
        MPI_Errhandler_free(&handler);
    }
    if (rank == 0 && !setjmp(escape)) MPI_Recv(data, -1, MPI_INT, 1, 3, failing, MPI_STATUS_IGNORE);
}

static void slow_handler(void) { fail_with(pause_and_return), MPI_Barrier(WORLD); }

static void pause_after_a_jump(void) {
    fail_with(jump);
    if (rank == 0) sleep_for(quiet);
    MPI_Barrier(WORLD);
}

static void deadlock_after_a_jump(void) { fail_with(jump), receive_from(1 - rank, 0); }

MAIN(SCENARIO(slow_handler), SCENARIO(pause_after_a_jump), SCENARIO(deadlock_after_a_jump))
