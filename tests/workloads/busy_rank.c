/* A rank whose two threads change state as fast as they can, until standard input ends.
 * Its own account is in the file that its argument names, so that it outlasts a SIGKILL:
 * the calls that have returned in each thread. The first makes each of its calls in a region. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../shim/include/gputally.h"
#include "stub_mpi.h"

enum { THREADS = 2, BURST = 2000 };
static volatile uint64_t *calls;
static atomic_int is_over;

static void *work(void *which) {
    volatile uint64_t *own = which;
    while (!is_over) {
        for (int turn = 0; turn < BURST; turn++) {
            if (own == calls) gputally_region_begin("step");
            if (MPI_Barrier(0) != 0) _exit(3);
            if (own == calls) gputally_region_end("step");
            *own += 1;
        }
        usleep(500);
    }
    return 0;
}

int main(int argc, char **argv) {
    int file = argc == 2 ? open(argv[1], O_RDWR) : -1;
    if (ftruncate(file, THREADS * sizeof *calls) != 0) return 2;
    calls = mmap(0, THREADS * sizeof *calls, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MPI_Init(0, 0);
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], 0, work, (void *)&calls[index]);
    for (char byte; read(0, &byte, 1) == 1;) {
    }
    is_over = 1;
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], 0);
    return MPI_Finalize();
}
