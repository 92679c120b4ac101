/* A profiler plug-in for NCCL 2.28 and later that appends its events to the file that NCCL_RECORDING
 * names. Each line is written at once, and begins with the wall clock's nanoseconds and the thread's ID.
 *
 *   init COMMUNICATOR NODES RANKS RANK
 *   start EVENT PARENT TYPE FIELD=VALUE...     events are numbered from 1, and 0 is no parent
 *   state EVENT STATE
 *   stop EVENT
 *   finalize COMMUNICATOR
 *
 * The plug-in asks only for events of the host, since those of kernels and proxies change how NCCL runs.
 * NCCL's packages have no header for version 5 of this interface, so the parts in use are declared here.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { GROUP = 1, COLLECTIVE = 2, GROUP_CALL = 256, COLLECTIVE_CALL = 512, LAUNCH = 2048 };

struct collective_call {
    const char *operation;
    size_t count;
    const char *element;
    int root;
    void *stream;
    bool is_captured;
};

struct collective {
    uint64_t sequence;
    const char *operation;
    const void *buffers[2];
    size_t count;
    int root;
    const char *element;
    uint8_t channels, warps;
    const char *algorithm, *protocol;
};

struct event {
    uint64_t type;
    void *parent;
    int rank;
    union {
        struct collective_call call;
        struct collective queued;
    };
};

static int out = -1;

/* Gives 0, NCCL's code for success, whatever becomes of the line. */
__attribute__((format(printf, 1, 2))) static int note(const char *format, ...) {
    char text[512];
    struct timespec now;
    va_list arguments;
    clock_gettime(CLOCK_REALTIME, &now);
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(out, "%lld%09ld %ld %s\n", (long long)now.tv_sec, now.tv_nsec, syscall(SYS_gettid), text);
    return 0;
}

static const char *text(const char *given) { return given ? given : "-"; }

static int on_init(void **context, uint64_t communicator, int *mask, const char *name, int nodes, int ranks, int rank,
                   void *logger) {
    (void)name, (void)logger;
    const char *path = getenv("NCCL_RECORDING");
    if (out < 0 && path) out = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    *context = (void *)(uintptr_t)communicator;
    *mask = GROUP | COLLECTIVE | GROUP_CALL | COLLECTIVE_CALL | LAUNCH;
    return note("init %" PRIx64 " %d %d %d", communicator, nodes, ranks, rank);
}

static int on_start(void *context, void **handle, const struct event *event) {
    static size_t events;
    size_t number = __atomic_add_fetch(&events, 1, __ATOMIC_RELAXED), parent = (size_t)event->parent;
    const struct collective_call *call = &event->call;
    const struct collective *queued = &event->queued;
    *handle = (void *)number;
    switch (event->type) {
    case COLLECTIVE_CALL:
        return note("start %zu %zu CollApi comm=%zx op=%s count=%zu type=%s captured=%d", number, parent, (size_t)context,
                    text(call->operation), call->count, text(call->element), call->is_captured);
    case COLLECTIVE:
        return note("start %zu %zu Coll comm=%zx op=%s count=%zu type=%s seq=%" PRIu64 " rank=%d channels=%d algo=%s proto=%s",
                    number, parent, (size_t)context, text(queued->operation), queued->count, text(queued->element),
                    queued->sequence, event->rank, queued->channels, text(queued->algorithm), text(queued->protocol));
    case GROUP: return note("start %zu %zu Group", number, parent);
    case GROUP_CALL: return note("start %zu %zu GroupApi", number, parent);
    case LAUNCH: return note("start %zu %zu KernelLaunch", number, parent);
    default: return note("start %zu %zu %" PRIu64, number, parent, event->type);
    }
}

static int on_stop(void *handle) { return note("stop %zu", (size_t)handle); }
static int on_state(void *handle, int state, void *details) { return (void)details, note("state %zu %d", (size_t)handle, state); }
static int on_finalize(void *context) { return note("finalize %zx", (size_t)context); }

const struct {
    const char *name;
    __typeof__(on_init) *init;
    __typeof__(on_start) *start;
    __typeof__(on_stop) *stop;
    __typeof__(on_state) *state;
    __typeof__(on_finalize) *finalize;
} ncclProfiler_v5 = {"gputally-recorder", on_init, on_start, on_stop, on_state, on_finalize};
