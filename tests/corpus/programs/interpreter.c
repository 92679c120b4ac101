/* Plays the file "script", whose lines are: RANK CALL COMMUNICATOR PEER TAG COUNT REQUEST.
 *
 * Communicator 0 is the world, 1 a copy of it, 2 the ranks of the same parity and 3 the world in reverse. A peer
 * is a world rank. A peer or tag of -1 is a wildcard. A wait is for COUNT requests from REQUEST on. "Poll" calls
 * MPI_Test until it succeeds, and "Pause" sleeps for a quiet phase.
 */
#include "corpus.h"

#define IS(name) (!strcmp(call, name))
enum { REQUESTS = 128 };

static void script(void) {
    static char attached[1 << 16];
    MPI_Comm communicators[4] = {WORLD};
    MPI_Request requests[REQUESTS];
    MPI_Status statuses[REQUESTS];
    char call[16];
    int who, number, peer, tag, count, slot, done, sums[REQUESTS];
    FILE *file = fopen("script", "r");
    for (slot = 0; slot < REQUESTS; slot++) requests[slot] = MPI_REQUEST_NULL;
    MPI_Buffer_attach(attached, sizeof attached);
    MPI_Comm_dup(WORLD, communicators + 1);
    MPI_Comm_split(WORLD, rank % 2, rank, communicators + 2);
    MPI_Comm_split(WORLD, 0, -rank, communicators + 3);

    while (fscanf(file, "%d %15s %d %d %d %d %d", &who, call, &number, &peer, &tag, &count, &slot) == 7) {
        if (who != rank) continue;
        MPI_Comm comm = communicators[number];
        MPI_Request *request = requests + slot;
        peer = peer < 0 ? MPI_ANY_SOURCE : number == 2 ? peer / 2 : number == 3 ? ranks - 1 - peer : peer;
        tag = tag < 0 ? MPI_ANY_TAG : tag;
        if (IS("Send")) MPI_Send(data, count, MPI_INT, peer, tag, comm);
        else if (IS("Ssend")) MPI_Ssend(data, count, MPI_INT, peer, tag, comm);
        else if (IS("Bsend")) MPI_Bsend(data, count, MPI_INT, peer, tag, comm);
        else if (IS("Rsend")) MPI_Rsend(data, count, MPI_INT, peer, tag, comm);
        else if (IS("Isend")) MPI_Isend(data, count, MPI_INT, peer, tag, comm, request);
        else if (IS("Issend")) MPI_Issend(data, count, MPI_INT, peer, tag, comm, request);
        else if (IS("Ibsend")) MPI_Ibsend(data, count, MPI_INT, peer, tag, comm, request);
        else if (IS("Recv")) MPI_Recv(malloc(sizeof data), LARGE, MPI_INT, peer, tag, comm, statuses);
        else if (IS("Irecv")) MPI_Irecv(malloc(sizeof data), LARGE, MPI_INT, peer, tag, comm, request);
        else if (IS("Wait")) MPI_Wait(request, statuses);
        else if (IS("Waitall")) MPI_Waitall(count, request, statuses);
        else if (IS("Waitany")) MPI_Waitany(count, request, &done, statuses);
        else if (IS("Test")) MPI_Test(request, &done, statuses);
        else if (IS("Poll")) for (done = 0; !done;) MPI_Test(request, &done, statuses);
        else if (IS("Barrier")) MPI_Barrier(comm);
        else if (IS("Allreduce")) MPI_Allreduce(&rank, &done, 1, MPI_INT, MPI_SUM, comm);
        else if (IS("Bcast")) MPI_Bcast(&done, 1, MPI_INT, peer, comm);
        else if (IS("Reduce")) MPI_Reduce(&rank, &done, 1, MPI_INT, MPI_SUM, peer, comm);
        else if (IS("Iallreduce")) MPI_Iallreduce(&rank, sums + slot, 1, MPI_INT, MPI_SUM, comm, request);
        else if (IS("Pause")) sleep_for(quiet);
        else abort();
    }
    printf("{\"finished\": %d}\n", rank);
}

MAIN(SCENARIO(script))
