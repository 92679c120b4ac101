/* Plays a CUDA program on the fake driver and the fake CUPTI.
 * Usage: cuda_script DRIVER CUPTI LINE...
 *
 * The fake CUPTI gets every line but those of script.h and these:
 *
 *   load              loads CUPTI before CUDA starts, as PyTorch does
 *   load NAME         loads a library, or aborts
 *   init              cuInit, which sets the origin
 *   profiler PATH     subscribes through a plug-in that is linked against CUPTI, and prints the result
 *   profiler          the same by dlsym on CUPTI
 *   mpi device|host   an MPI call with such a buffer
 *   fortran           a call of mpif.h and one of mpi_f08, with device buffers
 *   queries           prints how many pointers the driver was asked about
 *   child             forks, and the child makes a CUDA call and exits
 *   soon LINE         plays the line on another thread, 0.1 s from now
 *   join              waits for that thread
 *   at-exit LINE      plays the line in an exit handler
 */
#include <dlfcn.h>
#include <pthread.h>

#include "script.h"
#include "stub_mpi.h"

static const char *cupti_path;
static void *driver;

static void *cupti(const char *name) { return dlsym(dlopen(cupti_path, RTLD_NOW), name); }
static void fake(const char *line) { ((void (*)(const char *))cupti("fake_cupti_do"))(line); }

static void init(void) {
    ((int (*)(unsigned))dlsym(driver, "cuInit"))(0);
    fake("resource 5 0");
    set_origin();
}

static void *play_soon(void *line) { return usleep(100000), play(line), NULL; }
static void play_at_exit(int status, void *line) { (void)status, play(line); }

static void play(const char *line) {
    static pthread_t other;
    void *subscriber;
    if (!strcmp(line, "load")) {
        dlopen(cupti_path, RTLD_NOW);
    } else if (!strncmp(line, "load ", 5)) {
        if (!dlopen(line + 5, RTLD_NOW)) fprintf(stderr, "%s\n", dlerror()), abort();
    } else if (!strcmp(line, "init")) {
        init();
    } else if (!strncmp(line, "profiler ", 9)) {
        printf("{\"profiler\": %d}\n", ((int (*)(void))dlsym(dlopen(line + 9, RTLD_NOW), "start_profiler"))());
    } else if (!strcmp(line, "profiler")) {
        printf("{\"profiler\": %d}\n", ((int (*)(void **, void *, void *))cupti("cuptiSubscribe"))(&subscriber, NULL, NULL));
    } else if (!strncmp(line, "mpi ", 4)) {
        MPI_Recv(line[4] == 'd' ? dlsym(driver, "fake_device_memory") : &subscriber, 1, 0, 0, 0, 0, NULL);
    } else if (!strcmp(line, "fortran")) {
        void *buffer = dlsym(driver, "fake_device_memory");
        int any = 0;
        mpi_recv_(buffer, &any, &any, &any, &any, &any, NULL, &any);
        mpi_recv_f08ts_(&buffer, &any, &any, &any, &any, &any, NULL, NULL);
    } else if (!strcmp(line, "queries")) {
        printf("{\"queries\": %d}\n", *(int *)dlsym(driver, "fake_pointer_queries"));
    } else if (!strncmp(line, "soon ", 5)) {
        pthread_create(&other, NULL, play_soon, (void *)(line + 5));
    } else if (!strcmp(line, "join")) {
        pthread_join(other, NULL);
    } else if (!strncmp(line, "at-exit ", 8)) {
        on_exit(play_at_exit, (void *)(line + 8));
    } else if (!strcmp(line, "child")) {
        if (fork() == 0) fake("enter cudaFree"), fake("exit cudaFree"), exit(0);
        wait(NULL);
    } else {
        fake(line);
    }
}

int main(int argc, char **argv) {
    driver = dlopen(argv[1], RTLD_NOW);
    cupti_path = argv[2];
    return argc < 3 || play_all(argv + 3);
}
