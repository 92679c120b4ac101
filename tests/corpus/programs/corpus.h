/* What the corpus's MPI programs share. Each is a table of scenarios, of which the first argument names one. */
#include "common.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD
#define SCENARIO(name) {#name, name, MPI_THREAD_FUNNELED}
#define THREADED(name) {#name, name, MPI_THREAD_MULTIPLE}
/* A count of ints that neither MPI sends before the receive is posted. */
#define LARGE (1 << 18)

struct scenario {
    const char *name;
    void (*play)(void);
    int thread_level;
};

static int rank, ranks, data[LARGE];
/* The length of a quiet phase, in seconds. */
static double quiet;

static inline void send_to(int peer, int tag) { MPI_Send(&rank, 1, MPI_INT, peer, tag, WORLD); }

static inline void receive_from(int peer, int tag) {
    int value;
    MPI_Recv(&value, 1, MPI_INT, peer, tag, WORLD, MPI_STATUS_IGNORE);
}

/* The seconds for which this thread has waited for a CPU. */
static inline double run_queue_wait(void) {
    double nanoseconds = 0;
    FILE *file = fopen("/proc/self/schedstat", "r");
    if (!file || fscanf(file, "%*f %lf", &nanoseconds) != 1) abort();
    fclose(file);
    return nanoseconds / 1e9;
}

static inline int play(int argc, char **argv, const struct scenario *scenario) {
    int provided;
    while (scenario->name && (argc < 2 || strcmp(scenario->name, argv[1]))) scenario++;
    if (!scenario->name) return fprintf(stderr, "%s: no such scenario\n", argv[0]), 2;
    quiet = quiet_seconds();
    die_with_parent();
    MPI_Init_thread(&argc, &argv, scenario->thread_level, &provided);
    if (provided < scenario->thread_level) abort();
    double began = now(), waited = run_queue_wait();
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    MPI_Barrier(WORLD);
    note_progress();
    scenario->play();
    printf("{\"starved\": %f}\n", (run_queue_wait() - waited) / (now() - began)), fflush(stdout);
    return MPI_Finalize();
}

#define MAIN(...) \
    int main(int argc, char **argv) { \
        static const struct scenario scenarios[] = {__VA_ARGS__, {NULL, NULL, 0}}; \
        return play(argc, argv, scenarios); \
    }
