/* A data-parallel training job on fake GPUs and a fake NCCL. It starts WORLD_SIZE ranks itself. As under PyTorch,
 * each has a watchdog thread that queries events. */
#include "common.h"
#include "gpu_node.h"
#include "nccl.h"
#include <semaphore.h>

#define SCENARIO(name) {#name, name}
enum { GRADIENTS = 1 << 20, WARM_UP = 10, FAULTY = 3, ODD = 5 };
enum { LINK_ERROR = 74 }; /* An XID */

static int rank, ranks;
static double quiet;
static struct communicator *communicators[2];

static void kernel(double seconds) { give("cudaLaunchKernel", (struct work){KERNEL, seconds, ""}); }

static void launch_collective(const char *name, int on, const char *operation, size_t count, const char *element, double seconds) {
    struct work work = {COLLECTIVE, seconds, ""};
    snprintf(work.signature, sizeof work.signature, "%d %s %zu %s", on, operation, count, element);
    give(name, work);
}

static void collective(int on, const char *operation, size_t count, const char *element) {
    fake_nccl_collective(communicators[on], operation, count, element, false);
    launch_collective("cuLaunchKernelEx", on, operation, count, element, 0.002);
}

static void all_reduce(void) { collective(0, "AllReduce", GRADIENTS, "ncclFloat32"); }
static void step(void) { kernel(0.05), all_reduce(), synchronize(); }

static void *watchdog(void *unused) {
    for (;; sleep_for(0.1)) {
        call("enter", "cudaSetDevice", 0), call("exit", "cudaSetDevice", 0);
        call("enter", "cudaEventQuery", 0), call("exit", "cudaEventQuery", 0);
        call("enter", "cudaEventQuery", 0), call("exit", "cudaEventQuery", 600);
    }
    return unused;
}

static void lock_twice(void) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex), pthread_mutex_lock(&mutex);
}

/* The hangs. Each is in the eleventh collective. */

static void missing_rank(void) { rank == ODD ? lock_twice() : step(); }
static void sleeping_rank(void) { rank == ODD ? sleep_for(600) : step(); }
static void early_exit(void) { rank == ODD ? exit(0) : step(); }
static void crash(void) { rank == ODD ? (void)raise(SIGSEGV) : step(); }
static void early_destroy(void) { rank == ODD ? ncclCommDestroy(communicators[0]), sleep_for(600) : step(); }

static void other_operation(void) { collective(0, rank == ODD ? "Broadcast" : "AllReduce", GRADIENTS, "ncclFloat32"), step(); }
static void other_size(void) { collective(0, "AllReduce", GRADIENTS + (rank == ODD), "ncclFloat32"), step(); }
static void other_type(void) { collective(0, "AllReduce", GRADIENTS, rank == ODD ? "ncclInt32" : "ncclFloat32"), step(); }

static void crossed(void) {
    for (int turn = 0; turn < 2; turn++) collective(turn ^ (rank == ODD), "AllReduce", 1, "ncclFloat32"), synchronize();
}

static void report_link_error(void) {
    if (rank == FAULTY) node->xid = LINK_ERROR;
}

static void network_down(void) {
    node->is_network_down = true;
    step();
}

static void link_down(void) { report_link_error(), network_down(); }

/* As under PyTorch, some rank's watchdog is the first to give up. */
static void *time_out(void *unused) { return sleep_for(15 + (rank == 2 ? 0 : 8)), abort(), unused; }
static void crossed_until_a_timeout(void) { start_thread(time_out), crossed(); }

/* Aborting the communicators ends their kernels, so the wait for the device returns before the rank dies. */
static void *abort_communicators(void *unused) {
    sleep_for(2 * quiet + (rank == 2 ? 0 : 1));
    ncclCommDestroy(communicators[0]), ncclCommDestroy(communicators[1]);
    own_device->done = own_device->given;
    return sleep_for(0.7), abort(), unused;
}

static void crossed_until_an_abort(void) {
    pthread_t thread = start_thread(abort_communicators);
    collective(rank == ODD, "AllReduce", 1, "ncclFloat32"), synchronize();
    pthread_join(thread, NULL);
}

static void *run_ahead(void *unused) {
    for (;;) kernel(0.01), all_reduce();
    return unused;
}

/* The others fill their queues, while one rank stops to look at its loss. */
static void link_down_ahead(void) {
    report_link_error();
    node->is_network_down = true;
    rank == ODD ? step() : (void)run_ahead(NULL);
}

/* The launches are another thread's, as in a backward pass. */
static void missing_rank_ahead(void) { rank == ODD ? lock_twice() : (void)pthread_join(start_thread(run_ahead), NULL); }

static void unanswered_receives(void) {
    fake_nccl_receive(communicators[0]);
    launch_collective("cuLaunchKernelEx", 0, "Recv", rank, "", 0), synchronize();
}

