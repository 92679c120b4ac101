/* Starts MPI, loads fortran_plugin.f90 privately, and says which Fortran names it can find. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

extern void mpi_init_(int *) __attribute__((weak));
static void (*volatile weak_init)(int *) = mpi_init_;

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    void *self = dlopen(NULL, RTLD_NOW);
    int weak = weak_init != NULL;
    ((void (*)(void))dlsym(dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), "meet"))();
    printf("%d %d %d\n", weak, !!dlsym(self, argv[2]), !!dlsym(self, argv[3]));
    MPI_Finalize();
}
