/* OpenMP teams whose work is sleep, with their own account of each lane's time.
 * Usage: openmp_teams SCENARIO. With -DWITH_MPI it is a rank. */
#include "../../shim/include/gputally.h"
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

static double start, useful, barrier, scheduling, mpi;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void add(double *sum, double since) {
    double seconds = now() - since;
    pthread_mutex_lock(&lock);
    *sum += seconds;
    pthread_mutex_unlock(&lock);
}

static void work(int millis) {
    double began = now();
    usleep(millis * 1000);
    add(&useful, began);
}

/* Thread i works for first + i * step milliseconds. */
static void region(int threads, int first, int step) {
    double forked = now(), done[8];
#pragma omp parallel num_threads(threads)
    {
        int thread = omp_get_thread_num();
        if (thread == 0) add(&scheduling, forked);
        work(first + thread * step);
        done[thread] = now();
    }
    for (int thread = 0; thread < threads; thread++) add(&barrier, done[thread]);
}

static void account(void) {
    printf("{\"pid\": %d, \"span\": %f, \"useful\": %f, \"barrier\": %f, \"scheduling\": %f, \"mpi\": %f}\n", getpid(),
           now() - start, useful, barrier, scheduling, mpi);
    fflush(stdout);
}

#ifdef WITH_MPI
static void meet(void) {
    double began = now();
    MPI_Barrier(MPI_COMM_WORLD);
    add(&mpi, began);
}

/* An MPI call that opens a parallel region. */
static void slow_sum(void *in, void *out, int *count, MPI_Datatype *type) {
    (void)in, (void)out, (void)count, (void)type;
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) work(600);
}

int main(int argc, char **argv) {
    int rank, provided, in = 1, out = 0;
    if (!strcmp(argv[1], "early")) region(2, 300, 0);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    useful = barrier = scheduling = 0, start = now();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!strcmp(argv[1], "nesting")) {
        work(rank * 600);
#pragma omp parallel num_threads(2)
#pragma omp master
#pragma omp task
        meet();
        MPI_Op sum;
        MPI_Op_create(slow_sum, 1, &sum);
        double began = now();
        MPI_Allreduce(&in, &out, 1, MPI_INT, sum, MPI_COMM_WORLD);
        add(&mpi, began);
    } else {
        for (int round = 0; round < 2; round++) work(200), region(2, 200, 200 + 400 * rank), meet();
    }
    account();
    MPI_Finalize();
    /* These further workers lie outside the span. */
    region(4, 50, 0);
}
#else
static void hold(const char *where) {
    puts(where);
    fflush(stdout);
    getchar();
}

static void *linger(void *unused) {
    pause();
    return unused;
}

static void *lead(void *unused) {
    region(2, 300, 300);
    return unused;
}

int main(int argc, char **argv) {
    const char *scenario = argv[argc - 1];
    omp_set_max_active_levels(2);
    start = now();
    if (!strcmp(scenario, "imbalance")) {
        for (int round = 0; round < 2; round++) region(4, 250, 250);
    } else if (!strcmp(scenario, "serial")) {
        work(400), region(4, 500, 0), work(400), region(4, 500, 0), work(200);
    } else if (!strcmp(scenario, "sizes")) {
        region(2, 300, 200), region(4, 200, 100), region(2, 300, 200), region(1, 300, 0), region(4, 200, 0);
    } else if (!strcmp(scenario, "tasks")) {
#pragma omp parallel num_threads(3)
#pragma omp single nowait
        for (int task = 0; task < 4; task++) {
#pragma omp task
            {
#pragma omp task
                work(300);
                work(200);
#pragma omp taskwait
            }
        }
        work(700);
    } else if (!strcmp(scenario, "nested")) {
#pragma omp parallel num_threads(2)
        {
#pragma omp parallel num_threads(2)
            work(600);
            work(600);
        }
        work(400);
    } else if (!strcmp(scenario, "league")) {
#pragma omp teams num_teams(2) thread_limit(1)
        work(600);
        work(600);
    } else if (!strcmp(scenario, "threads")) {
        for (int round = 0; round < 3; round++) {
            pthread_t leader;
            pthread_create(&leader, NULL, lead, NULL);
            pthread_join(leader, NULL);
        }
    } else if (!strcmp(scenario, "pause")) {
        region(3, 400, 200);
        omp_pause_resource_all(omp_pause_hard);
        work(800);
    } else if (!strcmp(scenario, "resume")) {
        region(2, 10, 0);
        omp_pause_resource_all(omp_pause_hard);
        region(4, 10, 0);
    } else if (!strcmp(scenario, "helper")) {
        pthread_t helper;
        pthread_create(&helper, NULL, linger, NULL);
        region(2, 10, 0);
    } else if (!strcmp(scenario, "fork")) {
        region(3, 200, 200);
        double forked = now();
        if (fork() == 0) {
            useful = barrier = scheduling = 0, start = now();
            region(2, 400, 800), work(300);
        } else {
            wait(NULL);
            add(&useful, forked);
        }
    } else if (!strcmp(scenario, "marked")) {
        region(2, 300, 0), work(600);
        gputally_region_begin("step");
        useful = barrier = scheduling = 0, start = now();
        work(300), region(4, 200, 200), work(300);
        gputally_region_end("step");
    } else if (!strcmp(scenario, "live")) {
#pragma omp parallel num_threads(2)
        if (omp_get_thread_num() == 0) hold("inside");
        hold("outside");
    } else {
        region(2, 10, 0);
    }
    account();
}
#endif
