/* Two OpenMP threads that each want the lock that the other holds. */
#include <omp.h>
#include <stdio.h>
#include <time.h>

int main(void) {
    omp_lock_t locks[2];
    struct timespec now;
    omp_init_lock(locks), omp_init_lock(locks + 1);
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("{\"progress\": %f}\n", now.tv_sec + now.tv_nsec / 1e9), fflush(stdout);
#pragma omp parallel num_threads(2)
    {
        omp_set_lock(locks + omp_get_thread_num());
#pragma omp barrier
        omp_set_lock(locks + 1 - omp_get_thread_num());
    }
}
