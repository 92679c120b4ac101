/* A fake librocprofiler-sdk.so, which fake_sdk_do() drives with lines of text.
 *
 * It follows the real one's source: the first table or rocprofiler_force_configure() starts it, it then
 * finds the tools in every loaded library and admits no more, and a command's times come on another
 * thread once it has ended. Its clock is the wall clock, which is far from CLOCK_MONOTONIC. Times are in
 * nanoseconds from `origin`. An AGENT is a place in FAKE_ROCM_AGENTS, or -1 for the CPU.
 *
 *   origin TIME
 *   enter NAME, exit NAME [RESULT]        a HIP call
 *   code AGENT                            loads a code object
 *   kernel AGENT START END NAME           enqueues; an END of 0 gives no times
 *   copy FROM TO START END BYTES
 *   hold, release                         keeps the ends of commands back; gives them, newest first
 *   lose                                  the newest command's end is never given
 *
 * FAKE_ROCM_AGENTS has two digits for each GPU, its card and its partition, and then a space.
 * FAKE_ROCM_FAIL is "FUNCTION:N", whose Nth call fails, and FAKE_ROCM_MAJOR another version to claim.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "rocprofiler.h"
#include "rocprofiler_records.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define TOOLS 4
#define COMMANDS 2048
#define LOCKED 16
#define FIRST_AGENT 7001
#define MAY_FAIL() \
    static int calls; \
    if (fails(__func__, ++calls)) return 99

static const char *const names[] = {
    "hipGetDeviceCount", "hipDeviceGetPCIBusId", "hipInit", "hipGetLastError", "hipMalloc", "hipFree", "hipMemcpy_spt",
    "hipLaunchKernel", "hipModuleLaunchKernel", "hipStreamCreate", "hipStreamSynchronize", "hipEventQuery",
};
#define NAMES (sizeof names / sizeof *names)

static struct context {
    Callback *callbacks[16];
    uint32_t operations[16];
    _Atomic int is_active;
} contexts[TOOLS];

static struct command {
    uint32_t kind, operation;
    union { Dispatch dispatch; Copy copy; };
    uint64_t start, end, notes[TOOLS];
    unsigned audience;
} commands[COMMANDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Configure *tools[TOOLS];
static int tool_count, context_count, command_count, phase, has_hip, has_hsa, is_held;
static pid_t starter;
static uint64_t origin;
enum { IDLE, STARTING, STARTED };

static int fails(const char *function, int call) {
    char wanted[128];
    snprintf(wanted, sizeof wanted, "%s:%d", function, call);
    return getenv("FAKE_ROCM_FAIL") && !strcmp(getenv("FAKE_ROCM_FAIL"), wanted);
}

static uint32_t major(void) { return getenv("FAKE_ROCM_MAJOR") ? atoi(getenv("FAKE_ROCM_MAJOR")) : ROCPROFILER_VERSION_MAJOR; }

int rocprofiler_get_version(uint32_t *first, uint32_t *minor, uint32_t *patch) {
    MAY_FAIL();
    return *first = major(), *minor = 4, *patch = 0;
}

int rocprofiler_get_timestamp(uint64_t *now) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return *now = time.tv_sec * 1000000000ull + time.tv_nsec, 0;
}

/* The cards are those of the made-up sysfs tree. */
int rocprofiler_query_available_agents(uint32_t version, int (*take)(uint32_t, const void **, size_t, void *), size_t size, void *data) {
    MAY_FAIL();
    if (version != ROCPROFILER_AGENT_INFO_VERSION_0 || size > sizeof(rocprofiler_agent_v0_t)) return 1;
    rocprofiler_agent_v0_t agents[16] = {{.id = FIRST_AGENT - 1, .type = ROCPROFILER_AGENT_TYPE_CPU}};
    const void *list[16] = {agents};
    size_t count = 1;
    for (const char *gpu = getenv("FAKE_ROCM_AGENTS") ?: "00 10 "; *gpu; gpu += 3, count++) {
        int card = gpu[0] - '0';
        agents[count] = (rocprofiler_agent_v0_t){.id = FIRST_AGENT + count - 1, .type = ROCPROFILER_AGENT_TYPE_GPU,
                                                 .location_id = (0xc8 - card) << 8 | (gpu[1] - '0'), .product_name = "Fake agent"};
#if ROCPROFILER_VERSION_MAJOR > 0
        agents[count].uuid[0] = 0x00c0ffee00000000 + card;
#endif
        list[count] = &agents[count];
    }
    return take(version, list, count, data);
}

