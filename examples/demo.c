/* A deliberately imbalanced MPI + OpenCL program for gputally to measure. `make demo` runs it.
 * Usage: demo [STEPS [hang]]. With "hang" it then deadlocks, each rank waiting for a message.
 *
 * In each step every rank waits for its input, uploads it, runs kernels on it, downloads it and joins a reduction.
 * Rank 0's input is slow, so the others wait for it in MPI_Allreduce and the device has little to do. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STEPS = 20, KERNELS = 2, ITEMS = 1 << 16, MAX_DEVICES = 64 };
static const double KERNEL_SECONDS = 0.004;

static const char *SOURCE = "kernel void relax(global float *data, uint rounds) {"
                            "    float x = data[get_global_id(0)];"
                            "    for (uint i = 0; i < rounds; i++) x = 0.999f * x + 0.001f;"
                            "    data[get_global_id(0)] = x;"
                            "}";

static void fail(const char *message, cl_int error) {
    fprintf(stderr, "demo: %s (OpenCL error %d)\n", message, error);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void check(cl_int error, const char *message) {
    if (error != CL_SUCCESS) fail(message, error);
}

/* A GPU if there is one, else any device. Where there are several, the ranks take them in turn. */
static cl_device_id choose_device(int rank) {
    const cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[16];
    cl_uint platform_count = 0;
    cl_int error = clGetPlatformIDs(16, platforms, &platform_count);
    for (int type = 0; type < 2; type++) {
        for (cl_uint i = 0; i < platform_count && i < 16; i++) {
            cl_device_id devices[MAX_DEVICES];
            cl_uint count = 0;
            error = clGetDeviceIDs(platforms[i], types[type], MAX_DEVICES, devices, &count);
            if (error == CL_SUCCESS && count > 0) return devices[rank % count % MAX_DEVICES];
        }
    }
    fail("no OpenCL device found; install your GPU's OpenCL driver, or pocl-opencl-icd to use the CPU", error);
    return NULL;
}

static void launch(cl_command_queue queue, cl_kernel kernel, cl_uint rounds) {
    size_t items = ITEMS;
    check(clSetKernelArg(kernel, 1, sizeof rounds, &rounds), "cannot set the kernel's length");
    check(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, NULL, 0, NULL, NULL), "cannot launch the kernel");
}

/* The number of rounds that takes about KERNEL_SECONDS, on a CPU and on a GPU alike. */
static cl_uint calibrate(cl_command_queue queue, cl_kernel kernel) {
    launch(queue, kernel, 1);
    check(clFinish(queue), "the kernel failed");
    for (cl_uint rounds = 16;; rounds *= 2) {
        double start = MPI_Wtime();
        launch(queue, kernel, rounds);
        check(clFinish(queue), "the kernel failed");
        double seconds = MPI_Wtime() - start;
        if (seconds > KERNEL_SECONDS / 2 || rounds == 1u << 30) return rounds;
    }
}

int main(int argc, char **argv) {
    static float data[ITEMS];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    cl_int error;
    cl_device_id device = choose_device(rank);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    check(error, "cannot create a context");
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, &error);
    check(error, "cannot create a queue");
    cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, &error);
    check(error, "cannot create the program");
    check(clBuildProgram(program, 1, &device, NULL, NULL, NULL), "cannot build the program");
    cl_kernel kernel = clCreateKernel(program, "relax", &error);
    check(error, "cannot create the kernel");
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof data, data, &error);
    check(error, "cannot create the buffer");
    check(clSetKernelArg(kernel, 0, sizeof buffer, &buffer), "cannot set the kernel's buffer");

    cl_uint rounds = calibrate(queue, kernel);
    MPI_Allreduce(MPI_IN_PLACE, &rounds, 1, MPI_UNSIGNED, MPI_MAX, MPI_COMM_WORLD);

    int steps = argc > 1 ? atoi(argv[1]) : STEPS;
    for (int step = 0; step < steps; step++) {
        usleep(rank == 0 ? 300000 : 5000);
        check(clEnqueueWriteBuffer(queue, buffer, CL_FALSE, 0, sizeof data, data, 0, NULL, NULL), "cannot upload");
        for (int i = 0; i < KERNELS; i++) launch(queue, kernel, rounds);
        check(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof data, data, 0, NULL, NULL), "cannot download");
        MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD);
    }

    if (argc > 2) MPI_Recv(data, 1, MPI_FLOAT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    char name[256] = "its device";
    clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    printf("rank %d ran %d steps of %d kernels on %s\n", rank, steps, KERNELS, name);
    MPI_Finalize();
    return 0;
}
