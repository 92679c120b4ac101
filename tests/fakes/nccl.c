/* A stand-in for NCCL's side of its profiler interface, with a proxy thread. It moves no data.
 *
 * It looks for a plug-in as the real library does: by NCCL_PROFILER_PLUGIN, else by the name in -DPLUGIN, else in the
 * network plug-in that NCCL_NET_PLUGIN names. FAKE_NCCL_INTERFACE is the version that it knows: 5, 4, or 0 for none.
 * With FAKE_NCCL_PROXY=0 it has no proxy thread, as over NVLink.
 */
#define _GNU_SOURCE
#include "nccl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#ifndef PLUGIN
#define PLUGIN "libnccl-profiler.so"
#endif

enum { GROUP = 1, QUEUED = 2, QUEUED_MESSAGE = 4, GROUP_CALL = 256, CALL = 512, MESSAGE_CALL = 1024 };

struct event {
    uint64_t type;
    void *parent;
    int rank;
    union {
        struct { const char *operation; size_t count; const char *element; int root; void *stream; bool is_captured; } call;
        struct { const char *operation; size_t count; const char *element; void *stream; bool is_captured; } message;
        struct { uint64_t sequence; const char *operation; void *buffers[2]; size_t count; int root; const char *element; } queued;
    };
};

struct communicator {
    void *context;
    uint64_t all_reduces, others;
};

static const struct {
    const char *name;
    union {
        int (*v4)(void **, int *, const char *, uint64_t, int, int, int, void *);
        int (*v5)(void **, uint64_t, int *, const char *, int, int, int, void *);
    } init;
    int (*start)(void *, void **, struct event *), (*stop)(void *), (*state)(void *, int, void *), (*finalize)(void *);
} *plugin;

static int version, mask;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

/* Like the real one it never sleeps while it waits, but it takes the CPU from nobody. */
static void *proxy(void *unused) {
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
    for (;;) sched_yield();
    return unused;
}

static void start(void) {
    pthread_t thread;
    const char *named = getenv("NCCL_PROFILER_PLUGIN"), *network = getenv("NCCL_NET_PLUGIN");
    void *network_library = network ? dlopen(network, RTLD_NOW) : NULL, *library = NULL;
    if ((version = setting("FAKE_NCCL_INTERFACE", 5))) library = dlopen(named ? named : PLUGIN, RTLD_NOW) ?: network_library;
    if (library) plugin = dlsym(library, version == 5 ? "ncclProfiler_v5" : "ncclProfiler_v4");
    if (!setting("FAKE_NCCL_PROXY", 1)) return;
    pthread_create(&thread, NULL, proxy, NULL);
    if (setting("NCCL_SET_THREAD_NAME", 0)) pthread_setname_np(thread, "NCCL Progress 0");
}

struct communicator *ncclCommInitRank(uint64_t id, int ranks, int rank) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct communicator *made = calloc(1, sizeof *made);
    pthread_once(&once, start);
    if (plugin && version == 5) plugin->init.v5(&made->context, id, &mask, NULL, 1, ranks, rank, NULL);
    if (plugin && version == 4) plugin->init.v4(&made->context, &mask, NULL, id, 1, ranks, rank, NULL);
    return made;
}

const char *fake_nccl_plugin(void) { return plugin ? plugin->name : "none"; }

/* Version 4 tells of an operation only if its group has a handle. */
static void tell(struct communicator *on, struct event event) {
    void *group = NULL, *handle = NULL;
    if (!(mask & event.type)) return;
    plugin->start(on->context, &group, &(struct event){.type = version == 5 ? GROUP_CALL : GROUP});
    if (group || version == 5) plugin->start(on->context, &handle, &event);
    if (handle) plugin->stop(handle);
    if (group) plugin->stop(group);
}

void fake_nccl_collective(struct communicator *on, const char *operation, size_t count, const char *element, bool is_captured) {
    uint64_t *sequence = strcmp(operation, "AllReduce") ? &on->others : &on->all_reduces;
    if (version == 5) tell(on, (struct event){CALL, .call = {operation, count, element, .is_captured = is_captured}});
    else tell(on, (struct event){QUEUED, .queued = {*sequence, operation, .count = count, .element = element}});
    *sequence += !is_captured;
}

void fake_nccl_receive(struct communicator *on) {
    tell(on, (struct event){version == 5 ? MESSAGE_CALL : QUEUED_MESSAGE, .message = {"Recv", 1, "ncclInt8", NULL, false}});
}

void ncclCommDestroy(struct communicator *old) {
    if (plugin) plugin->finalize(old->context);
    free(old);
}
