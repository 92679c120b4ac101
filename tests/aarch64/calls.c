/* Checks, from inside a process, the parts of the shim that differ between architectures: the stubs, the relocations,
 * the thread pointer, the clock and the system calls. It runs in an empty directory, with the shim preloaded.
 * With -DLIBRARY this is the serial MPI library that the program calls. */
#define _GNU_SOURCE
#include <errno.h>

int MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
/* Calls back from inside a call. */
int MPI_Start(void (*callback)(void));
/* Gives 42 if its arguments are 1 to 12. The last four travel on the stack. */
int MPI_Sendrecv(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l);

#ifdef LIBRARY
int MPI_Init(int *argc, char ***argv) { return argc || argv; }
int MPI_Finalize(void) { return 0; }
int MPI_Start(void (*callback)(void)) { return callback(), 0; }

int MPI_Sendrecv(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l) {
    long given[] = {a, b, c, d, e, f, g, h, i, j, k, l};
    for (int index = 0; index < 12; index++)
        if (given[index] != index + 1) return -1;
    return 42;
}
#else
#include <gputally.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "calls.c:%d: not %s\n", __LINE__, #condition), exit(1)))
#define ONE_TO_TWELVE 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12

/* The loader binds this word before the shim has wrapped anything. */
static __typeof__(MPI_Sendrecv) *volatile bound_early = MPI_Sendrecv;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct gputally_totals totals(void) {
    struct gputally_totals read;
    CHECK(gputally_read_totals(&read));
    return read;
}

static void nap(void) { usleep(100000); }
static void call_again(void) { CHECK(MPI_Sendrecv(ONE_TO_TWELVE) == 42); }
static void *call_on_thread(void *unused) { return call_again(), unused; }

static void call_on_other_thread(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, call_on_thread, NULL) && !pthread_join(thread, NULL));
}

static int listen_as_daemon(void) {
    struct sockaddr_un address = {AF_UNIX, "shim.sock"};
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 1));
    return listener;
}

static int receive_segment(int listener) {
    char bytes[64];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec data = {bytes, sizeof bytes};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    int segment;
    CHECK(recvmsg(accept(listener, NULL, NULL), &message, MSG_DONTWAIT) > 0 && CMSG_FIRSTHDR(&message));
    memcpy(&segment, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof segment);
    return segment;
}

static int holds(int segment, const char *text) {
    static char bytes[16 << 20];
    ssize_t length = pread(segment, bytes, sizeof bytes, 0);
    return length > 0 && memmem(bytes, length, text, strlen(text));
}

int main(void) {
    int listener = listen_as_daemon();
    setenv("GPUTALLY_SOCKETS", "shim.sock", 1);
    errno = EDOM;
    CHECK(MPI_Init(NULL, NULL) == 0 && errno == EDOM);

    uint64_t calls = totals().mpi_calls;
    CHECK(MPI_Sendrecv(ONE_TO_TWELVE) == 42 && bound_early(ONE_TO_TWELVE) == 42);
    CHECK(totals().mpi_calls == calls + 2);
    /* A call inside another is part of it, unless another thread makes it. */
    MPI_Start(call_again);
    CHECK(totals().mpi_calls == calls + 3);
    MPI_Start(call_on_other_thread);
    CHECK(totals().mpi_calls == calls + 5);

    /* These bounds hold however slow the machine is. */
    gputally_region_begin("a region's name");
    double before = totals().mpi_seconds, began = now();
    MPI_Start(nap);
    double took = now() - began;
    nap();
    double waited = totals().mpi_seconds - before;
    gputally_region_end("a region's name");
    CHECK(waited > 0.09 && waited < took + 0.01);

    int segment = receive_segment(listener);
    CHECK(holds(segment, "MPI_Sendrecv") && holds(segment, "a region's name"));

    CHECK(!symlink("lock", "link"));
    setenv("GPUTALLY_STARTUP_LOCK", "link", 1);
    CHECK(gputally_startup_lock(0) == ELOOP);
    setenv("GPUTALLY_STARTUP_LOCK", "lock", 1);
    CHECK(gputally_startup_lock(0) == 0);
    gputally_startup_unlock();
    return MPI_Finalize();
}
#endif
