/* What all of the corpus's C programs share. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void sleep_for(double seconds) {
    struct timespec left = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left)) {}
}

static inline void compute_steps(long steps) {
    static __thread volatile double state = 0.25;
    double value = state;
    while (steps--) value = 3.8 * value * (1 - value);
    state = value;
}

static inline void compute_for(double seconds) {
    for (double end = now() + seconds; now() < end;) compute_steps(10000);
}

static inline pthread_t start_thread(void *(*body)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, NULL)) abort();
    return thread;
}

/* Tells the runner that progress ends here. The last such line of any rank counts. */
static inline void note_progress(void) { printf("{\"progress\": %f}\n", now()), fflush(stdout); }

/* Ends a process that outlives its test, which cannot reach it if the test itself is killed. */
static inline void die_with_parent(void) { prctl(PR_SET_PDEATHSIG, SIGKILL), alarm(600); }

/* The length of a quiet phase. */
static inline double quiet_seconds(void) { return getenv("QUIET_SECONDS") ? atof(getenv("QUIET_SECONDS")) : 5; }