static void missing_rank_in_graph(void) {
    for (int captured = 0; captured < 2; captured++) fake_nccl_collective(communicators[0], "AllReduce", 1, "ncclFloat32", true);
    rank == ODD ? lock_twice() : launch_collective("cudaGraphLaunch", 0, "AllReduce", 1, "", 0), synchronize();
}

static void missing_rank_with_workers(void) {
    if (fork() == 0) for (die_with_parent();;) sleep_for(5);
    missing_rank();
}

static void *synchronize_idle_stream(void *unused) {
    for (;; sleep_for(0.5)) call("enter", "cudaStreamSynchronize", 0), call("exit", "cudaStreamSynchronize", 0);
    return unused;
}

static void missing_rank_beside_a_monitor(void) { start_thread(synchronize_idle_stream), missing_rank(); }

/* The jobs that work. */

/* Two stages of two ranks. The second receives from the first, and queues its own sum behind that. */
static void slow_first_stage(void) {
    struct communicator *stage = ncclCommInitRank(10 + rank / 2, 2, rank % 2), *pipe = ncclCommInitRank(20 + rank % 2, 2, rank / 2);
    sleep_for(rank < 2 ? quiet : 0);
    fake_nccl_receive(pipe), fake_nccl_collective(stage, "AllReduce", 1, "ncclFloat32", false);
    launch_collective("cuLaunchKernelEx", 0, "Recv", 1, "", 0), synchronize();
}

static sem_t loaded;
static void *load(void *unused) { return sleep_for(quiet), sem_post(&loaded), unused; }
static void *receive(void *unused) { return fake_nccl_receive(communicators[0]), all_reduce(), synchronize(), unused; }

/* One thread waits for its device, until the first has been handed its data. */
static void receiver_beside_a_loader(void) {
    node->is_network_down = true;
    sem_init(&loaded, 0, 0);
    pthread_t receiver = start_thread(receive);
    if (rank == 0) start_thread(load), sem_wait(&loaded), node->is_network_down = false;
    pthread_join(receiver, NULL);
}

static void healthy(void) { for (int count = 0; count < quiet / 0.2; count++) kernel(0.15), step(); }

static void checkpoint(void) {
    static char block[1 << 16];
    FILE *file = rank == 0 ? fopen("checkpoint", "w") : NULL;
    for (double end = now() + quiet; file && now() < end; sleep_for(0.05)) fwrite(block, sizeof block, 1, file);
    step();
}

static void compile_on_one(void) { compute_for(rank == 0 ? quiet : 0), step(); }

static void compile_on_all(void) {
    call("enter", "cuModuleLoadData", 0), compute_for(quiet), call("exit", "cuModuleLoadData", 0);
    step();
}

static void evaluate(void) {
    for (double end = now() + quiet; rank == 0 && now() < end; synchronize()) kernel(0.2);
    step();
}

static void long_kernel_on_one(void) { kernel(rank == ODD ? quiet : 0), step(); }
static void long_kernel_in_registers(void) { give("cudaLaunchKernel", (struct work){KERNEL_IN_REGISTERS, quiet, ""}), step(); }

/* The driver shows each of these as it does a collective that hangs. */
static void quiet_kernel(double seconds) { give("cudaLaunchKernel", (struct work){KERNEL_AT_LOW_POWER, seconds, ""}); }
static void quiet_kernel_on_all(void) { quiet_kernel(quiet), step(); }
static void quiet_kernel_on_one(void) { quiet_kernel(rank == ODD ? quiet : 0), step(); }
static void quiet_kernel_after_a_collective(void) { all_reduce(), quiet_kernel(quiet), synchronize(); }
static void quiet_kernel_after_a_link_recovers(void) { report_link_error(), quiet_kernel_on_all(); }

static void *crash_later(void *unused) { return sleep_for(2 * quiet + (rank == 2 ? 0 : 1)), raise(rank == 2 ? SIGSEGV : SIGTERM), unused; }
static void crash_beside_quiet_kernels(void) { start_thread(crash_later), quiet_kernel(600), step(); }

static pthread_mutex_t parked = PTHREAD_MUTEX_INITIALIZER;
static void wake(int signal) { (void)signal, pthread_mutex_unlock(&parked); }

/* One rank has done its part, and is still until a signal comes. */
static void quiet_kernel_beside_a_parked_rank(void) {
    pthread_mutex_lock(&parked), signal(SIGUSR1, wake);
    step(), all_reduce();
    rank == ODD ? (void)pthread_mutex_lock(&parked) : quiet_kernel(quiet);
    synchronize();
    if (rank == 0) kill(node->devices[ODD].user, SIGUSR1);
}

