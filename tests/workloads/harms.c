/* Puts itself in the condition that its argument names, calls MPI, and prints what it can observe. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stub_mpi.h"

static void barriers(int count) {
    while (count--) MPI_Barrier(0);
}

static void limit(int resource, rlim_t value) {
    if (setrlimit(resource, &(struct rlimit){value, value})) abort();
}

static void join(pid_t child) {
    int status;
    if (child == 0) _exit(0);
    if (waitpid(child, &status, 0) != child || status != 0) abort();
}

static long status_line(const char *name) {
    static char text[8192];
    int file = open("/proc/self/status", O_RDONLY);
    if (read(file, text, sizeof text - 1) <= 0 || close(file)) abort();
    return strtol(strstr(text, name) + strlen(name), NULL, 16);
}

static void plain(void) {
    errno = EDOM;
    barriers(3);
    printf("errno %d, next descriptor %d\n", errno, dup(0));
    printf("threads %ld, handlers %lx\n", status_line("Threads:"), status_line("SigCgt:"));
}

static void segments(void) {
    char path[32], target[64];
    int count = 0;
    for (int file = 0; file < 256; file++) {
        sprintf(path, "/proc/self/fd/%d", file);
        count += readlink(path, target, sizeof target) > 7 && !memcmp(target, "/memfd:", 7);
    }
    printf("%d segments\n", count);
}

static void call_then_segments(void) {
    barriers(3);
    segments();
}

static pid_t child;
static void fork_now(void) { child = fork(); }

/* The child returns from a call that its parent began. */
static void forks(void) {
    barriers(1);
    MPI_Start(fork_now);
    barriers(child ? 1 : 100);
    join(child);
}

static void closed_descriptors(void) {
    barriers(1);
    for (int file = 3; file < 1024; file++) close(file);
    int own = fileno(tmpfile()), usable = 0;
    for (int file = own + 1; file < 128; file++) dup2(own, file);
    barriers(1);
    fork_now();
    barriers(1);
    join(child);
    struct stat about;
    for (int file = own; file < 128; file++) usable += !fstat(file, &about) && about.st_size == 0;
    printf("%d descriptors as they were\n", usable);
}

static pthread_barrier_t together;

static void *short_life(void *unused) {
    pthread_barrier_wait(&together);
    barriers(1);
    return unused;
}

static void short_threads(void) {
    pthread_t threads[10];
    pthread_barrier_init(&together, NULL, 10);
    for (int round = 0; round < 400; round++) {
        for (int i = 0; i < 10; i++) pthread_create(&threads[i], NULL, short_life, NULL);
        for (int i = 0; i < 10; i++) pthread_join(threads[i], NULL);
    }
}

static void tiny_file_limit(void) {
    limit(RLIMIT_FSIZE, 4096);
    plain();
}

static void small_file_limit(void) {
    limit(RLIMIT_FSIZE, 2 << 20);
    plain();
}

static void few_descriptors(void) {
    limit(RLIMIT_NOFILE, 16);
    barriers(3);
    int opened = 0;
    while (dup(0) >= 0) opened++;
    printf("%d more\n", opened);
}

/* Many processes register with a daemon that takes nothing, and then the job passes a descriptor. */
static void queue_up(rlim_t open_files) {
    limit(RLIMIT_NOFILE, open_files);
    /* Root is exempt, and the kernel counts by user. */
    if (geteuid() == 0 && setuid(200000 + getpid())) abort();
    for (int i = 0; i < 320; i++) {
        fork_now();
        if (child == 0) barriers(1);
        join(child);
    }
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, pair)) abort();
    struct {
        struct cmsghdr header;
        int file;
    } rights = {{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}, 0};
    printf("sent %zd\n", sendmsg(pair[0], &(struct msghdr){.msg_control = &rights, .msg_controllen = sizeof rights}, 0));
}

static void queue_under_low_limit(void) { queue_up(100); }
static void queue_under_fair_limit(void) { queue_up(300); }

static void closed_streams(void) {
    close(0);
    close(1);
    barriers(3);
    ssize_t written = write(1, "text", 4);
    int first = dup(2), second = dup(2);
    fprintf(stderr, "wrote %zd, reopened %d and %d\n", written, first, second);
}

static void locked_memory(void) {
    /* The dynamic loader allocates when it is asked for a symbol, so the heap must exist. */
    void *volatile block = malloc(1024);
    free(block);
    limit(RLIMIT_MEMLOCK, 64 << 10);
    if (mlockall(MCL_FUTURE)) abort();
    barriers(3);
    long locked = status_line("VmLck:");
    munlockall();
    printf("%lx kB locked\n", locked);
}

static void *cancel_first(void *reached) {
    pthread_cancel(pthread_self());
    barriers(3);
    *(int *)reached = 1;
    pthread_testcancel();
    return NULL;
}

static void leave_thread(void) { pthread_exit(NULL); }

/* Unwinds through the shim's frames. */
static void *exit_in_call(void *reached) {
    MPI_Start(leave_thread);
    *(int *)reached = 1;
    return NULL;
}

static void on_thread(void *(*body)(void *)) {
    pthread_t thread;
    void *result;
    int reached = 0;
    pthread_create(&thread, NULL, body, &reached);
    pthread_join(thread, &result);
    printf("reached %d, cancelled %d\n", reached, result == PTHREAD_CANCELED);
}

static void pending_cancel(void) { on_thread(cancel_first); }
static void unwinding(void) { on_thread(exit_in_call); }

static void forbidden_counter(void) {
    prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    plain();
}

/* The stub has none of these, and the shim times none. */
static void weak_probe(void) {
    extern int MPI_Initialized(int *) __attribute__((weak)), MPI_Comm_rank(int, int *) __attribute__((weak));
    extern double MPI_Wtime(void) __attribute__((weak));
    printf("found %d %d %d\n", !!MPI_Initialized, !!MPI_Comm_rank, !!MPI_Wtime);
    barriers(3);
}

int main(int argc, char **argv) {
#define CASE(name) \
    if (argc == 2 && !strcmp(argv[1], #name)) return name(), 7
    CASE(plain);
    CASE(segments);
    CASE(call_then_segments);
    CASE(forks);
    CASE(closed_descriptors);
    CASE(short_threads);
    CASE(tiny_file_limit);
    CASE(small_file_limit);
    CASE(few_descriptors);
    CASE(queue_under_low_limit);
    CASE(queue_under_fair_limit);
    CASE(closed_streams);
    CASE(locked_memory);
    CASE(pending_cancel);
    CASE(unwinding);
    CASE(forbidden_counter);
    CASE(weak_probe);
    abort();
}
