/* One MPI rank that says what a preloaded tool adds to MPI_Barrier and to the calls of a non-blocking message,
 * against their PMPI_ names in the same process, and what a region and the tool's memory cost. Its parent counts instructions by stepping it. */
#define _GNU_SOURCE
#include <gputally.h>
#include <mpi.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

enum { STEPPED_CALLS = 5, CALLS_IN_MESSAGE = 4 };
static volatile long *steps;

/* The shim records no waits for a program that is linked to PMPI_ names, so these are looked up. */
static __typeof__(MPI_Barrier) *bare_barrier;
static __typeof__(MPI_Irecv) *bare_irecv;
static __typeof__(MPI_Isend) *bare_isend;
static __typeof__(MPI_Wait) *bare_wait;

static inline void message(__typeof__(bare_irecv) irecv, __typeof__(bare_isend) isend, __typeof__(bare_wait) wait) {
    static int values[2];
    MPI_Request receive, send;
    irecv(values, 1, MPI_INT, 0, 7, MPI_COMM_WORLD, &receive);
    isend(values + 1, 1, MPI_INT, 0, 7, MPI_COMM_WORLD, &send);
    wait(&receive, MPI_STATUS_IGNORE);
    wait(&send, MPI_STATUS_IGNORE);
}

static void tools_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void own_barrier(void) { bare_barrier(MPI_COMM_WORLD); }
static void tools_message(void) { message(MPI_Irecv, MPI_Isend, MPI_Wait); }
static void own_message(void) { message(bare_irecv, bare_isend, bare_wait); }

/* Shared pages are left out: the library's code, and the segment. */
static long private_kib(void) {
    char line[256];
    long kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file) && sscanf(line, "Anonymous: %ld", &kib) != 1) {
    }
    fclose(file);
    return kib;
}

/* The first call from a place is slower, so the second round counts. */
static double instructions(void (*calls)(void)) {
    for (volatile int round = 0; round < 2; round++) {
        syscall(SYS_tgkill, getpid(), getpid(), SIGUSR1);
        for (int call = 0; call < STEPPED_CALLS; call++) calls();
        syscall(SYS_tgkill, getpid(), getpid(), SIGUSR2);
    }
    return (double)*steps / STEPPED_CALLS;
}

static int step_through(pid_t child) {
    int status, stepping = 0;
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        int signal = WSTOPSIG(status);
        if (signal == SIGUSR1) *steps = 0, stepping = 1;
        if (signal == SIGUSR2) stepping = 0;
        *steps += signal == SIGTRAP;
        int is_ours = signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGTRAP;
        ptrace(stepping ? PTRACE_SINGLESTEP : PTRACE_CONT, child, 0, (void *)(long)(is_ours ? 0 : signal));
    }
    return status != 0;
}

int main(void) {
    static double added[BATCHES], requests[BATCHES], reads[BATCHES], regions[BATCHES], around[BATCHES];
    steps = mmap(NULL, sizeof *steps, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    if (child) return step_through(child);

    MPI_Init(NULL, NULL);
    bare_barrier = dlsym(RTLD_DEFAULT, "PMPI_Barrier");
    bare_irecv = dlsym(RTLD_DEFAULT, "PMPI_Irecv");
    bare_isend = dlsym(RTLD_DEFAULT, "PMPI_Isend");
    bare_wait = dlsym(RTLD_DEFAULT, "PMPI_Wait");
    void *(*talp_region)(const char *) = dlsym(RTLD_DEFAULT, "DLB_MonitoringRegionRegister");
    int (*talp_start)(void *) = dlsym(RTLD_DEFAULT, "DLB_MonitoringRegionStart");
    int (*talp_stop)(void *) = dlsym(RTLD_DEFAULT, "DLB_MonitoringRegionStop");
    void *region = talp_region ? talp_region("solve") : NULL;
    for (int batch = 0; batch < BATCHES; batch++) {
        added[batch] = TIME(MPI_Barrier(MPI_COMM_WORLD)) - TIME(bare_barrier(MPI_COMM_WORLD));
        requests[batch] = (TIME(tools_message()) - TIME(own_message())) / CALLS_IN_MESSAGE;
        reads[batch] = TIME(read_counter(), read_counter());
        regions[batch] = region ? TIME(talp_start(region), talp_stop(region))
                                : TIME(gputally_region_begin("solve"), gputally_region_end("solve"));
        around[batch] = (region ? TIME(talp_start(region), tools_barrier(), talp_stop(region))
                                : TIME(gputally_region_begin("solve"), tools_barrier(), gputally_region_end("solve"))) -
                        TIME(tools_barrier());
    }
    long memory = private_kib();
    if (ptrace(PTRACE_TRACEME, 0, 0, 0)) return perror("ptrace"), 1;
    double more = instructions(tools_barrier) - instructions(own_barrier);
    double more_with_request = (instructions(tools_message) - instructions(own_message)) / CALLS_IN_MESSAGE;
    printf("{\"addedNanos\": %f, \"twoReadsNanos\": %f, \"regionNanos\": %f, \"addedInstructions\": %f, \"privateKib\": %ld, "
           "\"requestNanos\": %f, \"requestInstructions\": %f, \"regionAroundCallNanos\": %f}\n",
           median(added, BATCHES), median(reads, BATCHES), median(regions, BATCHES), more, memory,
           median(requests, BATCHES), more_with_request, median(around, BATCHES));
    return MPI_Finalize();
}
