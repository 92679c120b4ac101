/* Calls whose peers the analysis does not follow: one-sided calls, intercommunicators and MPI-IO. */
#include "corpus.h"

static MPI_Win new_window(void) {
    MPI_Win window;
    void *memory;
    MPI_Win_allocate(64, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    return window;
}

static void fence_not_joined(void) {
    MPI_Win window = new_window();
    MPI_Win_fence(0, window);
    if (rank == 1) receive_from(0, 0);
    MPI_Win_fence(0, window);
}

/* Rank 2 holds the lock that rank 1 wants, on the memory of rank 0, which waits for both. */
static void lock_held_by_a_sleeper(void) {
    MPI_Win window = new_window();
    if (rank == 1) receive_from(2, 0);
    if (rank > 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&rank, 1, MPI_INT, 0, 0, 1, MPI_INT, window), MPI_Win_flush(0, window);
        if (rank == 2) send_to(1, 0), sleep_for(quiet);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
}

/* Joins ranks 0 and 1 to rank 2. */
static MPI_Comm new_intercommunicator(void) {
    MPI_Comm side, both;
    MPI_Comm_split(WORLD, rank / 2, rank, &side);
    MPI_Intercomm_create(side, 0, WORLD, rank < 2 ? 2 : 0, 0, &both);
    return both;
}

static void intercommunicator_cycle(void) {
    MPI_Recv(data, 1, MPI_INT, 0, 0, new_intercommunicator(), MPI_STATUS_IGNORE);
}

/* Taken as a rank of the local group, rank 1's peer would be rank 0, which waits for rank 1. */
static void intercommunicator_with_a_sleeper(void) {
    MPI_Comm both = new_intercommunicator();
    if (rank == 0) receive_from(1, 0);
    if (rank == 1) MPI_Recv(data, 1, MPI_INT, 0, 0, both, MPI_STATUS_IGNORE), send_to(0, 0);
    if (rank == 2) sleep_for(quiet), MPI_Send(data, 1, MPI_INT, 1, 0, both);
}

static MPI_File open_file(void) {
    MPI_File file;
    if (MPI_File_open(WORLD, "output", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file)) abort();
    return file;
}

static void write_not_joined(void) {
    MPI_File file = open_file();
    if (rank == 1) receive_from(0, 0);
    MPI_File_write_ordered(file, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

static void write_with_a_sleeper(void) {
    MPI_File file = open_file();
    if (rank == 1) sleep_for(quiet);
    MPI_File_write_ordered(file, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

MAIN(SCENARIO(fence_not_joined), SCENARIO(lock_held_by_a_sleeper), SCENARIO(intercommunicator_cycle),
     SCENARIO(intercommunicator_with_a_sleeper), SCENARIO(write_not_joined), SCENARIO(write_with_a_sleeper))
