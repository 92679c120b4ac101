/* Rank 0 computes for 1 s and the others for 0.5 s, then all meet. With an argument, on a pthread. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>

static int rank;
static double waited;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *work(void *unused) {
    double end = now() + (rank == 0 ? 1.0 : 0.5), arrived;
    while ((arrived = now()) < end) {
    }
    MPI_Barrier(MPI_COMM_WORLD);
    waited = now() - arrived;
    return unused;
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    double began = now();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1) {
        pthread_t thread;
        pthread_create(&thread, NULL, work, NULL);
        pthread_join(thread, NULL);
    } else {
        work(NULL);
    }
    double span = now() - began;
    MPI_Finalize();
    printf("{\"rank\": %d, \"span\": %f, \"mpi\": %f}\n", rank, span, waited);
}
