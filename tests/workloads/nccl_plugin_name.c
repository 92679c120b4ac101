/* Prints the name of the profiler plug-in that the fake NCCL finds, and whether the loader has an error left over. */
#include <dlfcn.h>
#include <stdio.h>

#include "nccl.h"

int main(void) {
    const char *error = dlerror();
    ncclCommDestroy(ncclCommInitRank(1, 2, 0));
    printf("%s%s\n", fake_nccl_plugin(), error ? error : "");
}
