/* A fake libcupti on the real headers, which fake_cupti_do() drives with lines of text.
 *
 * Its buffers behave as the real one's were seen to: a record is placed when its work is launched,
 * a flush closes the open buffer, and a buffer comes back once all its records have ended. The lines
 * are those of tests/gpu/recorder.c and these, whose times are in nanoseconds from `origin`:
 *
 *   origin TIME                                  on the wall clock; all other times count from it
 *   kernel DEVICE START END NAME
 *   copy DEVICE START END KIND BYTES FROM TO ASYNC    KIND, FROM and TO are CUPTI's own names' ends
 *   fill DEVICE START END BYTES
 *   migrate DEVICE HTOD|DTOH BYTES
 *   number ID                                    the next call's; work belongs to the call before
 *   drop COUNT                                   loses that many records
 *   hang                                         every later flush blocks for ever
 *   fatal                                        reports a fatal error, after which a call that sets anything aborts
 *   state                                        prints what the client has left switched on
 *
 * FAKE_CUPTI_FAIL names a function that fails, and FAKE_CUPTI_SLOW one that takes 0.2 s.
 * Call names are read from the headers in -DHEADERS.
 */
#define _GNU_SOURCE
#include <cupti.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cupti_records.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define IDS 2048
#define BUFFERS 256
#define MAY_FAIL() \
    if (is_broken || fails(__func__)) return is_broken ? (abort(), 0) : CUPTI_ERROR_UNKNOWN

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_CallbackFunc callback;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static char names[3][IDS][96], callbacks_on[CUPTI_CB_DOMAIN_SIZE][IDS];
static uint64_t kinds_on, origin, dropped;
static uint32_t next_call = 1;
static __thread int call_depth;
static int is_subscribed, is_broken, hangs, has_migration_counters, flushes_on_main_thread;

static struct buffer {
    uint8_t *memory;
    size_t size, filled;
    int is_recorded;
} buffers[BUFFERS], *open_buffer;

static int fails(const char *function) {
    if (getenv("FAKE_CUPTI_SLOW") && !strcmp(getenv("FAKE_CUPTI_SLOW"), function)) usleep(200000);
    return getenv("FAKE_CUPTI_FAIL") && !strcmp(getenv("FAKE_CUPTI_FAIL"), function);
}

static void read_names(int domain, const char *path, const char *format) {
    char line[256], name[96];
    unsigned id;
    FILE *header = fopen(path, "r");
    while (fgets(line, sizeof line, header))
        if (sscanf(line, format, name, &id) == 2 && id < IDS) strcpy(names[domain][id], name);
    fclose(header);
}

__attribute__((constructor)) static void read_headers(void) {
    read_names(CUPTI_CB_DOMAIN_DRIVER_API, HEADERS "/cupti_driver_cbid.h", " CUPTI_DRIVER_TRACE_CBID_%95s = %u");
    read_names(CUPTI_CB_DOMAIN_RUNTIME_API, HEADERS "/cupti_runtime_cbid.h", " CUPTI_RUNTIME_TRACE_CBID_%95s = %u");
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc function, void *data) {
    if (fails(__func__)) return is_broken = 1, CUPTI_ERROR_UNKNOWN;
    if (is_subscribed) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    is_subscribed = 1, callback = function, *handle = (CUpti_SubscriberHandle)&callback;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    MAY_FAIL();
    is_subscribed = 0;
    memset(callbacks_on, 0, sizeof callbacks_on);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
    MAY_FAIL();
    memset(callbacks_on[domain], on, IDS);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    MAY_FAIL();
    if (domain >= CUPTI_CB_DOMAIN_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    callbacks_on[domain][id] = on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    MAY_FAIL();
    if (id >= IDS || !names[domain][id][0]) return CUPTI_ERROR_INVALID_PARAMETER;
    *name = names[domain][id];
    return CUPTI_SUCCESS;
}

/* A context is its device's ordinal plus one. */
CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *device) {
    *device = (uintptr_t)context - 1;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *now) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    *now = time.tv_sec * 1000000000ull + time.tv_nsec;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc ask, CUpti_BuffersCallbackCompleteFunc give) {
    MAY_FAIL();
    request = ask, complete = give;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    /* Some kinds get switched on before one fails. */
    if (kinds_on) MAY_FAIL();
    if (kind == CUPTI_ACTIVITY_KIND_KERNEL) abort();
    if (kind == CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER && !has_migration_counters) return CUPTI_ERROR_NOT_READY;
    kinds_on |= 1ull << kind;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    MAY_FAIL();
    kinds_on &= ~(1ull << kind);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityConfigureUnifiedMemoryCounter(CUpti_ActivityUnifiedMemoryCounterConfig *counters, uint32_t count) {
    MAY_FAIL();
    has_migration_counters = count == 2 && counters[0].enable && counters[1].enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    *count = __atomic_exchange_n(&dropped, 0, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}

static size_t size_of(const CUpti_Activity *record) {
    switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(Kernel);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(Copy);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(PeerCopy);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(Fill);
    default: return sizeof(Migration);
    }
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *memory, size_t filled, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + size_of(*record) : memory;
    if (next >= memory + filled) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}

static void give_back(struct buffer *buffer) {
    complete(NULL, 0, buffer->memory, buffer->size, buffer->filled);
    *buffer = (struct buffer){0};
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    uint64_t now;
    while (hangs) pause();
    pthread_mutex_lock(&lock);
    cuptiGetTimestamp(&now);
    flushes_on_main_thread += gettid() == getpid();
    open_buffer = NULL;
    for (struct buffer *buffer = buffers; buffer < buffers + BUFFERS; buffer++) {
        int unfinished = 0;
        if (!buffer->memory || buffer->is_recorded) continue;
        /* Every kind keeps its times where a kernel does. */
        for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer->memory, buffer->filled, &record);) {
            if (((Kernel *)record)->end <= now) continue;
            if (flags) ((Kernel *)record)->start = ((Kernel *)record)->end = 0;
            else unfinished = 1;
        }
        if (!unfinished) give_back(buffer);
    }
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

