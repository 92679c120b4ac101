/* On every device: timed kernels, and each kind of transfer that the device has. Sizes differ by
 * device and by command, so that no two mistakes cancel. Prints an account for each device. */
#include "opencl.h"

#define END 0, NULL, NULL
#define COPY(direction, bytes, call) (CHECK(call), d->copies++, d->direction += (bytes))
#define FILL(bytes, call) (CHECK(call), d->fills++, d->filled += (bytes))
#define MAP(bytes, call) (d->copies++, d->to_host += (bytes), MAKE(call))

enum { SIZE = 1 << 20 };
static char host[SIZE], other_host[SIZE];
static const size_t origin[3];
static const cl_uint pattern[4] = {7};

static cl_ulong ask(struct device *d, cl_device_info name) {
    cl_ulong value = 0;
    clGetDeviceInfo(d->id, name, sizeof value, &value, NULL);
    return value;
}

static void buffers(struct device *d, cl_command_queue q, size_t n) {
    cl_mem a = MAKE(clCreateBuffer(d->context, CL_MEM_COPY_HOST_PTR, SIZE - n, host, &error));
    cl_mem b = MAKE(clCreateBufferWithProperties(d->context, NULL, CL_MEM_COPY_HOST_PTR, SIZE / 2, host, &error));
    d->to_device += SIZE - n + SIZE / 2;

    COPY(to_device, 1001 * n, clEnqueueWriteBuffer(q, a, CL_TRUE, 8, 1001 * n, host, END));
    COPY(to_device, 1103 * n, clEnqueueWriteBuffer(q, b, CL_FALSE, 16, 1103 * n, host, END));
    COPY(to_host, 1201 * n, clEnqueueReadBuffer(q, a, CL_FALSE, 24, 1201 * n, other_host, END));
    COPY(to_host, 1301 * n, clEnqueueReadBuffer(q, b, CL_TRUE, 32, 1301 * n, other_host, END));
    COPY(within, 1409 * n, clEnqueueCopyBuffer(q, a, b, 40, 48, 1409 * n, END));
    FILL(1500 * n, clEnqueueFillBuffer(q, a, pattern, 4, 56, 1500 * n, END));

    size_t up[3] = {13, 5, n}, down[3] = {17, 7, n}, across[3] = {19, 3, n};
    COPY(to_device, 65 * n, clEnqueueWriteBufferRect(q, a, CL_TRUE, origin, origin, up, 64, 1024, 32, 512, host, END));
    COPY(to_host, 119 * n,
         clEnqueueReadBufferRect(q, a, CL_TRUE, origin, origin, down, 64, 1024, 32, 512, other_host, END));
    COPY(within, 57 * n, clEnqueueCopyBufferRect(q, a, b, origin, origin, across, 64, 1024, 32, 512, END));

    char *read = MAP(2003 * n, clEnqueueMapBuffer(q, a, CL_TRUE, CL_MAP_READ, 0, 2003 * n, END, &error));
    char *written = MAP(2111 * n, clEnqueueMapBuffer(q, b, CL_FALSE, CL_MAP_WRITE, 0, 2111 * n, END, &error));
    char *replaced =
        MAP(0, clEnqueueMapBuffer(q, a, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION, SIZE / 2, 2203 * n, END, &error));
    COPY(to_device, 0, clEnqueueUnmapMemObject(q, a, read, END));
    COPY(to_device, 2111 * n, clEnqueueUnmapMemObject(q, b, written, END));
    COPY(to_device, 2203 * n, clEnqueueUnmapMemObject(q, a, replaced, END));

    cl_mem both[2] = {a, b};
    COPY(to_host, SIZE / 2, clEnqueueMigrateMemObjects(q, 1, &b, CL_MIGRATE_MEM_OBJECT_HOST, END));
    COPY(to_device, SIZE - n + SIZE / 2, clEnqueueMigrateMemObjects(q, 2, both, 0, END));
    COPY(to_device, 0, clEnqueueMigrateMemObjects(q, 1, &a, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, END));

    /* Neither a refused command nor a marker counts. */
    if (clEnqueueWriteBuffer(q, a, CL_TRUE, SIZE, SIZE, host, END) == CL_SUCCESS) exit(1);
    CHECK(clEnqueueMarkerWithWaitList(q, END));
}

static void images(struct device *d, cl_command_queue q, size_t n) {
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT16};
    cl_image_desc flat = {.image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = 64, .image_height = 32};
    const size_t pixel = 8;
    cl_mem a = MAKE(clCreateImage(d->context, CL_MEM_COPY_HOST_PTR, &format, &flat, host, &error));
    cl_mem b = MAKE(clCreateImage2D(d->context, CL_MEM_COPY_HOST_PTR, &format, 48, 24, 0, host, &error));
    cl_mem cube = MAKE(clCreateImage3D(d->context, CL_MEM_COPY_HOST_PTR, &format, 16, 8, 20, 0, 0, host, &error));
    cl_mem buffer = MAKE(clCreateBuffer(d->context, 0, SIZE, NULL, &error));
    d->to_device += pixel * (64 * 32 + 48 * 24 + 16 * 8 * 20);

