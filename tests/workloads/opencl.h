/* What the OpenCL workloads share: the choice of devices, one kernel, and their own account. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_0_APIS
#define CL_USE_DEPRECATED_OPENCL_1_1_APIS
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_DEVICES 16
#define CHECK(call) check(call, #call)
/* For a call that returns an object and takes `&error`. */
#define MAKE(call) ({ cl_int error; __auto_type made = call; check(error, #call); made; })

static inline void check(cl_int error, const char *what) {
    if (error == CL_SUCCESS) return;
    fprintf(stderr, "%s failed with %d\n", what, error);
    exit(1);
}

struct device {
    cl_device_id id;
    cl_context context;
    cl_program program;
    cl_mem result;
    size_t kernels, copies, fills, to_device, to_host, within, filled;
    cl_event timed[1024];
    size_t timed_count;
};

static struct device devices[MAX_DEVICES];
static cl_uint device_count;
static cl_platform_id platform;

/* Takes the first platform's GPUs, or where no platform has any, the first platform's devices. */
static inline void find_devices(void) {
    cl_platform_id platforms[16];
    cl_device_id ids[MAX_DEVICES];
    cl_uint count;
    CHECK(clGetPlatformIDs(16, platforms, &count));
    for (cl_uint i = 0; i < 2 * count && !device_count; i++) {
        platform = platforms[i % count];
        cl_device_type type = i < count ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_ALL;
        if (clGetDeviceIDs(platform, type, MAX_DEVICES, ids, &device_count)) device_count = 0;
    }
    if (!device_count) check(CL_DEVICE_NOT_FOUND, "finding a device");
    if (device_count > MAX_DEVICES) device_count = MAX_DEVICES;
    for (cl_uint i = 0; i < device_count; i++) devices[i].id = ids[i];
}

static inline struct device *open_device(struct device *d) {
    const char *source = "kernel void spin(global float *out, uint steps) {"
                         "  float x = steps;"
                         "  for (uint i = 0; i < steps; i++) x = x * 0.999f + 1;"
                         "  *out = x;"
                         "}";
    d->context = MAKE(clCreateContext(NULL, 1, &d->id, NULL, NULL, &error));
    d->program = MAKE(clCreateProgramWithSource(d->context, 1, &source, NULL, &error));
    CHECK(clBuildProgram(d->program, 1, &d->id, NULL, NULL, NULL));
    d->result = MAKE(clCreateBuffer(d->context, CL_MEM_READ_WRITE, 64, NULL, &error));
    return d;
}

static inline cl_command_queue new_queue(struct device *d, cl_command_queue_properties flags) {
    return MAKE(clCreateCommandQueue(d->context, d->id, flags, &error));
}

/* A million steps take a few milliseconds. */
static inline cl_kernel new_kernel(struct device *d, cl_uint steps) {
    cl_kernel kernel = MAKE(clCreateKernel(d->program, "spin", &error));
    CHECK(clSetKernelArg(kernel, 0, sizeof d->result, &d->result));
    CHECK(clSetKernelArg(kernel, 1, sizeof steps, &steps));
    return kernel;
}

static inline void launch(struct device *d, cl_command_queue queue, cl_kernel kernel, cl_event after,
                          cl_event *event) {
    size_t one = 1;
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, !!after, after ? &after : NULL, event));
    __atomic_fetch_add(&d->kernels, 1, __ATOMIC_RELAXED);
}

/* A place for an event whose times go into the account. */
static inline cl_event *timed(struct device *d) {
    return &d->timed[__atomic_fetch_add(&d->timed_count, 1, __ATOMIC_RELAXED)];
}

static inline int by_start(const void *a, const void *b) {
    cl_ulong first = *(const cl_ulong *)a, second = *(const cl_ulong *)b;
    return (first > second) - (first < second);
}

/* One line of JSON, under the names of gputally's report. */
static inline void print_account(struct device *d) {
    cl_ulong spans[1024][2], reached = 0, covered = 0, summed = 0;
    for (size_t i = 0; i < d->timed_count; i++) {
        CHECK(clGetEventProfilingInfo(d->timed[i], CL_PROFILING_COMMAND_START, 8, &spans[i][0], NULL));
        CHECK(clGetEventProfilingInfo(d->timed[i], CL_PROFILING_COMMAND_END, 8, &spans[i][1], NULL));
    }
    qsort(spans, d->timed_count, sizeof *spans, by_start);
    for (size_t i = 0; i < d->timed_count; i++) {
        summed += spans[i][1] - spans[i][0];
        if (spans[i][0] > reached) reached = spans[i][0];
        if (spans[i][1] > reached) covered += spans[i][1] - reached, reached = spans[i][1];
    }
    printf("{\"kernels\":%zu,\"copies\":%zu,\"fills\":%zu,\"hostToDeviceBytes\":%zu,"
           "\"deviceToHostBytes\":%zu,\"deviceToDeviceBytes\":%zu,\"filledBytes\":%zu,"
           "\"kernelSeconds\":%.9f,\"summedSeconds\":%.9f}\n",
           d->kernels, d->copies, d->fills, d->to_device, d->to_host, d->within, d->filled,
           covered / 1e9, summed / 1e9);
    fflush(stdout);
}
