/* Starts the fake driver, and has the fake CUPTI time the shim. Usage: cuda DRIVER CUPTI */
#include <dlfcn.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    ((int (*)(unsigned))dlsym(dlopen(argv[1], RTLD_NOW), "cuInit"))(0);
    ((void (*)(void))dlsym(dlopen(argv[2], RTLD_NOW), "time_the_shim"))();
}
