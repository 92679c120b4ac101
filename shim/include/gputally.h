/* Marks regions of a program for gputally, reads its own totals, and takes the GPU start-up lock.
 *
 * Copy this file into your project. There is no gputally library to link: each function finds the
 * shim when it is first called, and does nothing where there is none. Before glibc 2.34, add -ldl.
 * It is C99 and C++, and any thread may call any function.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef GPUTALLY_H
#define GPUTALLY_H

#include <errno.h>
#include <stdint.h>
#include <string.h>

/* A process's host time so far. Later releases only add fields, at the end. */
struct gputally_totals {
    uint64_t size;              /* The bytes that were filled in. */
    double elapsed_seconds;     /* The next four add up to this, times lanes. An unknown one is NaN. */
    double useful_seconds;      /* Outside every runtime. */
    double mpi_seconds;         /* In MPI calls. */
    double gpu_runtime_seconds; /* In calls of a GPU runtime. */
    double openmp_seconds;      /* Idle, at barriers or locks, or scheduling in OpenMP. */
    uint64_t lanes;             /* One, and one more for each OpenMP worker. */
    uint64_t mpi_calls;
    uint64_t gpu_runtime_calls;
};

/* Not part of the interface. Copies the shim's function into *function, if there is a shim. */
#if defined(__linux__) && defined(__GNUC__)
#include <dlfcn.h>

static inline int gputally_find_(const char *name, void **cache, void *function) {
    void *found = __atomic_load_n(cache, __ATOMIC_RELAXED);
    if (!found) {
        found = dlsym(NULL, name); /* RTLD_DEFAULT, which has that name only under _GNU_SOURCE. */
        if (!found) {
            dlerror();
            found = cache;
        }
        __atomic_store_n(cache, found, __ATOMIC_RELAXED);
    }
    memcpy(function, &found, sizeof found);
    return found != cache;
}
#else
static inline int gputally_find_(const char *name, void **cache, void *function) {
    (void)name, (void)cache, (void)function;
    return 0;
}
#endif

/* Begins the region of that name for the whole process. Regions may nest, overlap and recurse. */
static inline void gputally_region_begin(const char *name) {
    static void *cache;
    void (*function)(const char *) = NULL;
    if (gputally_find_("gputally_region_begin", &cache, &function)) function(name);
}

/* Ends one begin of that name, made on any thread. */
static inline void gputally_region_end(const char *name) {
    static void *cache;
    void (*function)(const char *) = NULL;
    if (gputally_find_("gputally_region_end", &cache, &function)) function(name);
}

/* Leaves the calling thread's runtime calls out of the host figures from now on. */
static inline void gputally_thread_observe(void) {
    static void *cache;
    void (*function)(void) = NULL;
    if (gputally_find_("gputally_thread_observe", &cache, &function)) function();
}

/* Fills in *totals and returns 1, or zeroes it and returns 0 if the process is not being measured. */
static inline int gputally_read_totals(struct gputally_totals *totals) {
    static void *cache;
    int (*function)(struct gputally_totals *) = NULL;
    if (!totals) return 0;
    memset(totals, 0, sizeof *totals);
    totals->size = sizeof *totals;
    if (gputally_find_("gputally_read_totals", &cache, &function) && function(totals)) return 1;
    totals->size = 0;
    return 0;
}

/* Waits up to that many seconds for the node's advisory GPU start-up lock: 0 tries once, and INFINITY
 * has no limit. Returns 0 if the calling thread now holds it, and otherwise why not, leaving errno alone:
 *
 *   ETIMEDOUT      Another thread or process held it all that time.
 *   ENOSYS         There is no gputally in this process.
 *   EINVAL         The time is negative or NaN.
 *   anything else  The lock's file could not be opened or locked.
 *
 * The holder may lock it again, and then unlocks it as often. Its process's death or exec frees it. */
static inline int gputally_startup_lock(double seconds) {
    static void *cache;
    int (*function)(double) = NULL;
    int before = errno, found = gputally_find_("gputally_startup_lock", &cache, &function);
    errno = before;
    return found ? function(seconds) : ENOSYS;
}

/* Undoes one lock of the calling thread's. It does nothing if that thread does not hold the lock. */
static inline void gputally_startup_unlock(void) {
    static void *cache;
    void (*function)(void) = NULL;
    if (gputally_find_("gputally_startup_unlock", &cache, &function)) function();
}

#endif
