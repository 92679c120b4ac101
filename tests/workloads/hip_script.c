/* Plays a HIP program on the fake ROCm. Usage: hip_script RUNTIME LINE...
 *
 * The fake SDK, if it is loaded, gets every line but those of script.h and these:
 *
 *   load PATH         loads a library privately
 *   global PATH       loads one into the global scope
 *   profiler PATH     starts the profiler in a library, and prints the result
 *   table NAME        a runtime offers its table; prints whether the SDK took it
 *   init              HIP's first call, which sets the origin
 *   state             prints how many of the SDK's contexts are active, or -1 if it has not started
 *   mpi               an MPI call
 *   child             forks, and the child makes a HIP call and exits
 *   locked LINE       plays the line and waits for one, all under the lock of the loader's list
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>

#include "script.h"
#include "stub_mpi.h"

static int (*offer)(const char *);

static void *sdk(const char *name) {
    void *library = dlopen("librocprofiler-sdk.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? dlsym(library, name) : NULL;
}

static void fake(const char *line) {
    void (*does)(const char *) = sdk("fake_sdk_do");
    if (does) does(line);
}

static void *load(const char *path, int scope) {
    return dlopen(path, RTLD_NOW | scope) ?: (fprintf(stderr, "%s\n", dlerror()), abort(), NULL);
}

static int play_and_wait(struct dl_phdr_info *object, size_t size, void *line) {
    return (void)object, (void)size, play(line), getchar(), 1;
}

static void play(const char *line) {
    if (!strncmp(line, "load ", 5)) {
        load(line + 5, RTLD_LOCAL);
    } else if (!strncmp(line, "global ", 7)) {
        load(line + 7, RTLD_GLOBAL);
    } else if (!strncmp(line, "profiler ", 9)) {
        printf("{\"profiler\": %d}\n", ((int (*)(void))dlsym(load(line + 9, RTLD_LOCAL), "start_profiler"))());
    } else if (!strncmp(line, "table ", 6)) {
        printf("{\"taken\": %s}\n", offer(line + 6) ? "false" : "true");
    } else if (!strcmp(line, "init")) {
        offer("hip"), fake("enter hipInit"), offer("hsa"), fake("exit hipInit");
        set_origin();
    } else if (!strcmp(line, "state")) {
        int (*contexts)(void) = sdk("fake_sdk_contexts");
        printf("{\"contexts\": %d}\n", contexts ? contexts() : -1);
    } else if (!strcmp(line, "mpi")) {
        MPI_Recv(&ranks, 0, 0, 0, 0, 0, NULL);
    } else if (!strncmp(line, "locked ", 7)) {
        dl_iterate_phdr(play_and_wait, (void *)(line + 7));
    } else if (!strcmp(line, "child")) {
        if (fork() == 0) fake("enter hipFree"), fake("exit hipFree"), exit(0);
        wait(NULL);
    } else {
        fake(line);
    }
}

int main(int argc, char **argv) {
    offer = dlsym(load(argv[1], RTLD_LOCAL), "fake_register");
    return argc < 2 || play_all(argv + 2);
}
