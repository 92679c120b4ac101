/* A node of fake GPUs, one for each rank. A rank's calls go through the fake CUPTI and put work in its device's queue.
 * The ranks' parent works the queues off, and writes what a driver would see of that to the fake NVML's script.
 *
 * As on real GPUs, a collective's kernel keeps its device busy, with no memory activity, until all ranks' kernels
 * agree. So does a kernel of one thread, at the same low power. A copy is in no utilisation.
 * A launch spins while the queue is full.
 */
#include <dlfcn.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 8, QUEUE = 64 };
enum kind { KERNEL, KERNEL_IN_REGISTERS, KERNEL_AT_LOW_POWER, COPY, COLLECTIVE };

struct work {
    enum kind kind;
    double seconds;
    /* What the ranks' collectives must agree on. */
    char signature[64];
};

struct device {
    struct work queue[QUEUE];
    _Atomic unsigned given, done;
    pid_t user;
    /* The seconds since the last reading in which it was busy, used its memory, and drew high power. */
    double busy, in_memory, hot;
};

static struct {
    struct device devices[MOST_RANKS];
    /* No collective ends any more. */
    _Atomic bool is_network_down;
    /* What rank 3's device reports, or 0. */
    _Atomic int xid;
} *node;

static struct device *own_device;
static void (*cupti)(const char *line);

static void call(const char *site, const char *name, int result) {
    char line[128];
    sprintf(line, "%s %s %d", site, name, result);
    cupti(line);
}

/* A device's `done` is read first, so that the difference is never negative. */
static unsigned queued(struct device *device) {
    unsigned done = device->done;
    return device->given - done;
}

static void give(const char *name, struct work work) {
    call("enter", name, 0);
    while (queued(own_device) == QUEUE) sched_yield();
    own_device->queue[own_device->given % QUEUE] = work;
    own_device->given++;
    while (work.kind == COPY && queued(own_device)) usleep(1000);
    call("exit", name, 0);
}

static void synchronize(void) {
    call("enter", "cudaStreamSynchronize", 0);
    while (queued(own_device)) usleep(2000);
    call("exit", "cudaStreamSynchronize", 0);
}

static void start_cuda(int rank) {
    setenv("FAKE_CUDA_CARDS", (char[]){'0' + rank, 0}, 1);
    ((int (*)(unsigned))dlsym(dlopen(getenv("FAKE_CUDA_DRIVER"), RTLD_NOW), "cuInit"))(0);
    cupti = dlsym(dlopen(getenv("GPUTALLY_CUPTI"), RTLD_NOW), "fake_cupti_do");
    cupti("resource 5 0"), cupti("resource 1 0");
    own_device = &node->devices[rank];
}

static struct work *running(struct device *device) { return queued(device) ? &device->queue[device->done % QUEUE] : NULL; }

static void advance(int ranks, double seconds) {
    int agreed = 0;
    for (struct device *device = node->devices; device < node->devices + ranks; device++) {
        struct work *work = running(device), *first = running(node->devices);
        agreed += work && first && work->kind == COLLECTIVE && !strcmp(work->signature, first->signature);
    }
    for (struct device *device = node->devices; device < node->devices + ranks; device++) {
        struct work *work = running(device);
        if (!work || !device->user) continue;
        if (work->kind == COLLECTIVE && agreed == ranks && !node->is_network_down) work->kind = KERNEL, work->signature[0] = 0;
        device->busy += seconds * (work->kind != COPY);
        device->in_memory += seconds * (work->kind == KERNEL || work->kind == COPY);
        device->hot += seconds * (work->kind == KERNEL_IN_REGISTERS);
        if (work->kind != COLLECTIVE && (work->seconds -= seconds) <= 0) device->done++;
    }
}

/* Replaces the script by its `fixed` lines and the readings for the last `seconds`. FAKE_GPU_READINGS overrides those. */
static void publish(const char *fixed, int ranks, double seconds) {
    char next[512];
    sprintf(next, "%s.next", getenv("FAKE_NVML"));
    FILE *script = fopen(next, "w");
    fputs(fixed, script);
    for (int card = 0; card < ranks; card++) {
        struct device *device = &node->devices[card];
        fprintf(script, "%d.utilization %.0f %.0f\n", card, 100 * device->busy / seconds, 40 * device->in_memory / seconds);
        fprintf(script, "%d.limit 400000\n%d.power %.0f\n", card, card, 70000 + 300000 * device->hot / seconds);
        fprintf(script, "%d.xids %.0d\n", card, card == 3 ? node->xid : 0);
        if (device->user) fprintf(script, "%d.compute %d:4096\n", card, device->user);
        if (getenv("FAKE_GPU_READINGS")) fprintf(script, "%d.%s\n", card, getenv("FAKE_GPU_READINGS"));
        device->busy = device->in_memory = device->hot = 0;
    }
    fclose(script);
    rename(next, getenv("FAKE_NVML"));
}

/* Runs the devices until all ranks have ended, and gives whether any failed. */
static int run_devices(int ranks, double (*now)(void)) {
    static char fixed[1 << 14];
    FILE *script = fopen(getenv("FAKE_NVML"), "r");
    if (!fread(fixed, 1, sizeof fixed - 1, script) || fclose(script)) abort();
    int has_failed = 0, status;
    for (double last = now(), published = last;;) {
        pid_t ended = waitpid(-1, &status, WNOHANG);
        if (ended < 0) return has_failed;
        for (int card = 0; card < ranks; card++)
            if (ended && node->devices[card].user == ended) node->devices[card].user = 0, has_failed |= status != 0;
        usleep(2000);
        double time = now();
        advance(ranks, time - last);
        last = time;
        if (time - published > 0.4) publish(fixed, ranks, time - published), published = time;
    }
}
