/* Collectives, on the world and on communicators made from it. */
#include "corpus.h"

static void sum(MPI_Comm communicator) { MPI_Allreduce(&rank, data, 1, MPI_INT, MPI_SUM, communicator); }

static void crossed_communicators(void) {
    MPI_Comm copies[2];
    MPI_Comm_dup(WORLD, copies), MPI_Comm_dup(WORLD, copies + 1);
    MPI_Barrier(copies[rank]), MPI_Barrier(copies[1 - rank]);
}

/* Rank 3 leaves out the sum of its half, for which rank 2 then waits alone. */
static void half_skips_a_sum(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank / 2, rank, &half);
    if (rank != 3) sum(half);
    MPI_Barrier(WORLD);
}

static void half_has_a_sleeper(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank / 2, rank, &half);
    if (rank == 3) sleep_for(quiet);
    sum(half);
    MPI_Barrier(WORLD);
}

/* The MPI gives the freed handle to a communicator with other members. */
static void handle_is_reused(void) {
    MPI_Comm part;
    for (int round = 0; round < 300; round++) MPI_Comm_split(MPI_COMM_SELF, 0, 0, &part), MPI_Comm_free(&part);
    MPI_Comm_dup(WORLD, &part);
    note_progress();
    if (rank == 2) receive_from(0, 0);
    sum(part);
}

static void root_sleeps(void) {
    if (rank == 1) sleep_for(quiet);
    MPI_Bcast(data, 1, MPI_INT, 1, WORLD);
}

/* The root leaves each broadcast at once, so the ranks are in different collectives, at different numbers. */
static void root_runs_ahead(void) {
    if (rank == 2) sleep_for(quiet);
    for (int round = 0; round < 3; round++) MPI_Reduce(&rank, data, 1, MPI_INT, MPI_SUM, 0, WORLD);
    MPI_Barrier(WORLD);
}

static void add_slowly(void *in, void *out, int *count, MPI_Datatype *type) {
    (void)count, (void)type;
    compute_for(quiet);
    *(int *)out += *(int *)in;
}

static void slow_reduction(void) {
    MPI_Op add;
    MPI_Op_create(add_slowly, 1, &add);
    MPI_Reduce(&rank, data, 1, MPI_INT, add, 0, WORLD);
    MPI_Barrier(WORLD);
}

static void nonblocking_barrier_not_joined(void) {
    MPI_Request request;
    if (rank == 2) receive_from(0, 0);
    MPI_Ibarrier(WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Rank 1 has joined the sum, although the call that it is in waits for rank 0. */
static void nonblocking_sum_with_a_sleeper(void) {
    MPI_Request request;
    if (rank == 2) sleep_for(quiet);
    MPI_Iallreduce(&rank, data, 1, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 1) receive_from(0, 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 0) send_to(1, 0);
}

/* In a line of three, rank 0 needs only rank 1, and goes on while rank 2 sleeps. */
static void neighbours_with_a_sleeper(void) {
    MPI_Comm line;
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){0}, 0, &line);
    if (rank == 2) sleep_for(quiet);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, data, 1, MPI_INT, line);
    MPI_Barrier(line);
}

MAIN(SCENARIO(crossed_communicators), SCENARIO(half_skips_a_sum), SCENARIO(half_has_a_sleeper),
     SCENARIO(handle_is_reused), SCENARIO(root_sleeps), SCENARIO(root_runs_ahead), SCENARIO(slow_reduction),
     SCENARIO(nonblocking_barrier_not_joined), SCENARIO(nonblocking_sum_with_a_sleeper),
     SCENARIO(neighbours_with_a_sleeper))
