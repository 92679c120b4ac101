/* Does what its arguments say, in order:
 *   +NAME, -NAME  begins or ends a region      many N      enters N regions named after this process
 *   launch N      launches N kernels           flood N     the same, tiny and without events
 *   write N       copies N bytes to the device gate        launches a kernel that waits for "open"
 *   finish        waits for the device         account     prints and resets its account of the device
 *   wait          prints a line, and reads one */
#include <gputally.h>

#include "opencl.h"

static struct device *device;
static cl_command_queue queue;
static cl_event gate;

static void use_device(const char *step, size_t count) {
    static char bytes[1 << 16];
    if (!device) {
        find_devices();
        device = open_device(&devices[0]);
        queue = new_queue(device, CL_QUEUE_PROFILING_ENABLE);
    }
    if (!strcmp(step, "launch") || !strcmp(step, "flood")) {
        int flood = step[0] == 'f';
        cl_kernel kernel = new_kernel(device, flood ? 1 : 5000000);
        while (count--) launch(device, queue, kernel, NULL, flood ? NULL : timed(device));
    } else if (!strcmp(step, "write")) {
        cl_mem buffer = MAKE(clCreateBuffer(device->context, CL_MEM_READ_WRITE, sizeof bytes, NULL, &error));
        CHECK(clEnqueueWriteBuffer(queue, buffer, CL_FALSE, 0, count, bytes, 0, NULL, NULL));
    } else if (!strcmp(step, "gate")) {
        gate = MAKE(clCreateUserEvent(device->context, &error));
        launch(device, queue, new_kernel(device, 5000000), gate, timed(device));
    } else if (!strcmp(step, "open")) {
        CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    } else if (!strcmp(step, "finish")) {
        CHECK(clFinish(queue));
    } else if (!strcmp(step, "account")) {
        print_account(device);
        device->kernels = device->timed_count = 0;
    } else {
        check(CL_INVALID_VALUE, step);
    }
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const char *step = argv[i];
        char text[64];
        if (step[0] == '+') {
            gputally_region_begin(step + 1);
        } else if (step[0] == '-') {
            gputally_region_end(step + 1);
        } else if (!strcmp(step, "wait")) {
            puts("waiting");
            fflush(stdout);
            if (!fgets(text, sizeof text, stdin)) return 1;
        } else {
            size_t count = i + 1 < argc && strchr("123456789", argv[i + 1][0]) ? atoi(argv[++i]) : 0;
            if (strcmp(step, "many")) use_device(step, count);
            else while (count--) {
                snprintf(text, sizeof text, "%d.%zu", getpid(), count);
                gputally_region_begin(text);
                gputally_region_end(text);
            }
        }
    }
}
