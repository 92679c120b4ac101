/* Four OpenMP threads whose work is sleep, serialised in the way that the argument names. It prints the work's
 * time. With "tests" they only try a lock that is taken, and work at once; with "deadlock" two wait for ever.
 * With "alone", one thread takes a free lock again and again. */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static double useful[4];

static void work(void) {
    double began = omp_get_wtime();
    usleep(100000);
    useful[omp_get_thread_num()] += omp_get_wtime() - began;
}

int main(int argc, char **argv) {
    const char *scenario = argv[argc - 1];
    omp_lock_t locks[2];
    omp_nest_lock_t nested;
    omp_init_lock(locks), omp_init_lock(locks + 1), omp_init_nest_lock(&nested);
    if (!strcmp(scenario, "deadlock")) {
        printf("%d\n", getpid()), fflush(stdout);
#pragma omp parallel num_threads(2)
        {
            omp_set_lock(locks + omp_get_thread_num());
#pragma omp barrier
            omp_set_lock(locks + 1 - omp_get_thread_num());
        }
    }
    if (!strcmp(scenario, "alone")) {
        for (int turn = 0; turn < 3000000; turn++) omp_set_lock(locks), omp_unset_lock(locks);
        return 0;
    }
    omp_set_lock(locks + 1);
    int is_ordered = !strcmp(scenario, "ordered");
#pragma omp parallel for ordered num_threads(4) schedule(static, 1)
    for (int turn = 0; turn < 12 * is_ordered; turn++) {
#pragma omp ordered
        work();
    }
#pragma omp parallel for num_threads(4) schedule(static, 1)
    for (int turn = 0; turn < 12 * !is_ordered; turn++) {
        if (!strcmp(scenario, "critical")) {
#pragma omp critical
            work();
        } else if (!strcmp(scenario, "lock")) {
            omp_set_lock(locks), work(), omp_unset_lock(locks);
        } else if (!strcmp(scenario, "nested")) {
            omp_set_nest_lock(&nested), omp_set_nest_lock(&nested), omp_test_nest_lock(&nested), work();
            for (int level = 0; level < 3; level++) omp_unset_nest_lock(&nested);
        } else if (!omp_test_lock(locks + 1)) {
            work(), work(), work();
        }
    }
    printf("{\"useful\": %f}\n", useful[0] + useful[1] + useful[2] + useful[3]);
}
