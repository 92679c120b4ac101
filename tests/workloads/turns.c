/* Threads that are in MPI in turns or at once, inside a region. It prints for how long any of them was.
 *
 *   turns     four threads, one after another
 *   overlap   the first thread and two others, whose calls overlap in part
 *   cancelled a thread that ends inside a call, and then a long time outside MPI
 *   workers   an OpenMP team's threads, one after another */
#include "../../shim/include/gputally.h"
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "stub_mpi.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t together;
static int inside;
static double in_mpi;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void count(int change) {
    pthread_mutex_lock(&lock);
    inside += change;
    if (inside == (change > 0)) in_mpi -= change * now();
    pthread_mutex_unlock(&lock);
}

static void nap(void) { count(1), usleep(300000), count(-1); }
static void nap_and_end(void) { nap(), pthread_exit(NULL); }

/* Threads stay to the end, so that each has a slot of its own. */
static void *call_after(void *millis) {
    usleep((long)millis * 1000);
    MPI_Start(nap);
    pthread_barrier_wait(&together);
    return NULL;
}

static void *end_in_call(void *unused) { return MPI_Start(nap_and_end), unused; }

static void on_threads(int count, const long *millis) {
    pthread_t threads[4];
    pthread_barrier_init(&together, NULL, count);
    for (int i = 1; i < count; i++) pthread_create(&threads[i], NULL, call_after, (void *)millis[i]);
    call_after((void *)millis[0]);
    for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
    const char *scenario = argv[argc - 1];
    /* This much lies before the span. */
    MPI_Barrier(0), on_threads(2, (long[]){0, 300}), in_mpi = 0;
    MPI_Init(NULL, NULL);
    gputally_region_begin("all");
    if (!strcmp(scenario, "turns")) on_threads(4, (long[]){0, 350, 700, 1050});
    if (!strcmp(scenario, "overlap")) on_threads(3, (long[]){200, 0, 400});
    if (!strcmp(scenario, "cancelled")) {
        pthread_t thread;
        pthread_create(&thread, NULL, end_in_call, NULL), pthread_join(thread, NULL);
        usleep(500000), on_threads(2, (long[]){0, 0});
    }
#ifdef _OPENMP
#pragma omp parallel for ordered num_threads(3) schedule(static, 1)
    for (int turn = 0; turn < 3; turn++) {
#pragma omp ordered
        MPI_Start(nap);
    }
#endif
    usleep(300000);
    gputally_region_end("all");
    struct gputally_totals own = {.size = sizeof own};
    gputally_read_totals(&own);
    MPI_Finalize();
    printf("{\"mpi\": %f, \"told\": %f}\n", in_mpi, own.mpi_seconds);
}
