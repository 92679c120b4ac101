/* Uses the CPU between two lines of input, and prints its own account of that. Usage: cpu_use PATTERN
 *
 *   crowded    three threads that share one CPU
 *   brief      threads and children that come and go
 *   measured   a child that calls MPI itself, and so is not in the account
 *   second     one thread, without waiting for input
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "stub_mpi.h"

#define IS(name) (!strcmp(argv[1], name))

static pthread_barrier_t all_done;
static double queued[3];

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void burn(double length) {
    for (double until = seconds(CLOCK_THREAD_CPUTIME_ID) + length; seconds(CLOCK_THREAD_CPUTIME_ID) < until;) {}
}

static double children(void) {
    struct rusage use;
    getrusage(RUSAGE_CHILDREN, &use);
    return use.ru_utime.tv_sec + use.ru_stime.tv_sec + (use.ru_utime.tv_usec + use.ru_stime.tv_usec) / 1e6;
}

static void *brief(void *unused) { return burn(0.02), unused; }

/* A thread that never sleeps is queued whenever it does not run. */
static void *crowded(void *waited) {
    burn(0.3);
    *(double *)waited = seconds(CLOCK_MONOTONIC) - *(double *)waited - seconds(CLOCK_THREAD_CPUTIME_ID);
    pthread_barrier_wait(&all_done);
    pause();
    return 0;
}

static void child(double length, int calls_mpi) {
    if (fork() == 0) {
        if (calls_mpi) MPI_Barrier(0);
        burn(length);
        _exit(0);
    }
    wait(0);
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    burn(0.3);
    MPI_Init(0, 0);
    if (!IS("second")) getchar();
    double before = seconds(CLOCK_PROCESS_CPUTIME_ID);
    pthread_t thread;
    if (IS("second")) burn(0.6);
    if (IS("crowded")) {
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        pthread_barrier_init(&all_done, 0, 4);
        for (int index = 0; index < 3; index++) {
            queued[index] = seconds(CLOCK_MONOTONIC);
            pthread_create(&thread, 0, crowded, queued + index);
        }
        pthread_barrier_wait(&all_done);
    }
    for (int round = 0; round < 12 * IS("brief"); round++) {
        pthread_create(&thread, 0, brief, 0);
        pthread_join(thread, 0);
        child(round ? 0.02 : 0.4, 0);
    }
    if (IS("measured")) child(0.5, 1), burn(0.2);
    double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - before + (IS("measured") ? 0 : children());
    printf("{\"cpu\": %f, \"queued\": %f}\n", cpu, queued[0] + queued[1] + queued[2]);
    fflush(stdout);
    if (!IS("second")) getchar();
    MPI_Finalize();
}