int rocprofiler_query_callback_tracing_kind_operation_name(uint32_t kind, uint32_t operation, const char **name, uint64_t *length) {
    if (getenv("FAKE_ROCM_QUIRKS") && operation == 600) return *name = "hipOfALaterRelease", 0;
    if (fails(__func__, 1) || kind != ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API || operation >= NAMES) return 1;
    return *name = names[operation], *length = strlen(*name), 0;
}

int rocprofiler_create_context(uint64_t *context) {
    MAY_FAIL();
    return phase == STARTING ? (*context = context_count++, 0) : LOCKED;
}

int rocprofiler_configure_callback_tracing_service(uint64_t context, uint32_t kind, const uint32_t *operations, size_t count, Callback *callback, void *data) {
    MAY_FAIL();
    if (phase != STARTING) return LOCKED;
    if (contexts[context].callbacks[kind]) return 1;
    contexts[context].callbacks[kind] = callback;
    if (count && operations[count - 1] >= 512) return 1;
    contexts[context].operations[kind] = count ? 0 : ~0u;
    while (count--) contexts[context].operations[kind] |= 1u << operations[count];
    return 0;
}

int rocprofiler_start_context(uint64_t context) {
    MAY_FAIL();
    contexts[context].is_active = 1;
    return 0;
}

int rocprofiler_stop_context(uint64_t context) { return contexts[context].is_active = 0; }

/* Whoever listens as something begins hears of its end too. */
static unsigned audience(uint32_t kind, uint32_t operation) {
    unsigned listening = 0;
    if (kind == ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API ? has_hip : has_hsa)
        for (int i = 0; i < TOOLS; i++) listening |= (contexts[i].is_active && contexts[i].operations[kind] >> operation & 1) << i;
    return listening;
}

static void tell(unsigned listening, uint32_t kind, uint32_t operation, uint32_t when, void *payload, uint64_t *notes) {
    rocprofiler_callback_tracing_record_t record = {.kind = kind, .operation = operation, .phase = when, .payload = payload};
    for (int i = 0; i < TOOLS; i++)
        if (listening >> i & 1) contexts[i].callbacks[kind](record, notes ? &notes[i] : &(uint64_t){0}, NULL);
}

static void give_ends(void) {
    uint64_t now;
    pthread_mutex_lock(&lock);
    rocprofiler_get_timestamp(&now);
    for (struct command *command = commands + command_count; !is_held && command-- > commands;) {
        if (origin + command->end > now) continue;
        if (command->end) command->copy.start_timestamp = origin + command->start, command->copy.end_timestamp = origin + command->end;
        if (command->kind == ROCPROFILER_CALLBACK_TRACING_MEMORY_COPY)
            tell(command->audience, command->kind, command->operation, ROCPROFILER_CALLBACK_PHASE_EXIT, &command->copy, command->notes);
        else
            tell(command->audience, command->kind, ROCPROFILER_KERNEL_DISPATCH_COMPLETE, ROCPROFILER_CALLBACK_PHASE_NONE, &command->dispatch, command->notes);
        command->audience = 0;
    }
    pthread_mutex_unlock(&lock);
}

static void *watch(void *nothing) {
    for (;; usleep(2000)) give_ends();
    return NULL;
}

static void finish(void) {
    if (getpid() == starter) give_ends();
}

static void add_tool(Configure *tool) {
    for (int i = 0; i < tool_count; i++)
        if (tools[i] == tool) return;
    if (tool) tools[tool_count++] = tool;
}

static void start(void) {
    rocprofiler_tool_configure_result_t *results[TOOLS];
    if (phase != IDLE) return;
    phase = STARTING, starter = getpid();
    atexit(finish);
    if (getenv("ROCP_TOOL_LIBRARIES")) add_tool(dlsym(dlopen(getenv("ROCP_TOOL_LIBRARIES"), RTLD_LAZY), "rocprofiler_configure"));
    for (struct link_map *object = _r_debug.r_map; object; object = object->l_next) {
        void *handle = dlopen(*object->l_name ? object->l_name : NULL, RTLD_LAZY | RTLD_NOLOAD);
        if (handle) add_tool(dlsym(handle, "rocprofiler_configure"));
    }
    for (int i = 0; i < tool_count; i++) {
        rocprofiler_client_id_t client = {.handle = 77};
        results[i] = tools[i](major() * 10000 + 400, "", i, &client);
        if (client.handle != 77 || (results[i] && !client.name)) abort();
    }
    for (int i = 0; i < tool_count; i++)
        if (results[i]) results[i]->initialize(NULL, results[i]->tool_data);
    phase = STARTED;
}

