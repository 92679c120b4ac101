/* Prints everything by which a program might learn that its queues are profiled. */
#include "opencl.h"

#define SHOW(value) printf("%s = %lld\n", #value, (long long)(value))
#define LIST(...) (cl_queue_properties[]){__VA_ARGS__}

static struct device *d;
static cl_kernel kernel;

static void show_query(cl_command_queue queue, cl_command_queue_info name, size_t room) {
    cl_ulong value[8] = {9, 9, 9, 9, 9, 9, 9, 9};
    size_t size = 99;
    cl_int error = clGetCommandQueueInfo(queue, name, room, room ? value : NULL, &size);
    printf("query %#x in %zu bytes: %d, %zu bytes:", name, room, error, error ? 0 : size);
    for (int i = 0; i < 8; i++) printf(" %#lx", value[i]);
    puts("");
}

static void show_times(cl_event event) {
    cl_ulong time = 0;
    SHOW(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof time, &time, NULL));
    SHOW(time != 0);
    SHOW(clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, 1, &time, NULL));
    SHOW(clGetEventProfilingInfo(event, 0, sizeof time, &time, NULL));
}

static cl_uint event_references(cl_event event) {
    cl_uint count;
    CHECK(clGetEventInfo(event, CL_EVENT_REFERENCE_COUNT, sizeof count, &count, NULL));
    return count;
}

static void examine(cl_command_queue queue) {
    for (size_t room = 0; room <= 32; room += 4) {
        show_query(queue, CL_QUEUE_PROPERTIES, room);
        show_query(queue, CL_QUEUE_PROPERTIES_ARRAY, room);
    }
    cl_event gate = MAKE(clCreateUserEvent(d->context, &error)), event, marker;
    launch(d, queue, kernel, gate, &event);
    SHOW(event_references(event));
    show_times(event);
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    for (int i = 0; i < 10; i++) launch(d, queue, kernel, NULL, NULL);
    CHECK(clEnqueueMarkerWithWaitList(queue, 0, NULL, &marker));
    CHECK(clFinish(queue));
    show_times(event);
    show_times(marker);
    show_times(gate);
    CHECK(clReleaseEvent(marker));

    /* Ten leaked events would each keep a reference to their queue. The others are ours, our event's
     * and that of the runtime's last event. The runtime lets go of the rest a moment late. */
    cl_uint references = 99;
    for (int tries = 0; tries < 5000 && (references > 3 || event_references(event) != 1); tries++, usleep(1000))
        CHECK(clGetCommandQueueInfo(queue, CL_QUEUE_REFERENCE_COUNT, sizeof references, &references, NULL));
    SHOW(references <= 3);
    SHOW(event_references(event));

    CHECK(clRetainCommandQueue(queue));
    CHECK(clReleaseCommandQueue(queue));
    show_query(queue, CL_QUEUE_PROPERTIES, 8);
    CHECK(clReleaseCommandQueue(queue));
    show_times(event);
    CHECK(clReleaseEvent(event));
}

static void refusals(void) {
    cl_int code;
    cl_event untouched = (cl_event)0x10;
    cl_command_queue queue = new_queue(d, 0);
    char byte;
#define REFUSED(call) (SHOW(call != NULL), SHOW(code))
    REFUSED(clCreateCommandQueue(d->context, d->id, 1 << 20, &code));
    REFUSED(clCreateCommandQueue(NULL, d->id, 0, &code));
    REFUSED(clCreateCommandQueue(d->context, NULL, 0, &code));
    REFUSED(clCreateCommandQueueWithProperties(d->context, d->id, LIST(0x7777, 1, 0), &code));
    REFUSED(clEnqueueMapBuffer(queue, d->result, CL_TRUE, CL_MAP_WRITE, 0, 1 << 20, 0, NULL, &untouched, &code));
    REFUSED(clCreateBuffer(d->context, CL_MEM_COPY_HOST_PTR, 8, NULL, &code));
    SHOW(clEnqueueTask(NULL, kernel, 0, NULL, &untouched));
    SHOW(clEnqueueNDRangeKernel(queue, kernel, 0, NULL, NULL, NULL, 0, NULL, &untouched));
    SHOW(clEnqueueReadBuffer(queue, d->result, CL_TRUE, 64, 1, &byte, 0, NULL, &untouched));
    SHOW(clEnqueueReadBufferRect(queue, d->result, CL_TRUE, NULL, NULL, NULL, 0, 0, 0, 0, &byte, 0, NULL, NULL));
    SHOW(clEnqueueMigrateMemObjects(queue, 3, NULL, 0, 0, NULL, NULL));
    SHOW(clGetEventProfilingInfo(NULL, CL_PROFILING_COMMAND_END, 0, NULL, NULL));
    SHOW(clGetEventInfo(NULL, CL_EVENT_REFERENCE_COUNT, sizeof code, &code, NULL));
    SHOW(clGetCommandQueueInfo(NULL, CL_QUEUE_PROPERTIES, 0, NULL, NULL));
    SHOW(clReleaseCommandQueue(NULL));
    SHOW(clWaitForEvents(0, NULL));
    SHOW(untouched);
    CHECK(clFinish(queue));
}

/* Few runtimes have this call, so it is made only on request. */
static void switches(void) {
    cl_command_queue queue = new_queue(d, 0);
    for (int step = 0; step < 5; step++) {
        cl_command_queue_properties old = 9;
        cl_event event;
        SHOW(clSetCommandQueueProperty(queue, CL_QUEUE_PROFILING_ENABLE, step % 2, &old));
        SHOW(old);
        show_query(queue, CL_QUEUE_PROPERTIES, 8);
        launch(d, queue, kernel, NULL, &event);
        CHECK(clFinish(queue));
        show_times(event);
    }
}

int main(int count, char **arguments) {
    find_devices();
    d = open_device(&devices[0]);
    kernel = new_kernel(d, 1000);
    if (count > 1 && !strcmp(arguments[1], "switches")) {
        switches();
    } else {
        /* Each queue is released before the next is made, which tends to give it the same address. */
        for (cl_ulong flags = 0; flags < 4; flags++) {
            examine(new_queue(d, flags ^ CL_QUEUE_PROFILING_ENABLE));
            examine(MAKE(clCreateCommandQueueWithProperties(d->context, d->id, LIST(CL_QUEUE_PROPERTIES, flags, 0), &error)));
        }
        examine(MAKE(clCreateCommandQueueWithProperties(d->context, d->id, NULL, &error)));
        examine(MAKE(clCreateCommandQueueWithProperties(d->context, d->id, LIST(0), &error)));
        refusals();
    }
    print_account(d);
    return 0;
}
