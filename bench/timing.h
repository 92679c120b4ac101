/* What the benchmark's programs share. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BATCHES = 101, BATCH = 20000 };

static inline double nanos(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline void read_counter(void) {
#ifdef __x86_64__
    __asm__ volatile("rdtsc" ::: "rax", "rdx");
#else
    __asm__ volatile("mrs x9, cntvct_el0" ::: "x9");
#endif
}

static inline int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static inline double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

/* The nanoseconds for each turn of one batch. */
#define TIME(...)                                      \
    ({                                                 \
        double began = nanos();                        \
        for (int turn = 0; turn < BATCH; turn++) {     \
            __VA_ARGS__;                               \
        }                                              \
        (nanos() - began) / BATCH;                     \
    })
