/* Two ranks make calls of every family, check what arrives, and count their calls. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>

static long calls, polls;
static int rank, peer;

#define COUNTED(call) (calls++, assert((call) == MPI_SUCCESS))
#define WORLD MPI_COMM_WORLD

static void point_to_point(void) {
    int got = -1, done = 0;
    MPI_Request request;
    MPI_Status status;
    COUNTED(MPI_Sendrecv(&rank, 1, MPI_INT, peer, 5, &got, 1, MPI_INT, peer, 5, WORLD, &status));
    assert(got == peer && status.MPI_TAG == 5);
    COUNTED(MPI_Isend(&rank, 1, MPI_INT, peer, 6, WORLD, &request));
    for (; !done; polls++) COUNTED(MPI_Iprobe(peer, 6, WORLD, &done, &status));
    COUNTED(MPI_Recv(&got, 1, MPI_INT, peer, 6, WORLD, &status));
    COUNTED(MPI_Wait(&request, &status));
}

static void collectives(void) {
    int sum = 0, done = 0, all[2], counts[2] = {1, 1}, places[2] = {1, 0};
    MPI_Request request;
    COUNTED(MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD));
    COUNTED(MPI_Iallgatherv(&rank, 1, MPI_INT, all, counts, places, MPI_INT, WORLD, &request));
    for (; !done; polls++) COUNTED(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    assert(sum == 1 && all[0] == 1 && all[1] == 0);
}

static void one_sided(void) {
    int *cell, ten = 10, before = -1;
    MPI_Win window;
    MPI_Request request;
    COUNTED(MPI_Win_allocate(64, sizeof *cell, MPI_INFO_NULL, WORLD, &cell, &window));
    *cell = rank;
    COUNTED(MPI_Barrier(WORLD));
    COUNTED(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, window));
    COUNTED(MPI_Rget_accumulate(&ten, 1, MPI_INT, &before, 1, MPI_INT, peer, 0, 1, MPI_INT, MPI_SUM, window, &request));
    COUNTED(MPI_Wait(&request, MPI_STATUS_IGNORE));
    COUNTED(MPI_Win_unlock(peer, window));
    COUNTED(MPI_Barrier(WORLD));
    assert(before == peer && *cell == rank + 10);
    COUNTED(MPI_Win_free(&window));
}

static void files(const char *path) {
    const MPI_Offset far = (MPI_Offset)1 << 33;
    int got = -1;
    MPI_File file;
    COUNTED(MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    COUNTED(MPI_File_write_at_all(file, far + 4 * rank, &rank, 1, MPI_INT, MPI_STATUS_IGNORE));
    COUNTED(MPI_Barrier(WORLD));
    COUNTED(MPI_File_read_at(file, far + 4 * peer, &got, 1, MPI_INT, MPI_STATUS_IGNORE));
    assert(got == peer);
    COUNTED(MPI_File_close(&file));
}

static void communicators(void) {
    int reversed;
    MPI_Comm comm;
    COUNTED(MPI_Comm_split(WORLD, 0, -rank, &comm));
    MPI_Comm_rank(comm, &reversed);
    assert(reversed == peer);
    COUNTED(MPI_Comm_free(&comm));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    point_to_point();
    collectives();
    one_sided();
    files(argv[1]);
    communicators();
#if MPI_VERSION >= 4
    int root = rank;
    COUNTED(MPI_Bcast_c(&root, 1, MPI_INT, 1, WORLD));
    assert(root == 1);
#endif
    MPI_Finalize();
    printf("{\"calls\": %ld, \"polls\": %ld}\n", calls, polls);
}
