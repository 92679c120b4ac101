/* Ranks of three threads in regions, with their own account of each. Work is sleep.
 * Usage: openmp_regions early|late, for workers that start before MPI_Init or after it. */
#include "../../shim/include/gputally.h"
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 3 };
enum { MAIN, STEP, TEAM, REGIONS };
static const char *names[] = {"main", "step", "team"};
static struct { int open; double elapsed, useful, mpi; } regions[REGIONS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void begin(int region) {
    gputally_region_begin(names[region]);
#pragma omp critical
    if (regions[region].open++ == 0) regions[region].elapsed -= now();
}

static void end(int region) {
#pragma omp critical
    if (--regions[region].open == 0) regions[region].elapsed += now();
    gputally_region_end(names[region]);
}

static void work(int millis) {
    double began = now();
    usleep(millis * 1000);
    double seconds = now() - began;
#pragma omp critical
    for (int i = 0; i < REGIONS; i++)
        if (regions[i].open) regions[i].useful += seconds;
}

static void was_in_mpi(double since) {
    for (int i = 0; i < REGIONS; i++)
        if (regions[i].open) regions[i].mpi += now() - since;
}

int main(int argc, char **argv) {
    int rank, provided;
    omp_set_num_threads(THREADS);
    begin(MAIN);
    work(600);
    if (!strcmp(argv[1], "early")) {
#pragma omp parallel
        work(100);
    }
    double began = now();
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    was_in_mpi(began);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    begin(STEP);
    work(100 + 600 * rank);
    began = now();
    MPI_Barrier(MPI_COMM_WORLD);
    was_in_mpi(began);
    end(STEP);

    begin(STEP);
#pragma omp parallel
    {
        begin(TEAM);
        work(400 + 400 * omp_get_thread_num());
        end(TEAM);
    }
    end(STEP);
    end(MAIN);
    MPI_Finalize();
    for (int i = 0; i < REGIONS; i++) {
        printf("{\"name\": \"%s\", \"elapsed\": %f, \"useful\": %f, \"mpi\": %f}\n", names[i], regions[i].elapsed,
               regions[i].useful, regions[i].mpi);
        fflush(stdout);
    }
}
