/* Blocking sends, receives and probes. */
#include "corpus.h"

static void receive_cycle(void) {
    MPI_Recv(data, 1, MPI_INT, (rank + 1) % ranks, 5, WORLD, MPI_STATUS_IGNORE); /* @cycle */
}

static void receive_beside_barrier(void) {
    if (rank == ranks - 1) receive_from(0, 6);
    MPI_Barrier(WORLD);
}

static void ssend_cycle(void) { MPI_Ssend(data, 1, MPI_INT, (rank + 1) % ranks, 0, WORLD); }

static void large_sends(void) { MPI_Send(data, LARGE, MPI_INT, 1 - rank, 0, WORLD); }

static void wrong_tag(void) {
    if (rank == 0) MPI_Ssend(data, 1, MPI_INT, 1, 3, WORLD);
    if (rank == 1) receive_from(0, 4);
}

static void sendrecv_wrong_tag(void) {
    MPI_Sendrecv(&rank, 1, MPI_INT, 1 - rank, 1, data, 1, MPI_INT, 1 - rank, 2, WORLD, MPI_STATUS_IGNORE);
}

static void wildcards_only(void) { receive_from(MPI_ANY_SOURCE, MPI_ANY_TAG); }

static void probe_cycle(void) { MPI_Probe(1 - rank, 0, WORLD, MPI_STATUS_IGNORE); }

static void wrong_communicator(void) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Comm_set_name(copy, "solver");
    if (rank == 0) MPI_Ssend(data, 1, MPI_INT, 1, 0, copy);
    if (rank == 1) receive_from(0, 0);
}

/* The ranks that take part have other numbers in the new communicator. */
static void cycle_in_reversed_ranks(void) {
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    if (rank == 0) MPI_Recv(data, 1, MPI_INT, 0, 9, reversed, MPI_STATUS_IGNORE);
    MPI_Barrier(reversed);
}

static void sender_has_finalized(void) {
    if (rank == 0) receive_from(1, 0);
}

/* Ranks 0 and 1 would form a cycle, if the wildcard were taken for one peer. */
static void wildcard_has_a_sleeping_sender(void) {
    if (rank == 0) receive_from(MPI_ANY_SOURCE, 0), send_to(1, 0);
    if (rank == 1) receive_from(0, 0);
    if (rank == 2) sleep_for(quiet), send_to(0, 0);
}

static void chain_to_a_worker(void) {
    if (rank == 0) compute_for(quiet);
    if (rank > 0) receive_from(rank - 1, 0);
    if (rank < ranks - 1) send_to(rank + 1, 0);
}

/* Taken as world ranks, the peers of ranks 0 and 1 would form a cycle. */
static void chain_in_rotated_ranks(void) {
    MPI_Comm rotated;
    MPI_Comm_split(WORLD, 0, (rank + 2) % 3, &rotated);
    if (rank == 2) sleep_for(quiet), MPI_Send(data, 1, MPI_INT, 2, 0, rotated);
    if (rank == 0) MPI_Recv(data, 1, MPI_INT, 1, 0, rotated, MPI_STATUS_IGNORE), send_to(1, 0);
    if (rank == 1) receive_from(0, 0);
}

static void buffered_send_is_received_late(void) {
    static char buffer[sizeof data + MPI_BSEND_OVERHEAD];
    MPI_Buffer_attach(buffer, sizeof buffer);
    if (rank == 0) MPI_Bsend(data, LARGE, MPI_INT, 1, 0, WORLD), sleep_for(quiet);
    if (rank == 1) MPI_Recv(data, LARGE, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
}

static void buffered_sends_then_cycle(void) {
    static char buffer[1024 + MPI_BSEND_OVERHEAD];
    MPI_Buffer_attach(buffer, sizeof buffer);
    MPI_Bsend(data, 1, MPI_INT, 1 - rank, 1, WORLD);
    receive_from(1 - rank, 1);
    receive_from(1 - rank, 2);
}

static void early_finalize(void) {
    if (rank == 0) compute_for(quiet);
}

static int send_last_message(MPI_Comm communicator, int key, void *value, void *state) {
    (void)communicator, (void)key, (void)value, (void)state;
    compute_for(quiet), send_to(1, 9);
    return MPI_SUCCESS;
}

/* A library flushes its data from a callback in MPI_Finalize. */
static void sends_in_finalize(void) {
    int key;
    if (rank == 1) return receive_from(0, 9);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send_last_message, &key, NULL);
    MPI_Comm_set_attr(getenv("ON_WORLD") ? MPI_COMM_WORLD : MPI_COMM_SELF, key, NULL);
}

/* Moves one strided array so many times that a single call outlasts the quiet phase. */
static void long_transfer(void) {
    MPI_Datatype strided, repeated;
    char *array = calloc(1 << 18, 64);
    MPI_Type_vector(1 << 18, 1, 64, MPI_BYTE, &strided);
    MPI_Type_create_resized(strided, 0, 0, &repeated);
    MPI_Type_commit(&repeated);
    for (int times = 32; times;) {
        double began = now();
        note_progress();
        if (rank == 0) MPI_Send(array, times, repeated, 1, 0, WORLD);
        if (rank == 1) MPI_Recv(array, times, repeated, 0, 0, WORLD, MPI_STATUS_IGNORE);
        double took = now() - began;
        times = took > quiet ? 0 : times * (took < 0.3 ? 3 : 1.3 * quiet / took);
        MPI_Bcast(&times, 1, MPI_INT, 1, WORLD);
    }
}

static void cycle_beside_a_heartbeat(void) {
    if (rank < 2) receive_from(1 - rank, 0);
    for (;; sleep_for(0.1)) send_to(5 - rank, 0), receive_from(5 - rank, 0);
}

static void sender_has_freed(void) {
    MPI_Comm own;
    MPI_Comm_dup(WORLD, &own);
    if (rank == 0) MPI_Recv(data, 1, MPI_INT, 1, 0, own, MPI_STATUS_IGNORE);
    MPI_Comm_free(&own);
}

static void truncated(void) {
    if (rank == 0) MPI_Send(data, 2, MPI_INT, 1, 0, WORLD);
    receive_from(1 - rank, 0);
}

MAIN(SCENARIO(receive_cycle), SCENARIO(receive_beside_barrier), SCENARIO(ssend_cycle), SCENARIO(large_sends),
     SCENARIO(wrong_tag), SCENARIO(sendrecv_wrong_tag), SCENARIO(wildcards_only), SCENARIO(probe_cycle),
     SCENARIO(wrong_communicator), SCENARIO(cycle_in_reversed_ranks), SCENARIO(sender_has_finalized),
     SCENARIO(wildcard_has_a_sleeping_sender), SCENARIO(chain_to_a_worker), SCENARIO(chain_in_rotated_ranks),
     SCENARIO(buffered_send_is_received_late), SCENARIO(buffered_sends_then_cycle), SCENARIO(early_finalize),
     SCENARIO(sends_in_finalize), SCENARIO(long_transfer),
     SCENARIO(cycle_beside_a_heartbeat), SCENARIO(sender_has_freed), SCENARIO(truncated))
