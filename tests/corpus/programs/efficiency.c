/* Jobs that use their time well or badly, or not at all. */
#include "corpus.h"

#include <sched.h>

static void take_steps(int steps, double seconds, int count) {
    for (int step = 0; step < steps; step++) {
        compute_for(seconds);
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_MAX, WORLD);
    }
}

static void balanced(void) { take_steps(15, 0.1, 1); }
static void imbalanced(void) { take_steps(15, rank == 1 ? 0.1 : 0, 1); }
static void endless(void) { take_steps(6000, 0.1, 1); }
static void asleep(void) { sleep_for(quiet); }

static void talkative(void) {
    for (double end = now() + 1.5; !data[0];) data[0] = now() > end, take_steps(1, 0, LARGE);
}

/* The ranks all take the first CPU that they may use, and each step is a fixed amount of work. */
static void one_core(void) {
    cpu_set_t allowed, one;
    int cpu = 0;
    sched_getaffinity(0, sizeof allowed, &allowed);
    while (!CPU_ISSET(cpu, &allowed)) cpu++;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
    for (int step = 0; step < 3; step++) compute_steps(60000000), MPI_Barrier(WORLD);
}

/* Halfway, rank 0 computes until the file "resume" exists, while the others wait for it. */
static void two_halves(void) {
    balanced();
    if (rank == 0) printf("{\"halfway\": 1}\n"), fflush(stdout);
    while (rank == 0 && access("resume", F_OK)) compute_for(0.01);
    MPI_Barrier(WORLD);
    balanced();
}

MAIN(SCENARIO(balanced), SCENARIO(imbalanced), SCENARIO(endless), SCENARIO(asleep), SCENARIO(talkative),
     SCENARIO(one_core), SCENARIO(two_halves))
