/* Non-blocking and persistent operations, and the calls that wait or poll for them. */
#include "corpus.h"

static MPI_Request requests[2];
static MPI_Status statuses[2];
static int done, which;

static void post_receive(int slot, int peer, int tag) {
    MPI_Irecv(data + slot, 1, MPI_INT, peer, tag, WORLD, requests + slot);
}

static void wait_cycle(void) {
    post_receive(0, 1 - rank, 8);
    MPI_Wait(requests, statuses); /* @wait */
}

static void test_cycle(void) {
    post_receive(0, 1 - rank, 0);
    while (!done) MPI_Test(requests, &done, statuses);
}

static void dozing_testall_cycle(void) {
    post_receive(0, 1 - rank, 0), post_receive(1, 1 - rank, 1);
    while (!done) MPI_Testall(2, requests, &done, statuses), sleep_for(0.01);
}

static void waitany_cycle(void) {
    if (rank == 0) post_receive(0, 1, 0), post_receive(1, 2, 0), MPI_Waitany(2, requests, &which, statuses);
    MPI_Barrier(WORLD);
}

static void waitall_half_answered(void) {
    if (rank == 0) post_receive(0, 1, 0), post_receive(1, 2, 0), MPI_Waitall(2, requests, statuses);
    if (rank == 1) send_to(0, 0);
    MPI_Barrier(WORLD);
}

/* Rank 1's message has come, so rank 0 does not wait for it, although rank 1 now waits for rank 0. */
static void waitall_eager_and_sleeper(void) {
    if (rank == 0) post_receive(0, 1, 0), post_receive(1, 2, 0), MPI_Waitall(2, requests, statuses);
    if (rank == 2) sleep_for(quiet);
    if (rank > 0) send_to(0, 0);
    MPI_Barrier(WORLD);
}

static void testall_eager_and_sleeper(void) {
    if (rank == 0) post_receive(0, 1, 0), post_receive(1, 2, 0);
    while (rank == 0 && !done) MPI_Testall(2, requests, &done, statuses);
    if (rank == 2) sleep_for(quiet);
    if (rank > 0) send_to(0, 0);
    MPI_Barrier(WORLD);
}

/* Rank 1 has received the first request's message, and has moved on to wait for rank 0. */
static void waitall_received_send_and_sleeper(void) {
    if (rank == 0) {
        MPI_Issend(&rank, 1, MPI_INT, 1, 0, WORLD, requests), post_receive(1, 2, 0);
        MPI_Waitall(2, requests, statuses);
    }
    if (rank == 1) receive_from(0, 0);
    if (rank == 2) sleep_for(quiet), send_to(0, 0);
    MPI_Barrier(WORLD);
}

/* The open send looks like a match for the second receive, but the first has taken it. */
static void received_send_is_no_match(void) {
    if (rank == 0) MPI_Isend(&rank, 1, MPI_INT, 1, 0, WORLD, requests);
    if (rank == 1) receive_from(0, 0), receive_from(0, 0);
    MPI_Barrier(WORLD);
}

static void waitany_has_a_sleeping_sender(void) {
    if (rank == 0) {
        post_receive(0, 1, 0), post_receive(1, 2, 0);
        MPI_Waitany(2, requests, &which, statuses);
        send_to(1, 0);
        MPI_Waitall(2, requests, statuses);
    }
    if (rank == 1) receive_from(0, 0), send_to(0, 0);
    if (rank == 2) sleep_for(quiet), send_to(0, 0);
}

/* Three rounds work, and then both ranks forget to start their sends. */
static void persistent_send_not_started(void) {
    MPI_Recv_init(data, 1, MPI_INT, 1 - rank, 0, WORLD, requests);
    MPI_Send_init(&rank, 1, MPI_INT, 1 - rank, 0, WORLD, requests + 1);
    for (int round = 0; round < 4; round++) MPI_Startall(round < 3 ? 2 : 1, requests), MPI_Waitall(2, requests, statuses);
}

static void persistent_with_a_sleeper(void) {
    MPI_Recv_init(data, 1, MPI_INT, 1 - rank, 0, WORLD, requests);
    MPI_Ssend_init(&rank, 1, MPI_INT, 1 - rank, 0, WORLD, requests + 1);
    for (int round = 0; round < 4; round++) {
        if (round == 2 && rank == 1) sleep_for(quiet);
        MPI_Startall(2, requests), MPI_Waitall(2, requests, statuses);
    }
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
}

static void cancelled_receive_is_no_match(void) {
    if (rank == 0) post_receive(0, 1, 0), MPI_Cancel(requests), MPI_Wait(requests, statuses);
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Ssend(data, 1, MPI_INT, 0, 0, WORLD);
    MPI_Barrier(WORLD);
}

static void cancelled_receive_is_not_awaited(void) {
    if (rank == 0) post_receive(0, 1, 0), post_receive(1, 2, 0), MPI_Cancel(requests), MPI_Waitall(2, requests, statuses);
    if (rank == 2) sleep_for(quiet), send_to(0, 0);
    MPI_Barrier(WORLD);
}

/* Rank 1 checks for a message after each sample of a microsecond or two. */
static void sampler(void) {
    if (rank == 0) receive_from(1, 0);
    if (rank == 0) return;
    for (double end = now() + quiet; now() < end;)
        for (int i = 0; i < 10000; i++) compute_steps(600), MPI_Iprobe(0, 0, WORLD, &done, statuses);
    send_to(0, 0);
}

/* Both ranks poll for each other, and each gives up its wait at a time of its own choosing. */
static void listeners(void) {
    for (double end = now() + quiet; now() < end; sleep_for(0.05)) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &done, statuses);
}

/* The shim takes more time over a poll of many requests. */
static void testany_of_many_cycle(void) {
    MPI_Request many[100];
    for (int tag = 0; tag < 100; tag++) MPI_Irecv(data + tag, 1, MPI_INT, 1 - rank, tag, WORLD, many + tag);
    while (!done) MPI_Testany(100, many, &which, &done, statuses);
}

/* The master looks out for results until its next task is due. */
static void master_polls_for_any(void) {
    if (rank == 1) {
        receive_from(0, 0), send_to(0, 1);
        return;
    }
    post_receive(0, MPI_ANY_SOURCE, 1);
    for (double end = now() + quiet; now() < end;) MPI_Test(requests, &done, statuses), sleep_for(0.1);
    send_to(1, 0), MPI_Wait(requests, statuses);
}

MAIN(SCENARIO(wait_cycle), SCENARIO(test_cycle), SCENARIO(dozing_testall_cycle), SCENARIO(waitany_cycle),
     SCENARIO(waitall_half_answered), SCENARIO(waitall_eager_and_sleeper), SCENARIO(testall_eager_and_sleeper),
     SCENARIO(waitall_received_send_and_sleeper), SCENARIO(received_send_is_no_match),
     SCENARIO(waitany_has_a_sleeping_sender), SCENARIO(persistent_send_not_started),
     SCENARIO(persistent_with_a_sleeper), SCENARIO(cancelled_receive_is_no_match),
     SCENARIO(cancelled_receive_is_not_awaited), SCENARIO(sampler), SCENARIO(listeners),
     SCENARIO(testany_of_many_cycle), SCENARIO(master_polls_for_any))
