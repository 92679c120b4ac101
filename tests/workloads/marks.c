/* Uses all of gputally.h, as its arguments say. It is C99 and C++.
 *
 *   +NAME, -NAME     begins or ends a region; with no name, passes null
 *   @STEP            takes the step on a thread of its own
 *   init, finalize   MPI's calls
 *   mpi, nap         50 ms inside an MPI call, or outside
 *   observer         makes one MPI call, becomes an observer and makes another
 *   totals           prints them, and the program's own account
 *   small            reads the totals as a program would whose struct ends after elapsed_seconds
 *   race             four threads each go through one region and 50 new ones, many times
 *   fork             the child takes the steps up to "exit", and the parent then takes the rest
 */
#define _POSIX_C_SOURCE 200809L
#include <gputally.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef WITHOUT_MPI
#define MPI_Init(argc, argv) (void)0
#define MPI_Finalize() (void)0
#define MPI_Start(callback) callback()
#else
#include "stub_mpi.h"
#endif
#ifdef __cplusplus
}
#endif

static double in_mpi;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void nap(void) {
    struct timespec time = {0, 50000000};
    nanosleep(&time, NULL);
}

static void timed_nap(void) {
    double start = now();
    nap();
    in_mpi += now() - start;
}

static void *race(void *unused) {
    char name[16];
    for (int round = 0; round < 50000; round++) {
        snprintf(name, sizeof name, "%d", round % 50);
        gputally_region_begin("race");
        gputally_region_begin(name);
        gputally_region_end("race");
        gputally_region_end(name);
    }
    return unused;
}

static void *take(void *text) {
    char *step = (char *)text;
    struct gputally_totals totals;
    pthread_t threads[4];
#define IS(name) (strcmp(step, name) == 0)
    if (step[0] == '+') gputally_region_begin(step[1] ? step + 1 : NULL);
    else if (step[0] == '-') gputally_region_end(step[1] ? step + 1 : NULL);
    else if (step[0] == '@') pthread_create(threads, NULL, take, step + 1), pthread_join(threads[0], NULL);
    else if (IS("init")) MPI_Init(NULL, NULL);
    else if (IS("finalize")) MPI_Finalize();
    else if (IS("mpi")) MPI_Start(timed_nap);
    else if (IS("nap")) nap();
    else if (IS("observer")) MPI_Start(timed_nap), gputally_thread_observe(), MPI_Start(nap);
    else if (IS("exit")) exit(0);
    else if (IS("race")) {
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, race, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    } else if (IS("totals")) {
        int measured = gputally_read_totals(&totals);
        printf("{\"measured\":%d,\"size\":%d,\"elapsedSeconds\":%.9f,\"usefulSeconds\":%.9f,\"mpiSeconds\":%.9f,"
               "\"lanes\":%d,\"mpiCalls\":%d,\"ownMpiSeconds\":%.9f}\n",
               measured, (int)totals.size, totals.elapsed_seconds, totals.useful_seconds, totals.mpi_seconds,
               (int)totals.lanes, (int)totals.mpi_calls, in_mpi);
    } else if (IS("small")) {
        void *cache = NULL;
        int (*fill)(struct gputally_totals *) = NULL;
        totals.size = 16, totals.useful_seconds = -1;
        if (!gputally_find_("gputally_read_totals", &cache, &fill) || !fill(&totals)) exit(3);
        printf("{\"size\":%d,\"beyond\":%.0f}\n", (int)totals.size, totals.useful_seconds);
    } else {
        exit(2);
    }
    fflush(stdout);
    return NULL;
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "fork")) take(argv[i]);
        else if (fork() != 0)
            for (wait(NULL); strcmp(argv[i], "exit");) i++;
    }
#ifdef __GLIBC__
    if (dlerror()) return 4;
#endif
    return 0;
}
