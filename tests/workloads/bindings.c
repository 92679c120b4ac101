/* Reaches MPI_Barrier in the ways that a loader can bind it.
 * With -DLINKED it makes four calls. Otherwise: bindings LIBRARY TIMES loads, calls and unloads a library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

#include "stub_mpi.h"

typedef int Barrier(int);

#ifdef LINKED
static Barrier *volatile in_data = MPI_Barrier;

__attribute__((constructor)) static void before_main(void) { MPI_Barrier(0); }

int main(void) {
    Barrier *by_name = dlsym(RTLD_DEFAULT, "MPI_Barrier");
    return MPI_Barrier(0) || in_data(0) || by_name(0) || in_data != by_name;
}
#else
int main(int argc, char **argv) {
    for (int times = atoi(argv[argc - 1]); times--;) {
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
        if (((Barrier *)dlsym(library, "MPI_Barrier"))(0) || dlclose(library)) return 1;
        if (dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD)) return 2;
    }
}
#endif
