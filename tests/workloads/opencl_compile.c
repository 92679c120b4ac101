/* Builds a program, and prints for how long the build took. */
#include <time.h>

#include "opencl.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
    const char *source = "kernel void one(global float *out) { *out = 1; }";
    find_devices();
    cl_context context = MAKE(clCreateContext(NULL, 1, &devices->id, NULL, NULL, &error));
    cl_program program = MAKE(clCreateProgramWithSource(context, 1, &source, NULL, &error));
    double began = now();
    CHECK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    printf("{\"compile\": %f}\n", now() - began);
}
