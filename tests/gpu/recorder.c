/* An injection library that writes down what the real CUPTI does, in the file that RECORDING names,
 * for tests/workloads/cuda_script.c to play back. Each line is a time and an event. All times, those
 * in records too, are in nanoseconds from the injection.
 *
 *   enter|exit NAME RESULT ADDRESS SIZE             an API callback; the last two for pinned memory
 *   resource ID DEVICE                              a resource callback
 *   request BUFFER                                  CUPTI asked for a buffer
 *   record BUFFER HEX NAME                          a record's bytes, and a kernel's name or "-"
 *   complete BUFFER                                 CUPTI gave the buffer back
 *   flush, flushed                                  around each cuptiActivityFlushAll
 *
 * RECORDING_LIVE is for a process that will be killed. Each line is then written at once, times are the
 * wall clock's, and the thread's ID follows a line's time.
 */
#define _GNU_SOURCE
#include <cupti.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BUFFER_SIZE (64 << 10)

static FILE *out;
static uint64_t origin;
static int is_live;
static pthread_mutex_t flushing = PTHREAD_MUTEX_INITIALIZER;

static void note(const char *format, ...) {
    uint64_t now;
    va_list arguments;
    cuptiGetTimestamp(&now);
    va_start(arguments, format);
    flockfile(out);
    fprintf(out, "%llu ", (unsigned long long)(now - origin));
    if (is_live) fprintf(out, "%ld ", syscall(SYS_gettid));
    vfprintf(out, format, arguments);
    if (is_live) fflush(out);
    funlockfile(out);
    va_end(arguments);
}

static void on_callback(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    (void)unused;
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
        uint32_t device = 0;
        if (id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) cuptiGetDeviceId(((CUpti_ResourceData *)data)->context, &device);
        note("resource %u %u\n", id, device);
        return;
    }
    const CUpti_CallbackData *call = data;
    const char *name = call->functionName;
    const size_t *words = call->functionParams;
    int left = call->callbackSite == CUPTI_API_EXIT;
    size_t address = 0, size = 0;
    /* The runtime makes hundreds of these as it starts. */
    if (strstr(name, "cuGetProcAddress") || !strcmp(name, "cuDeviceGetAttribute")) return;
    if (left && (!strcmp(name, "cuMemHostAlloc") || !strcmp(name, "cuMemAllocHost_v2")))
        address = *(size_t *)words[0], size = words[1];
    else if (left && !strcmp(name, "cuMemHostRegister_v2"))
        address = words[0], size = words[1];
    else if (!strcmp(name, "cuMemFreeHost") || !strcmp(name, "cuMemHostUnregister"))
        address = words[0];
    int result = left && call->functionReturnValue ? *(int *)call->functionReturnValue : 0;
    note("%s %s %d %zu %zu\n", left ? "exit" : "enter", name, result, address, size);
}

static void on_request(uint8_t **buffer, size_t *size, size_t *most_records) {
    static uint64_t buffers;
    uint64_t *block = calloc(1, BUFFER_SIZE + sizeof *block);
    *block = __atomic_fetch_add(&buffers, 1, __ATOMIC_RELAXED);
    *buffer = (uint8_t *)(block + 1), *size = BUFFER_SIZE, *most_records = 0;
    note("request %u\n", (unsigned)*block);
}

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    (void)context, (void)stream, (void)size;
    uint64_t *block = (uint64_t *)buffer - 1;
    CUpti_Activity *next = NULL;
    for (int more = !cuptiActivityGetNextRecord(buffer, valid, &next); more;) {
        CUpti_Activity *record = next;
        more = !cuptiActivityGetNextRecord(buffer, valid, &next);
        /* Every kind recorded here keeps its times where a kernel does. */
        CUpti_ActivityKernel8 *kernel = (CUpti_ActivityKernel8 *)record;
        kernel->start -= origin, kernel->end -= origin;
        char hex[1024] = "", *end = hex;
        for (uint8_t *byte = (uint8_t *)record; byte < (more ? (uint8_t *)next : buffer + valid) && end < hex + 1020; byte++)
            end += sprintf(end, "%02x", *byte);
        int is_kernel = record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
        note("record %u %s %s\n", (unsigned)*block, hex, is_kernel ? kernel->name : "-");
    }
    note("complete %u\n", (unsigned)*block);
    free(block);
}

static void *flush_regularly(void *unused) {
    while (!usleep(200000) && !pthread_mutex_lock(&flushing)) {
        note("flush\n");
        cuptiActivityFlushAll(0);
        note("flushed\n");
        pthread_mutex_unlock(&flushing);
    }
    return unused;
}

static void at_exit(void) {
    pthread_mutex_lock(&flushing);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fflush(out);
}

int InitializeInjection(void) {
    CUpti_SubscriberHandle subscriber;
    pthread_t thread;
    if (!(out = fopen(getenv("RECORDING"), "w")) || cuptiSubscribe(&subscriber, on_callback, NULL)) abort();
    if (!(is_live = !!getenv("RECORDING_LIVE"))) cuptiGetTimestamp(&origin);
    cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API);
    cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
    cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CU_INIT_FINISHED);
    cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED);
    cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING);
    cuptiActivityRegisterCallbacks(on_request, on_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY2);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);
    atexit(at_exit);
    return !pthread_create(&thread, NULL, flush_regularly, NULL);
}
