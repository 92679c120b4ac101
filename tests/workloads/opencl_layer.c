/* Another tool's OpenCL layer, which prints how many kernels it saw. With LAYER_QUIRK it also gives
 * the runtime under it a habit that some drivers have:
 *   silent     completion callbacks never come
 *   timer      the device's timer starts far from the host's and runs 200 parts in a million fast
 *   unprofiled queues cannot be profiled
 *   switchable clSetCommandQueueProperty works, for the profiling of one queue
 *   strict     a profiling query's arguments are checked first, a callback holds a reference to its event, an event
 *              forgets a queue that was released, and every queue has a list of properties */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static cl_icd_dispatch below, ours;
static int kernels, is_profiled;

static int has(const char *quirk) {
    const char *chosen = getenv("LAYER_QUIRK");
    return chosen && !strcmp(chosen, quirk);
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *offset,
                     const size_t *global, const size_t *local, cl_uint count, const cl_event *after, cl_event *event) {
    cl_int error = below.clEnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, count, after, event);
    __atomic_fetch_add(&kernels, error == CL_SUCCESS, __ATOMIC_RELAXED);
    return error;
}

static cl_int ignore_callback(cl_event event, cl_int status, void (*callback)(cl_event, cl_int, void *), void *data) {
    (void)event, (void)status, (void)callback, (void)data;
    return CL_SUCCESS;
}

static cl_command_queue create_queue(cl_context context, cl_device_id device, cl_command_queue_properties flags,
                                     cl_int *error) {
    is_profiled = !!(flags & CL_QUEUE_PROFILING_ENABLE);
    if (has("switchable")) flags |= CL_QUEUE_PROFILING_ENABLE;
    if (!has("unprofiled") || !is_profiled) return below.clCreateCommandQueue(context, device, flags, error);
    if (error) *error = CL_INVALID_QUEUE_PROPERTIES;
    return NULL;
}

static cl_int profiling_info(cl_event event, cl_profiling_info name, size_t room, void *value, size_t *size) {
    if (has("strict") && (name < CL_PROFILING_COMMAND_QUEUED || (value && room < sizeof(cl_ulong)))) return CL_INVALID_VALUE;
    if (has("switchable") && !is_profiled) return CL_PROFILING_INFO_NOT_AVAILABLE;
    cl_int error = below.clGetEventProfilingInfo(event, name, room, value, size);
    if (!error && value && has("timer")) *(cl_ulong *)value += *(cl_ulong *)value / 5000 + (1ul << 62);
    return error;
}

static cl_int set_property(cl_command_queue queue, cl_command_queue_properties flags, cl_bool enable,
                           cl_command_queue_properties *old) {
    (void)queue;
    if (old) *old = is_profiled ? CL_QUEUE_PROFILING_ENABLE : 0;
    if (flags & CL_QUEUE_PROFILING_ENABLE) is_profiled = enable;
    return CL_SUCCESS;
}

static cl_int queue_info(cl_command_queue queue, cl_command_queue_info name, size_t room, void *value, size_t *size) {
    cl_int error = below.clGetCommandQueueInfo(queue, name, room, value, size);
    if (!error && value && name == CL_QUEUE_PROPERTIES && !is_profiled) *(cl_ulong *)value &= ~CL_QUEUE_PROFILING_ENABLE;
    return error;
}

static cl_command_queue released;

static cl_int release_queue(cl_command_queue queue) { return below.clReleaseCommandQueue(released = queue); }

static cl_int finish(cl_command_queue queue) { return released = NULL, below.clFinish(queue); }

static cl_int forgetful_event_info(cl_event event, cl_event_info name, size_t room, void *value, size_t *size) {
    cl_int error = below.clGetEventInfo(event, name, room, value, size);
    int is_gone = !error && value && name == CL_EVENT_COMMAND_QUEUE && released && *(cl_command_queue *)value == released;
    return is_gone ? CL_INVALID_COMMAND_QUEUE : error;
}

static void let_go(cl_event event, cl_int status, void *data) { (void)status, (void)data, below.clReleaseEvent(event); }

static cl_int retaining_callback(cl_event event, cl_int status, void (*callback)(cl_event, cl_int, void *), void *data) {
    below.clRetainEvent(event);
    below.clSetEventCallback(event, CL_COMPLETE, let_go, NULL);
    return below.clSetEventCallback(event, status, callback, data);
}

static cl_int made_up_list(cl_command_queue queue, cl_command_queue_info name, size_t room, void *value, size_t *size) {
    cl_ulong list[] = {CL_QUEUE_PROPERTIES, 0, 0};
    if (name != CL_QUEUE_PROPERTIES_ARRAY) return below.clGetCommandQueueInfo(queue, name, room, value, size);
    if (value && room < sizeof list) return CL_INVALID_ARG_SIZE;
    if (size) *size = sizeof list;
    cl_int error = below.clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof *list, list + 1, NULL);
    if (value) memcpy(value, list, sizeof list);
    return error;
}

static void report(void) { printf("the other layer saw %d kernels\n", kernels); }

cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *value, size_t *size) {
    cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    if (name != CL_LAYER_API_VERSION || (value && room < sizeof version)) return CL_INVALID_VALUE;
    if (value) memcpy(value, &version, sizeof version);
    if (size) *size = sizeof version;
    return CL_SUCCESS;
}

cl_int clInitLayerWithProperties(cl_uint length, const cl_icd_dispatch *target, cl_uint *our_length,
                                 const cl_icd_dispatch **table, const cl_ulong *properties) {
    (void)properties;
    if (length < sizeof ours / sizeof(void *)) return CL_INVALID_VALUE;
    below = *target;
    ours.clEnqueueNDRangeKernel = launch;
    ours.clCreateCommandQueue = create_queue;
    ours.clGetEventProfilingInfo = profiling_info;
    if (has("silent")) ours.clSetEventCallback = ignore_callback;
    if (has("switchable")) ours.clSetCommandQueueProperty = set_property, ours.clGetCommandQueueInfo = queue_info;
    if (has("strict")) {
        ours.clReleaseCommandQueue = release_queue, ours.clFinish = finish, ours.clGetEventInfo = forgetful_event_info;
        ours.clSetEventCallback = retaining_callback, ours.clGetCommandQueueInfo = made_up_list;
    }
    *our_length = sizeof ours / sizeof(void *);
    *table = &ours;
    return atexit(report);
}

/* This call binds to a preloaded library's function of the same name. */
cl_int clInitLayer(cl_uint length, const cl_icd_dispatch *target, cl_uint *our_length, const cl_icd_dispatch **table) {
    return clInitLayerWithProperties(length, target, our_length, table, NULL);
}
