/* Repeats one pattern of work until it is killed. Usage: opencl_bound PATTERN
 *
 *   kernels   long kernels, back to back
 *   copies    large copies, and a short kernel
 *   host      a short kernel, then four times as long on the CPU
 *   sleep     a short kernel, then four times as long asleep
 *   once      a short kernel, and then nothing
 *   endless   waits for a kernel that runs for many seconds
 *   blocked   waits for a kernel that never starts
 */
#include <time.h>

#include "opencl.h"

#define IS(name) (!strcmp(argv[1], name))

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    static char data[64 << 20];
    if (argc < 2) return 2;
    find_devices();
    struct device *d = open_device(devices);
    cl_command_queue queue = new_queue(d, 0);
    cl_mem buffer = MAKE(clCreateBuffer(d->context, CL_MEM_READ_WRITE, sizeof data, NULL, &error));
    launch(d, queue, new_kernel(d, 1), NULL, NULL);
    CHECK(clFinish(queue));
    puts("ready"), fflush(stdout);
    if (IS("once")) return getchar(), 0;

    cl_kernel kernel = new_kernel(d, IS("endless") ? -1 : IS("kernels") ? 100000000 : 5000000);
    cl_event gate = IS("blocked") ? MAKE(clCreateUserEvent(d->context, &error)) : NULL;
    for (;;) {
        double began = now();
        for (int i = 0; i < 8 * IS("copies"); i++)
            CHECK(clEnqueueWriteBuffer(queue, buffer, CL_FALSE, 0, sizeof data, data, 0, NULL, NULL));
        launch(d, queue, kernel, gate, NULL);
        CHECK(clFinish(queue));
        double rest = 4 * (now() - began);
        if (IS("sleep")) usleep(rest * 1e6);
        for (double until = now() + rest; IS("host") && now() < until;) {}
    }
}
