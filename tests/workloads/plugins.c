/* With -DPLUGIN, asks its own MPI for a number. Otherwise, loads such plug-ins privately and asks each. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "stub_mpi.h"

#ifdef PLUGIN
void ask(void) { printf("%d\n", MPI_Cancel(NULL)); }
#else
#ifdef WRAPS
/* A tool in the program itself, which passes the call on. */
int MPI_Cancel(void *request) { return 10 + ((int (*)(void *))dlsym(RTLD_NEXT, "MPI_Cancel"))(request); }
#endif

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        ((void (*)(void))dlsym(dlopen(argv[i], RTLD_NOW | RTLD_LOCAL), "ask"))();
        if (dlerror()) return 1;
    }
}
#endif