#define ROWS(width) (size_t[3]){width, n, 1}
    COPY(to_device, pixel * 15 * n, clEnqueueWriteImage(q, cube, CL_TRUE, origin, (size_t[3]){5, 3, n}, 0, 0, host, END));
    COPY(to_host, pixel * 23 * n, clEnqueueReadImage(q, a, CL_TRUE, origin, ROWS(23), 0, 0, other_host, END));
    COPY(within, pixel * 29 * n, clEnqueueCopyImage(q, a, b, origin, origin, ROWS(29), END));
    COPY(within, pixel * 31 * n, clEnqueueCopyImageToBuffer(q, a, buffer, origin, ROWS(31), 0, END));
    COPY(within, pixel * 37 * n, clEnqueueCopyBufferToImage(q, buffer, b, 0, origin, ROWS(37), END));
    FILL(pixel * 41 * n, clEnqueueFillImage(q, a, pattern, origin, ROWS(41), END));
    size_t pitch;
    void *mapped = MAP(pixel * 43 * n, clEnqueueMapImage(q, a, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, origin, ROWS(43),
                                                         &pitch, NULL, END, &error));
    COPY(to_device, pixel * 43 * n, clEnqueueUnmapMemObject(q, a, mapped, END));
}

static void shared_memory(struct device *d, cl_command_queue q, size_t n) {
    char *a = clSVMAlloc(d->context, CL_MEM_READ_WRITE, SIZE, 0);
    char *b = clSVMAlloc(d->context, CL_MEM_READ_WRITE, SIZE / 4, 0);
    COPY(to_device, 3001 * n, clEnqueueSVMMemcpy(q, CL_TRUE, a + 64, host, 3001 * n, END));
    COPY(to_host, 3109 * n, clEnqueueSVMMemcpy(q, CL_FALSE, other_host, a + 128, 3109 * n, END));
    COPY(within, 3203 * n, clEnqueueSVMMemcpy(q, CL_FALSE, b, a, 3203 * n, END));
    COPY(within, 0, clEnqueueSVMMemcpy(q, CL_TRUE, other_host, host, 3301 * n, END));
    FILL(3400 * n, clEnqueueSVMMemFill(q, a, pattern, 4, 3400 * n, END));
    COPY(to_host, 3511 * n, clEnqueueSVMMap(q, CL_TRUE, CL_MAP_WRITE, a, 3511 * n, END));
    COPY(to_device, 3511 * n, clEnqueueSVMUnmap(q, a, END));
    COPY(to_host, 3607 * n, clEnqueueSVMMap(q, CL_TRUE, CL_MAP_READ, a, 3607 * n, END));
    COPY(to_device, 0, clEnqueueSVMUnmap(q, a, END));
    const void *both[2] = {a, b};
    if (clEnqueueSVMMigrateMem(q, 2, both, (size_t[2]){4096 * n, 0}, 0, END) == CL_SUCCESS)
        d->copies++, d->to_device += 4096 * n + SIZE / 4;
    CHECK(clFinish(q));
    clSVMFree(d->context, a);
    CHECK(clEnqueueSVMFree(q, 1, (void *[]){b}, NULL, NULL, END));
}

static void CL_CALLBACK native(void *arguments) { (void)arguments; }

static void kernels(struct device *d, cl_command_queue q, size_t n) {
    cl_kernel kernel = new_kernel(d, 2000000);
    for (size_t i = 0; i < 4 + n; i++) launch(d, q, kernel, NULL, timed(d));
    CHECK(clEnqueueTask(q, kernel, 0, NULL, timed(d)));
    d->kernels++;
    if (ask(d, CL_DEVICE_EXECUTION_CAPABILITIES) & CL_EXEC_NATIVE_KERNEL) {
        CHECK(clEnqueueNativeKernel(q, native, host, 8, 0, NULL, NULL, 0, NULL, timed(d)));
        d->kernels++;
    }
}

int main(void) {
    find_devices();
    for (size_t n = 1; n <= device_count; n++) {
        struct device *d = open_device(&devices[n - 1]);
        cl_command_queue unprofiled = new_queue(d, 0), profiled = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
        buffers(d, unprofiled, n);
        if (ask(d, CL_DEVICE_IMAGE_SUPPORT)) images(d, unprofiled, n), puts("images");
        if (ask(d, CL_DEVICE_SVM_CAPABILITIES)) shared_memory(d, unprofiled, n), puts("SVM");
        CHECK(clFinish(unprofiled));
        kernels(d, profiled, n);
        CHECK(clFinish(profiled));
        print_account(d);
    }
    /* No exit handler runs, and no callback is waited for. */
    _exit(0);
}
