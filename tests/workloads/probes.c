/* Looks for optional libraries, by weak references and by name, and prints what it finds.
 * As a program, it then loads each argument privately, and probes again. As a library, it probes when loaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#define NAMES(X) \
    X(MPI_Init) X(MPI_Barrier) X(MPI_Allreduce_c) X(mpi_init_) X(mpi_init_f08_) X(cuptiSubscribe) X(cuptiFinalize) X(roctracer_open_pool)

#define DECLARE(name) extern void name(void) __attribute__((weak));
NAMES(DECLARE)

static void show(const char *name, void (*weak)(void)) {
    void *found = dlsym(RTLD_DEFAULT, name);
    printf("%s: weak %d, by name %d, error %d\n", name, !!weak, !!found, !!dlerror());
}

__attribute__((constructor)) static void probe(void) {
#define SHOW(name) show(#name, name);
    NAMES(SHOW)
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (!dlopen(argv[i], RTLD_NOW | RTLD_LOCAL)) return 1;
        probe();
    }
    return 7;
}
