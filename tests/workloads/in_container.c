/* Makes three MPI calls, and says what it finds in its container. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "stub_mpi.h"

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : ""; }
static const char *has(const char *path) { return access(path, F_OK) ? "false" : "true"; }

int main(void) {
    MPI_Init(NULL, NULL);
    for (int call = 0; call < 3; call++) MPI_Barrier(0);
    MPI_Finalize();
    fputs("the program's own line\n", stderr);
    printf("{\"cuda\": \"%s\", ", variable("CUDA_INJECTION64_PATH"));
    printf("\"pid\": %d, \"preload\": \"%s\", \"cuda_hip_level\": \"%s\", \"has_cupti\": %s, \"has_socket\": %s}\n",
           getpid(), variable("LD_PRELOAD"), variable("GPUTALLY_CUDA_HIP_LEVEL"),
           has("/usr/lib/gputally/cupti/libcupti.so.13"), has("/run/gputally/shim.sock"));
    return 0;
}
