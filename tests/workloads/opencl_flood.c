/* Runs one kernel, waits for a line, and then runs more kernels than the interval ring holds. */
#include "opencl.h"

int main(void) {
    find_devices();
    struct device *d = open_device(&devices[device_count - 1]);
    cl_command_queue queue = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
    cl_kernel kernel = new_kernel(d, 100);
    cl_ulong summed = 0;
    for (int i = 0; i < 280000; i++) {
        cl_event event;
        cl_ulong start, end;
        launch(d, queue, kernel, NULL, &event);
        CHECK(clFinish(queue));
        CHECK(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL));
        CHECK(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL));
        CHECK(clReleaseEvent(event));
        summed += end - start;
        if (i == 0 && getchar() == EOF) return 1;
    }
    printf("{\"kernels\":%zu,\"kernelSeconds\":%.9f}\n", d->kernels, summed / 1e9);
    return 0;
}
