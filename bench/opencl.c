/* Times the smallest kernel from its enqueueing to its end, on one core. With an argument, each has a callback that does nothing. */
#define _GNU_SOURCE
#include <sched.h>

#include "../tests/workloads/opencl.h"
#include "timing.h"

enum { KERNELS = 2000 };

static void CL_CALLBACK nothing(cl_event event, cl_int status, void *data) { (void)event, (void)status, (void)data; }

int main(int argc, char **argv) {
    static double times[BATCHES];
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    if (!argv || sched_setaffinity(0, sizeof core, &core)) return 1;
    find_devices();
    struct device *device = open_device(&devices[0]);
    cl_command_queue queue = new_queue(device, 0);
    cl_kernel kernel = new_kernel(device, 0);
    for (int batch = 0; batch < BATCHES; batch++) {
        double began = nanos();
        for (int turn = 0; turn < KERNELS; turn++) {
            cl_event event;
            launch(device, queue, kernel, NULL, argc > 1 ? &event : NULL);
            if (argc == 1) continue;
            CHECK(clSetEventCallback(event, CL_COMPLETE, nothing, NULL));
            CHECK(clReleaseEvent(event));
        }
        CHECK(clFinish(queue));
        times[batch] = (nanos() - began) / KERNELS;
    }
    printf("{\"nanos\": %f}\n", median(times, BATCHES));
}