/* One rank starts its second collective early, on a stream for which it does not wait yet. */
static void quiet_kernel_beside_a_collective(void) {
    if (rank == ODD) fake_nccl_collective(communicators[1], "AllReduce", 1, "ncclFloat32", false), quiet_kernel(quiet), synchronize();
    all_reduce(), synchronize();
    if (rank != ODD) fake_nccl_collective(communicators[1], "AllReduce", 1, "ncclFloat32", false);
    launch_collective("cuLaunchKernelEx", 1, "AllReduce", 1, "ncclFloat32", 0), synchronize();
}

static void slow_collective(void) {
    fake_nccl_collective(communicators[0], "AllReduce", GRADIENTS, "ncclFloat32", false);
    launch_collective("cuLaunchKernelEx", 0, "AllReduce", GRADIENTS, "", quiet), synchronize();
}

static void *reduce_later(void *unused) { return kernel(0), sleep_for(quiet), all_reduce(), unused; }

/* One rank's main thread waits for a stream that its second thread has yet to serve. */
static void late_thread(void) {
    if (rank != ODD) return all_reduce(), synchronize();
    pthread_t thread = start_thread(reduce_later);
    call("enter", "cudaStreamSynchronize", 0), pthread_join(thread, NULL), call("exit", "cudaStreamSynchronize", 0);
    synchronize();
}

static void same_bytes_then_long_kernel(void) {
    fake_nccl_collective(communicators[0], "Broadcast", rank == ODD ? 4096 : 1024, rank == ODD ? "ncclUint8" : "ncclFloat32", false);
    long_kernel_in_registers();
}

static void slow_input(void) { for (int count = 0; count < quiet / 0.2; count++) sleep_for(rank == ODD ? 0.25 : 0), step(); }
static void slow_host(void) { for (int count = 0; count < quiet / 0.2; count++) compute_for(0.25), step(); }
static void few_requests(void) { for (int count = 0; count < quiet / 0.2; count++) sleep_for(0.25), step(); }
static void copies(void) {
    for (int count = 0; count < quiet / 0.2; count++) give("cudaMemcpy", (struct work){COPY, 0.25, ""}), step();
}

static const struct {
    const char *name;
    void (*play)(void);
} scenarios[] = {
    SCENARIO(missing_rank), SCENARIO(sleeping_rank), SCENARIO(early_exit), SCENARIO(crash), SCENARIO(early_destroy),
    SCENARIO(other_operation), SCENARIO(other_size), SCENARIO(other_type), SCENARIO(crossed), SCENARIO(network_down),
    SCENARIO(link_down_ahead), SCENARIO(missing_rank_ahead), SCENARIO(unanswered_receives),
    SCENARIO(missing_rank_in_graph), SCENARIO(healthy), SCENARIO(checkpoint), SCENARIO(compile_on_one),
    SCENARIO(compile_on_all), SCENARIO(evaluate), SCENARIO(long_kernel_on_one), SCENARIO(long_kernel_in_registers),
    SCENARIO(slow_collective), SCENARIO(late_thread), SCENARIO(same_bytes_then_long_kernel), SCENARIO(slow_input),
    SCENARIO(slow_host), SCENARIO(few_requests), SCENARIO(copies), SCENARIO(missing_rank_with_workers),
    SCENARIO(missing_rank_beside_a_monitor), SCENARIO(slow_first_stage),
    SCENARIO(receiver_beside_a_loader), SCENARIO(link_down), SCENARIO(quiet_kernel_on_all), SCENARIO(quiet_kernel_on_one),
    SCENARIO(quiet_kernel_after_a_collective), SCENARIO(crossed_until_an_abort), SCENARIO(crash_beside_quiet_kernels),
    SCENARIO(quiet_kernel_beside_a_collective), SCENARIO(quiet_kernel_after_a_link_recovers),
    SCENARIO(quiet_kernel_beside_a_parked_rank), SCENARIO(crossed_until_a_timeout), {NULL, NULL},
};

static int play_rank(void (*play)(void)) {
    die_with_parent();
    setenv("RANK", (char[]){'0' + rank, 0}, 1);
    start_cuda(rank);
    for (int index = 0; index < 2; index++) communicators[index] = ncclCommInitRank(0xc0ffee + index, ranks, rank);
    start_thread(watchdog);
    for (int count = 0; count < WARM_UP; count++) step();
    note_progress();
    play();
    return 0;
}

int main(int argc, char **argv) {
    __auto_type scenario = scenarios;
    while (scenario->name && (argc < 2 || strcmp(scenario->name, argv[1]))) scenario++;
    if (!scenario->name) return fprintf(stderr, "%s: no such scenario\n", argv[0]), 2;
    quiet = quiet_seconds(), ranks = atoi(getenv("WORLD_SIZE"));
    die_with_parent();
    node = mmap(NULL, sizeof *node, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child == 0) return play_rank(scenario->play);
        node->devices[rank].user = child;
    }
    return run_devices(ranks, now);
}
