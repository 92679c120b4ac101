/* Offloads to LLVM's host devices. With an argument, its one kernel is a `target nowait`. */
#include "../../shim/include/gputally.h"
#include <omp.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#pragma omp declare target
/* Gives the time that it took. */
static double nap(int millis) {
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    usleep(millis * 1000);
    clock_gettime(CLOCK_MONOTONIC, &ended);
    return ended.tv_sec - began.tv_sec + (ended.tv_nsec - began.tv_nsec) / 1e9;
}
#pragma omp end declare target

static char data[1 << 16];

int main(int argc, char **argv) {
    double first = 0, second = 0;
    int host = omp_get_initial_device();
    if (argc > 1 && argv[1]) {
#pragma omp target device(0) map(from : first) nowait
        first = nap(500);
        second = nap(1000);
#pragma omp taskwait
    } else {
        gputally_region_begin("first");
#pragma omp target device(0) map(to : data[0 : 1000]) map(from : first)
        first = nap(600 + data[0]);
        gputally_region_end("first");
#pragma omp target enter data device(1) map(to : data[0 : 20000])
#pragma omp target device(1) map(from : second)
        second = nap(300);
#pragma omp target update device(1) from(data[0 : 300])
#pragma omp target exit data device(1) map(from : data[0 : 20000])
        char *here = omp_target_alloc(4096, 2), *there = omp_target_alloc(4096, 1);
        omp_target_memcpy(here, data, 4096, 0, 0, 2, host);
        omp_target_memcpy(there, here, 64, 0, 0, 1, 2);
        omp_target_free(here, 2), omp_target_free(there, 1);
    }
    printf("{\"first\": %f, \"second\": %f}\n", first, second);
}
