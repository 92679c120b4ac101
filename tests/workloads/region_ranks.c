/* Two ranks in nested and overlapping regions. Each prints its own account of each region. */
#include <gputally.h>
#include <mpi.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { WHOLE, SKEWED, LEFT, RIGHT, ROOT, REGIONS };
static const char *names[] = {"whole", "skewed", "left", "right", "root"};
static struct { int open, calls; double elapsed, mpi; } regions[REGIONS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void begin(int region) {
    gputally_region_begin(names[region]);
    regions[region].open = 1;
    regions[region].elapsed -= now();
}

static void end(int region) {
    regions[region].elapsed += now();
    regions[region].open = 0;
    gputally_region_end(names[region]);
}

static void work_and_meet(int milliseconds) {
    usleep(milliseconds * 1000);
    double arrived = now();
    MPI_Barrier(MPI_COMM_WORLD);
    double waited = now() - arrived;
    for (int i = 0; i < REGIONS; i++)
        if (regions[i].open) regions[i].mpi += waited, regions[i].calls++;
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    work_and_meet(0);
    begin(WHOLE);
    for (int step = 0; step < 2; step++) {
        begin(SKEWED);
        work_and_meet(rank == 0 ? 600 : 150);
        end(SKEWED);
    }
    begin(LEFT);
    work_and_meet(rank == 0 ? 0 : 500);
    begin(RIGHT);
    work_and_meet(400);
    end(LEFT);
    if (rank == 0) begin(ROOT);
    work_and_meet(rank == 0 ? 600 : 900);
    if (rank == 0) end(ROOT);
    end(RIGHT);
    end(WHOLE);
    MPI_Finalize();
    for (int i = 0; i < REGIONS; i++) {
        if (!regions[i].calls) continue;
        printf("{\"name\": \"%s\", \"rank\": %d, \"elapsed\": %f, \"mpi\": %f, \"calls\": %d}\n", names[i], rank,
               regions[i].elapsed, regions[i].mpi, regions[i].calls);
        fflush(stdout);
    }
}