static struct buffer *borrow(struct buffer *buffer) {
    size_t most_records;
    request(&buffer->memory, &buffer->size, &most_records);
    return buffer;
}

static void append(struct buffer *buffer, const void *record) {
    if (!(kinds_on >> ((CUpti_Activity *)record)->kind & 1)) return;
    if (!buffer && (!open_buffer || open_buffer->size - open_buffer->filled < size_of(record))) {
        for (open_buffer = buffers; open_buffer->memory;) open_buffer++;
        borrow(open_buffer);
    }
    if (!buffer) buffer = open_buffer;
    memcpy(buffer->memory + buffer->filled, record, size_of(record));
    buffer->filled += size_of(record);
}

static void api_callback(int is_exit, unsigned domain, const char *name, int result, void *address, size_t size) {
    /* The runtime's IDs are named with the release that brought them. */
    size_t length = strlen(name);
    unsigned id = 0;
    while (strncmp(names[domain][id], name, length) ||
           (names[domain][id][length] && (domain == CUPTI_CB_DOMAIN_DRIVER_API || names[domain][id][length] != '_')))
        if (++id == IDS) fprintf(stderr, "the headers have no %s\n", name), abort();

    /* A call that another makes has the outer one's number. */
    if (is_exit) call_depth -= call_depth > 0;
    else if (!call_depth++) next_call++;

    cuMemHostAlloc_params allocating = {.pp = &address, .bytesize = size};
    cuMemHostRegister_v2_params others = {.p = address, .bytesize = size};
    /* A graph's flags are given in the place of a size, and the structure with the parameters starts with them. */
    void *graph[] = {NULL, NULL, strstr(name, "WithParams") ? (void *)&size : (void *)size};
    cudaMemcpy_v3020_params copying = {.count = size};
    CUpti_CallbackData data = {.callbackSite = is_exit ? CUPTI_API_EXIT : CUPTI_API_ENTER, .functionName = name,
                               .functionParams = strstr(name, "Alloc") ? (void *)&allocating
                                                 : strstr(name, "Memcpy") || strstr(name, "Memset") ? (void *)&copying
                                                 : strstr(name, "Instantiate") ? (void *)graph : &others,
                               .functionReturnValue = is_exit ? &result : NULL, .context = (CUcontext)1,
                               .correlationId = next_call - 1};
    if (callbacks_on[domain][id]) callback(NULL, domain, id, &data);
}

#define NAMED(prefix, name) if (!strcmp(word, #name)) return CUPTI_ACTIVITY_##prefix##_KIND_##name
static uint8_t named(const char *word) {
    NAMED(MEMCPY, HTOD); NAMED(MEMCPY, DTOH); NAMED(MEMCPY, DTOD); NAMED(MEMCPY, HTOA); NAMED(MEMCPY, HTOH);
    NAMED(MEMCPY, PTOP); NAMED(MEMORY, PAGEABLE); NAMED(MEMORY, PINNED); NAMED(MEMORY, DEVICE); NAMED(MEMORY, MANAGED);
    abort();
}

