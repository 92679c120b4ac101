/* A ring that exchanges halos and sums a residual. The last rank goes wrong in the tenth step. */
#include "corpus.h"

#include <sys/resource.h>

enum fault { NONE, TAG, COLLECTIVE, FINALIZE, ABORT, SEGFAULT, STATUS, LEAVES, KILLED };

__attribute__((noinline)) static void exchange(int expected_tag) {
    MPI_Request sent;
    MPI_Isend(data, 64, MPI_INT, (rank + 1) % ranks, 2, WORLD, &sent);
    MPI_Recv(data + 64, 64, MPI_INT, (rank + ranks - 1) % ranks, expected_tag, WORLD, MPI_STATUS_IGNORE); /* @halo */
    MPI_Wait(&sent, MPI_STATUS_IGNORE);
}

static void solve(enum fault planned) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    for (int step = 1; step <= 20; step++) {
        enum fault fault = step == 10 && rank == ranks - 1 ? planned : NONE;
        double residual = 1;
        compute_for(0.02);
        if (step == 10) note_progress();
        exchange(fault == TAG ? 7 : 2);
        if (fault == COLLECTIVE) MPI_Barrier(WORLD); /* @barrier */
        if (fault == FINALIZE) return;
        if (fault == ABORT) MPI_Abort(WORLD, 3);
        if (fault == SEGFAULT) *(volatile int *)NULL = 0;
        if (fault == STATUS) exit(4);
        if (fault == LEAVES) exit(0);
        if (fault == KILLED) raise(SIGKILL);
        MPI_Allreduce(MPI_IN_PLACE, &residual, 1, MPI_DOUBLE, MPI_SUM, WORLD); /* @residual */
    }
}

static void correct(void) { solve(NONE); }
static void tag(void) { solve(TAG); }
static void collective(void) { solve(COLLECTIVE); }
static void finalize(void) { solve(FINALIZE); }
static void aborts(void) { solve(ABORT); }
static void segfault(void) { solve(SEGFAULT); }
static void status(void) { solve(STATUS); }
static void leaves(void) { solve(LEAVES); }
static void killed(void) { solve(KILLED); }

MAIN(SCENARIO(correct), SCENARIO(tag), SCENARIO(collective), SCENARIO(finalize), SCENARIO(aborts),
     SCENARIO(segfault), SCENARIO(status), SCENARIO(leaves), SCENARIO(killed))
