/* Ways to drive one device. Usage: opencl_queues SCENARIO [ARGUMENT]. Prints its own account. */
#include "opencl.h"

#include <pthread.h>
#include <sys/wait.h>

static struct device *d;
static const char *argument = "";

static void pause_at(const char *step) {
    char line[16];
    puts(step);
    fflush(stdout);
    if (!fgets(line, sizeof line, stdin)) exit(1);
}

static void *feed(void *shared) {
    cl_command_queue own = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
    cl_kernel kernel = new_kernel(d, 3000000);
    for (int i = 0; i < 20; i++) launch(d, i % 2 ? own : shared, kernel, NULL, timed(d));
    CHECK(clFinish(own));
    CHECK(clReleaseCommandQueue(own));
    return NULL;
}

/* Four threads, each with a queue of its own and one that they share. */
static void overlap(void) {
    cl_command_queue shared = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
    /* These settle the offset between the clocks, which a first launch gives only roughly. */
    for (int i = 0; i < 4; i++) launch(d, shared, new_kernel(d, 1), NULL, timed(d));
    CHECK(clFinish(shared));
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, feed, shared);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    CHECK(clFinish(shared));
}

/* A deep queue that stops half way, at a user event, with another queue waiting for its end. */
static void gated(void) {
    int in_order = strcmp(argument, "out-of-order");
    cl_command_queue queue = new_queue(d, CL_QUEUE_PROFILING_ENABLE | (in_order ? 0 : CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE));
    cl_command_queue other = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
    cl_event start = MAKE(clCreateUserEvent(d->context, &error)), gate = MAKE(clCreateUserEvent(d->context, &error));
    cl_kernel kernel = new_kernel(d, 5000000);
    cl_event last = start, *event;
    for (int i = 0; i < 60; i++, last = *event) launch(d, queue, kernel, last, event = timed(d));
    launch(d, queue, kernel, gate, event = timed(d));
    launch(d, other, kernel, *event, timed(d));
    CHECK(clFlush(queue));
    CHECK(clSetUserEventStatus(start, CL_COMPLETE));
    /* It makes no call while the queue drains, so only callbacks can tell of the progress. */
    pause_at("draining");
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(clFinish(queue));
    CHECK(clFinish(other));
    print_account(d);
    pause_at("drained");
}

static void CL_CALLBACK hold(void *arguments) {
    (void)arguments;
    pause_at("running");
}

/* One native kernel that runs until it is told to end, while short kernels pass it on another queue. */
static void held(void) {
    cl_command_queue slow = new_queue(d, CL_QUEUE_PROFILING_ENABLE), quick = new_queue(d, CL_QUEUE_PROFILING_ENABLE);
    cl_event *event = timed(d);
    cl_int status = CL_QUEUED;
    CHECK(clEnqueueNativeKernel(slow, hold, NULL, 0, 0, NULL, NULL, 0, NULL, event));
    d->kernels++;
    while (status > CL_RUNNING)
        CHECK(clGetEventInfo(*event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL));
    for (int i = 0; i < 20; i++) {
        usleep(20000);
        launch(d, quick, new_kernel(d, 1000), NULL, timed(d));
        CHECK(clFinish(quick));
    }
    CHECK(clFinish(slow));
}

/* Three kernels run, and one fails with the user event that it waits for. */
static void failed(void) {
    cl_command_queue queue = new_queue(d, 0), doomed = new_queue(d, 0);
    cl_kernel kernel = new_kernel(d, 1000);
    cl_event gate = MAKE(clCreateUserEvent(d->context, &error)), event;
    launch(d, doomed, kernel, gate, &event);
    d->kernels--;
    CHECK(clSetUserEventStatus(gate, -1));
    if (clWaitForEvents(1, &event) == CL_SUCCESS) exit(1);
    for (int i = 0; i < 3; i++) launch(d, queue, kernel, NULL, NULL);
    CHECK(clFinish(queue));
}

/* Learns in one way or another that its kernels have ended. */
static void ends_by(void) {
    cl_command_queue first = new_queue(d, 0), second = new_queue(d, 0);
    cl_kernel kernel = new_kernel(d, 100000);
    cl_event event;
    cl_int status = CL_QUEUED;
    for (int i = 0; i < 50; i++) launch(d, first, kernel, NULL, i == 49 ? &event : NULL);
    CHECK(clFlush(first));
    launch(d, second, kernel, event, &event);
    CHECK(clFlush(second));
    if (!strcmp(argument, "finish")) CHECK(clFinish(second));
    if (!strcmp(argument, "wait")) CHECK(clWaitForEvents(1, &event));
    if (!strcmp(argument, "read")) {
        CHECK(clEnqueueReadBuffer(second, d->result, CL_TRUE, 0, sizeof status, &status, 0, NULL, NULL));
        d->copies++, d->to_host += sizeof status;
    }
    while (!strcmp(argument, "poll") && status > CL_COMPLETE)
        CHECK(clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL));
}

