/* Plays a CUDA program on the fake driver and the fake CUPTI.
 * Usage: cuda_script DRIVER CUPTI LINE...
 *
 * A line may start with "RANK:" to be one rank's alone, and then with a time in nanoseconds from the
 * origin, to wait for it. The fake CUPTI gets every line but these:
 *
 *   ranks COUNT       forks into that many processes
 *   load              loads CUPTI before CUDA starts, as PyTorch does
 *   init              cuInit; the origin is the moment at which every rank has finished it
 *   profiler PATH     subscribes through a plug-in that is linked against CUPTI, and prints the result
 *   profiler          the same by dlsym on CUPTI
 *   mpi device|host   an MPI call with such a buffer
 *   threads, queries  prints how many threads there are, or pointers the driver was asked about
 *   say TEXT, wait    prints a line; waits for one
 *   child             forks, and the child makes a CUDA call and exits
 *   die               SIGKILL
 */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "stub_mpi.h"

static const char *cupti_path;
static void *driver;
static int rank, ranks = 1;
static struct {
    _Atomic int ready;
    _Atomic unsigned long origin;
} *shared;

static void *cupti(const char *name) { return dlsym(dlopen(cupti_path, RTLD_NOW), name); }
static void fake(const char *line) { ((void (*)(const char *))cupti("fake_cupti_do"))(line); }

static void init(void) {
    char line[64];
    struct timespec now;
    ((int (*)(unsigned))dlsym(driver, "cuInit"))(0);
    fake("resource 5 0");
    if (++shared->ready == ranks) {
        clock_gettime(CLOCK_REALTIME, &now);
        shared->origin = now.tv_sec * 1000000000ul + now.tv_nsec;
    }
    while (!shared->origin) usleep(100);
    sprintf(line, "origin %lu", shared->origin);
    fake(line);
}

static void play(const char *line) {
    struct stat about;
    void *subscriber;
    if (sscanf(line, "ranks %d", &ranks) == 1) {
        while (rank < ranks - 1 && fork() == 0) rank++;
    } else if (!strcmp(line, "load")) {
        dlopen(cupti_path, RTLD_NOW);
    } else if (!strcmp(line, "init")) {
        init();
    } else if (!strncmp(line, "profiler ", 9)) {
        printf("{\"profiler\": %d}\n", ((int (*)(void))dlsym(dlopen(line + 9, RTLD_NOW), "start_profiler"))());
    } else if (!strcmp(line, "profiler")) {
        printf("{\"profiler\": %d}\n", ((int (*)(void **, void *, void *))cupti("cuptiSubscribe"))(&subscriber, NULL, NULL));
    } else if (!strncmp(line, "mpi ", 4)) {
        MPI_Recv(line[4] == 'd' ? dlsym(driver, "fake_device_memory") : &about, 1, 0, 0, 0, 0, NULL);
    } else if (!strcmp(line, "threads")) {
        printf("{\"threads\": %d}\n", stat("/proc/self/task", &about) ? -1 : (int)about.st_nlink - 2);
    } else if (!strcmp(line, "queries")) {
        printf("{\"queries\": %d}\n", *(int *)dlsym(driver, "fake_pointer_queries"));
    } else if (!strncmp(line, "say ", 4)) {
        puts(line + 4);
    } else if (!strcmp(line, "wait")) {
        getchar();
    } else if (!strcmp(line, "child")) {
        if (fork() == 0) fake("enter cudaFree"), fake("exit cudaFree"), exit(0);
        wait(NULL);
    } else if (!strcmp(line, "die")) {
        raise(SIGKILL);
    } else {
        fake(line);
    }
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    driver = dlopen(argv[1], RTLD_NOW);
    cupti_path = argv[2];
    for (int i = 3; i < argc; i++) {
        char *line = argv[i];
        if (line[1] == ':' && atoi(line) != rank) continue;
        if (line[1] == ':') line += 3;
        unsigned long due = shared->origin + strtoul(line, &line, 10);
        clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        play(line + (*line == ' '));
    }
    int status = 0;
    wait(&status);
    return status != 0;
}