static void activity(const char *line) {
    char word[1024], from[16], to[16], name[1024];
    unsigned device, number;
    uint64_t start, end, bytes;
#define TIMED .deviceId = device, .start = origin + start, .end = origin + end, .correlationId = next_call - 1
#define COPIED TIMED, .copyKind = named(word), .srcKind = named(from), .dstKind = named(to), .bytes = bytes, \
               .flags = number ? CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC : 0
    if (sscanf(line, "kernel %u %lu %lu %1023s", &device, &start, &end, name) == 4) {
        append(NULL, &(Kernel){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, TIMED, .name = strdup(name)});
    } else if (sscanf(line, "copy %u %lu %lu %15s %lu %15s %15s %u", &device, &start, &end, word, &bytes, from, to, &number) == 8) {
        if (strcmp(word, "PTOP")) append(NULL, &(Copy){.kind = CUPTI_ACTIVITY_KIND_MEMCPY, COPIED});
        else append(NULL, &(PeerCopy){.kind = CUPTI_ACTIVITY_KIND_MEMCPY2, COPIED, .srcDeviceId = device, .dstDeviceId = !device});
    } else if (sscanf(line, "fill %u %lu %lu %lu", &device, &start, &end, &bytes) == 4) {
        append(NULL, &(Fill){.kind = CUPTI_ACTIVITY_KIND_MEMSET, TIMED, .bytes = bytes});
    } else if (sscanf(line, "migrate %u %15s %lu", &device, word, &bytes) == 3) {
        int in = !strcmp(word, "HTOD");
        append(NULL, &(Migration){.kind = CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER, .value = bytes,
                                  .counterKind = in ? CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD
                                                    : CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH,
                                  .srcId = in ? ~0u : device, .dstId = in ? device : ~0u});
    } else if (sscanf(line, "request %u", &number) == 1) {
        borrow(&buffers[number % BUFFERS])->is_recorded = 1;
    } else if (sscanf(line, "record %u %1023s %1023s", &number, word, name) == 3) {
        union { Kernel kernel; uint8_t bytes[512]; } record = {.bytes = {0}};
        for (size_t i = 0; word[2 * i]; i++) sscanf(word + 2 * i, "%2hhx", &record.bytes[i]);
        record.kernel.start += origin, record.kernel.end += origin;
        if (record.kernel.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) record.kernel.name = strdup(name);
        append(&buffers[number % BUFFERS], &record);
    } else if (sscanf(line, "complete %u", &number) == 1) {
        give_back(&buffers[number % BUFFERS]);
    } else if (sscanf(line, "number %u", &number) == 1) {
        next_call = number;
    } else if (sscanf(line, "drop %u", &number) == 1) {
        __atomic_fetch_add(&dropped, number, __ATOMIC_RELAXED);
    } else if (!strcmp(line, "hang")) {
        hangs = 1;
    } else if (!strcmp(line, "state")) {
        int held = 0;
        for (int i = 0; i < BUFFERS; i++) held += !!buffers[i].memory;
        printf("{\"subscribed\": %d, \"kinds\": %d, \"buffers\": %d, \"flushesOnMainThread\": %d}\n", is_subscribed,
               __builtin_popcountll(kinds_on), held, flushes_on_main_thread);
    } else if (sscanf(line, "origin %lu", &origin) != 1 && strncmp(line, "flush", 5)) {
        fprintf(stderr, "bad line: %s\n", line), abort();
    }
}

void fake_cupti_do(const char *line) {
    char site[8], name[96];
    unsigned domain, id, device;
    int result = 0;
    size_t address = 0, size = 0;
    if (sscanf(line, "resource %u %u", &id, &device) == 2) {
        CUpti_ResourceData data = {.context = (CUcontext)(uintptr_t)(device + 1)};
        if (callbacks_on[CUPTI_CB_DOMAIN_RESOURCE][id]) callback(NULL, CUPTI_CB_DOMAIN_RESOURCE, id, &data);
#if CUPTI_API_VERSION >= 26
    } else if (!strcmp(line, "fatal")) {
        if (callbacks_on[CUPTI_CB_DOMAIN_STATE][CUPTI_CBID_STATE_FATAL_ERROR])
            callback(NULL, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &(CUpti_StateData){0});
        memset(callbacks_on, 0, sizeof callbacks_on);
        is_broken = 1, kinds_on = 0;
#endif
    } else if (line[0] == 'e' && sscanf(line, "%7s %95s %d %zu %zu", site, name, &result, &address, &size) >= 2) {
        domain = strstr(name, "cuda") ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
        api_callback(!strcmp(site, "exit"), domain, name, result, (void *)address, size);
    } else {
        pthread_mutex_lock(&lock);
        activity(line);
        pthread_mutex_unlock(&lock);
    }
}
