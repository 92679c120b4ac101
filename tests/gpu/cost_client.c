/* A CUPTI client that does the least that each way of measuring needs, for cost_worker.py to load.
 * Its callbacks read the clock, and its records are counted and thrown away. Any failure ends the process. */
#define _GNU_SOURCE
#include <cupti.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define BUFFER_SIZE (512 << 10)
#define SECOND 1000000000
#define WINDOW (SECOND / 100)
#define CHECK(call) \
    for (int code = (call); code;) fprintf(stderr, "%s failed with %d\n", #call, code), _exit(1)

/* Python reads these. `switch_nanos` is the time that windows spent in switching tracing on and off. */
uint64_t callbacks, kernel_records, graph_records, windows, switch_nanos;

static CUpti_SubscriberHandle subscriber;
static pthread_mutex_t in_window = PTHREAD_MUTEX_INITIALIZER;
static struct itimerspec schedule = {.it_interval.tv_sec = 1};
static int timer = -1;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (uint64_t)SECOND + time.tv_nsec;
}

static void count(uint64_t *counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

static void on_callback(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    (void)unused, (void)domain, (void)id, (void)data;
    now();
    count(&callbacks);
}

static void on_request(uint8_t **buffer, size_t *size, size_t *most_records) {
    *buffer = calloc(1, BUFFER_SIZE), *size = BUFFER_SIZE, *most_records = 0;
}

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    (void)context, (void)stream, (void)size;
    for (CUpti_Activity *record = NULL; valid && !cuptiActivityGetNextRecord(buffer, valid, &record);) {
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) count(&kernel_records);
        if (record->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) count(&graph_records);
    }
    free(buffer);
}

void subscribe(void) { CHECK(cuptiSubscribe(&subscriber, on_callback, NULL)); }

/* A copy can wait for the device too, and a query is how a program polls it. */
static void watch_waits_in(CUpti_CallbackDomain domain, CUpti_CallbackId ids) {
    for (CUpti_CallbackId id = 1; id < ids; id++) {
        const char *name = NULL;
        if (cuptiGetCallbackName(domain, id, &name) || !name) continue;
        if (strstr(name, "Synchronize") || strstr(name, "StreamQuery") || strstr(name, "EventQuery") || strstr(name, "Memcpy"))
            cuptiEnableCallback(1, subscriber, domain, id);
    }
}

void watch_waits(void) {
    watch_waits_in(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_SIZE);
    watch_waits_in(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_SIZE);
}

void offer_buffers(void) { CHECK(cuptiActivityRegisterCallbacks(on_request, on_complete)); }
void trace_graphs(void) { CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE)); }
void start_tracing(void) { CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)); }
void stop_tracing(void) { CHECK(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)); }
void flush_records(void) { CHECK(cuptiActivityFlushAll(0)); }

static void *trace_in_windows(void *unused) {
    for (uint64_t expirations;;) {
        if (read(timer, &expirations, sizeof expirations) < 0) continue;
        pthread_mutex_lock(&in_window);
        uint64_t began = now();
        start_tracing();
        uint64_t opened = now();
        usleep(WINDOW / 1000);
        uint64_t closing = now();
        stop_tracing();
        switch_nanos += opened - began + now() - closing;
        flush_records();
        count(&windows);
        pthread_mutex_unlock(&in_window);
    }
    return unused;
}

/* Traces for 10 ms of each second for which the clock runs, first after `delay` nanoseconds of it. */
void start_windows(int delay) {
    pthread_t thread;
    schedule.it_value.tv_nsec = delay + 1;
    CHECK((timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) < 0);
    CHECK(pthread_create(&thread, NULL, trace_in_windows, NULL));
}

/* The clock runs only while steps are timed, so that the windows take 1% of those and not of the pauses. */
void resume_clock(void) {
    if (timer >= 0) CHECK(timerfd_settime(timer, 0, &schedule, NULL));
}

/* Also waits for the end of an open window. */
void pause_clock(void) {
    if (timer < 0) return;
    CHECK(timerfd_settime(timer, 0, &(struct itimerspec){0}, &schedule));
    /* A time of zero would disarm the timer. */
    if (!schedule.it_value.tv_sec && !schedule.it_value.tv_nsec) schedule.it_value.tv_nsec = 1;
    pthread_mutex_lock(&in_window);
    pthread_mutex_unlock(&in_window);
}