/* More queues, one after another, than the shim has room for at once. */
static void churn(void) {
    cl_kernel kernel = new_kernel(d, 1);
    for (int i = 0; i < 5000; i++) {
        cl_command_queue queue = new_queue(d, 0);
        launch(d, queue, kernel, NULL, NULL);
        CHECK(clFinish(queue));
        CHECK(clReleaseCommandQueue(queue));
    }
}

/* More queues at once than the shim has room for. */
static void crowd(void) {
    cl_kernel kernel = new_kernel(d, 1);
    for (int i = 0; i < 4200; i++) {
        cl_command_queue queue = new_queue(d, 0);
        cl_command_queue_properties flags;
        CHECK(clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof flags, &flags, NULL));
        if (flags) exit(1);
        launch(d, queue, kernel, NULL, NULL);
        CHECK(clFinish(queue));
    }
}

/* A child goes on with its parent's queue, which only a driver without threads allows. */
static void forked(void) {
    cl_command_queue queue = new_queue(d, 0);
    cl_kernel kernel = new_kernel(d, 1000);
    for (int i = 0; i < 3; i++) launch(d, queue, kernel, NULL, NULL);
    CHECK(clFinish(queue));
    if (fork() == 0) {
        cl_command_queue_properties flags;
        for (int i = 0; i < 5; i++) launch(d, queue, kernel, NULL, NULL);
        CHECK(clFinish(queue));
        CHECK(clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof flags, &flags, NULL));
        _exit(flags != 0);
    }
    int status;
    if (wait(&status) < 0 || status) exit(1);
    d->kernels += 5;
}

/* Works on a part of the device, in a context of two parts that is given data before any queue. */
static void part(void) {
    struct device parts = {0};
    cl_device_id ids[2];
    cl_device_partition_property halves[] = {CL_DEVICE_PARTITION_BY_COUNTS, 1, 1, 0, 0};
    CHECK(clCreateSubDevices(d->id, halves, 2, ids, NULL));
    cl_context both = MAKE(clCreateContext(NULL, 2, (cl_device_id[]){devices[0].id, d->id}, NULL, NULL, &error));
    MAKE(clCreateBuffer(both, CL_MEM_COPY_HOST_PTR, sizeof halves, halves, &error));
    parts.id = ids[1];
    cl_command_queue queue = new_queue(open_device(&parts), 0);
    MAKE(clCreateBuffer(both, CL_MEM_COPY_HOST_PTR, sizeof ids, ids, &error));
    d->to_device = sizeof halves + sizeof ids;
    launch(d, queue, new_kernel(&parts, 1000), NULL, NULL);
    CHECK(clFinish(queue));
}

static volatile int is_held, is_let_go;

static void CL_CALLBACK await_the_host(void *arguments) {
    (void)arguments;
    for (is_held = 1; !is_let_go;) usleep(1000);
}

/* Makes another kind of queue while a kernel waits for the host, on a device that may run one command at a time. */
static void beside(void) {
    cl_command_queue first = new_queue(d, 0);
    alarm(60);
    CHECK(clEnqueueNativeKernel(first, await_the_host, NULL, 0, 0, NULL, NULL, 0, NULL, NULL));
    d->kernels++;
    CHECK(clFlush(first));
    while (!is_held) usleep(1000);
    cl_command_queue second = MAKE(clCreateCommandQueueWithProperties(d->context, d->id, NULL, &error));
    is_let_go = 1;
    CHECK(clFinish(first));
    launch(d, second, new_kernel(d, 1000), NULL, NULL);
    CHECK(clFinish(second));
    CHECK(clReleaseCommandQueue(second));
}

static void extension(void) {
    if (!clGetExtensionFunctionAddressForPlatform(platform, "clEnqueueCommandBufferKHR")) exit(1);
}

int main(int count, char **arguments) {
    static const struct { const char *name; void (*run)(void); } scenarios[] = {
        {"overlap", overlap}, {"gated", gated}, {"held", held}, {"failed", failed},
        {"ends-by", ends_by}, {"churn", churn}, {"crowd", crowd}, {"forked", forked},
        {"part", part}, {"beside", beside}, {"extension", extension},
    };
    if (count == 2 && !strcmp(arguments[1], "list")) return find_devices(), 0;
    if (count > 2) argument = arguments[2];
    for (size_t i = 0; count > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(arguments[1], scenarios[i].name)) continue;
        find_devices();
        d = open_device(&devices[device_count - 1]);
        scenarios[i].run();
        print_account(d);
        /* No exit handler runs, and no callback is waited for. */
        _exit(0);
    }
    fputs("usage: opencl_queues SCENARIO [ARGUMENT]\n", stderr);
    return 2;
}
