/* Starts the real CUDA runtime, which may find no GPU. With an argument, a forked child starts the
 * driver again, and may crash in it whether or not it is measured. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int count = 0;
    printf("%s\n", cudaGetErrorName(cudaGetDeviceCount(&count)));
    fflush(stdout);
    if (argc > 1 && argv[1] && fork() == 0)
        printf("child %d\n", ((int (*)(unsigned))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(0));
    wait(NULL);
}