int rocprofiler_force_configure(Configure *tool) {
    if (phase != IDLE) return LOCKED;
    setenv("ROCPROFILER_REGISTER_FORCE_LOAD", "1", 1);
    return add_tool(tool), start(), 0;
}

int rocprofiler_set_api_table(const char *name, uint64_t version, uint64_t instance, void **tables, uint64_t count) {
    if (version != 60400 || instance != 3 || *tables != name || count != 1) abort();
    start();
    has_hip |= !strcmp(name, "hip"), has_hsa |= !strcmp(name, "hsa");
    return 0;
}

static void enqueue(struct command command) {
    static pid_t watcher;
    pthread_t thread;
    command.audience = audience(command.kind, command.operation);
    tell(command.audience, command.kind, command.operation, ROCPROFILER_CALLBACK_PHASE_ENTER, &command.copy, command.notes);
    pthread_mutex_lock(&lock);
    commands[command_count++] = command;
    pthread_mutex_unlock(&lock);
    if (command.kind == ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH)
        tell(command.audience, command.kind, command.operation, ROCPROFILER_CALLBACK_PHASE_EXIT, &command.dispatch, command.notes);
    if (watcher != getpid()) watcher = starter = getpid(), pthread_create(&thread, NULL, watch, NULL);
}

static void load(uint32_t operation, void *payload) {
    uint32_t kind = ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT;
    tell(audience(kind, operation), kind, operation, ROCPROFILER_CALLBACK_PHASE_ENTER, payload, NULL);
}

static void call(int is_exit, const char *name, int result) {
    static __thread unsigned listening[NAMES];
    uint32_t kind = ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, operation = 0;
    while (strcmp(names[operation], name))
        if (++operation == NAMES) abort();
    if (!is_exit) listening[operation] = audience(kind, operation);
    Call data = {.size = sizeof data, .args[2] = 4096, .retval.error = result};
    tell(listening[operation], kind, operation, is_exit ? ROCPROFILER_CALLBACK_PHASE_EXIT : ROCPROFILER_CALLBACK_PHASE_ENTER, &data, NULL);
}

/* How many contexts are active, or -1 before the start. */
int fake_sdk_contexts(void) {
    int active = 0;
    for (int i = 0; i < TOOLS; i++) active += contexts[i].is_active;
    return phase == IDLE ? -1 : active;
}

void fake_sdk_do(const char *line) {
    static uint64_t kernels;
    char site[8], name[256];
    int from, to, result = 0;
    uint64_t start, end, bytes;
    if (line[0] == 'e' && sscanf(line, "%7s %255s %d", site, name, &result) >= 2) {
        call(!strcmp(site, "exit"), name, result);
    } else if (sscanf(line, "code %d", &to) == 1) {
        load(ROCPROFILER_CODE_OBJECT_LOAD, &(Code){.rocp_agent = FIRST_AGENT + to});
    } else if (sscanf(line, "kernel %d %lu %lu %255s", &to, &start, &end, name) == 4) {
        load(ROCPROFILER_CODE_OBJECT_LOAD, &(Code){.rocp_agent = FIRST_AGENT + to});
        load(ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER, &(Symbol){.kernel_id = ++kernels, .kernel_name = name});
        memset(name, 0, sizeof name);
        enqueue((struct command){ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH, ROCPROFILER_KERNEL_DISPATCH_ENQUEUE, .start = start, .end = end,
                                 .dispatch.dispatch_info = {.agent_id = FIRST_AGENT + to, .kernel_id = kernels}});
    } else if (sscanf(line, "copy %d %d %lu %lu %lu", &from, &to, &start, &end, &bytes) == 5) {
        int direction = getenv("FAKE_ROCM_QUIRKS") ? 3 : (to >= 0) + 2 * (from >= 0);
        enqueue((struct command){ROCPROFILER_CALLBACK_TRACING_MEMORY_COPY, ROCPROFILER_MEMORY_COPY_HOST_TO_HOST + direction,
                                 .copy = {.src_agent_id = FIRST_AGENT + from, .dst_agent_id = FIRST_AGENT + to, .bytes = bytes},
                                 .start = start, .end = end});
    } else {
        pthread_mutex_lock(&lock);
        if (!strcmp(line, "lose")) commands[command_count - 1].audience = 0;
        else if (!strcmp(line, "hold") || !strcmp(line, "release")) is_held = line[0] == 'h';
        else if (sscanf(line, "origin %lu", &origin) != 1 && strcmp(line, "idle")) fprintf(stderr, "bad line: %s\n", line), abort();
        pthread_mutex_unlock(&lock);
    }
}
