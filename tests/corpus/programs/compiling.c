/* Spends its time building OpenCL programs, each unlike the last, and runs one tiny kernel. */
#include <time.h>

#include "../../workloads/opencl.h"

int main(void) {
    find_devices();
    struct device *d = open_device(devices);
    cl_command_queue queue = new_queue(d, 0);
    launch(d, queue, new_kernel(d, 1), NULL, NULL);
    CHECK(clFinish(queue));
    time_t end = time(NULL) + 4;
    for (int variant = 0; time(NULL) < end; variant++) {
        char text[128];
        const char *source = text;
        sprintf(text, "kernel void scale(global float *x) { x[get_global_id(0)] *= %d.%df; }", variant, getpid());
        cl_program program = MAKE(clCreateProgramWithSource(d->context, 1, &source, NULL, &error));
        CHECK(clBuildProgram(program, 0, NULL, "", NULL, NULL));
        CHECK(clReleaseProgram(program));
    }
}
