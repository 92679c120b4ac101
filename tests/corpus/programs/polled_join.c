/* Rank 0 polls for a message and for the end of a thread that only logs. That end makes it send.
 * This is a program of its own, since no thread of a program that polls so counts as a logger. */
#define _GNU_SOURCE
#include "corpus.h"

static void *count_down(void *unused) {
    for (double end = now() + quiet; now() < end; sleep_for(0.1)) puts("not yet"), fflush(stdout);
    return unused;
}

static void poller_awaits_a_threads_end(void) {
    MPI_Request request;
    int done;
    MPI_Irecv(data, 1, MPI_INT, 1 - rank, 0, WORLD, &request);
    if (rank == 0) {
        pthread_t thread = start_thread(count_down);
        while (pthread_tryjoin_np(thread, NULL)) MPI_Test(&request, &done, MPI_STATUS_IGNORE), sleep_for(0.01);
        send_to(1, 0);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) send_to(0, 0);
}

MAIN(SCENARIO(poller_awaits_a_threads_end))
