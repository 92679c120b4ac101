/* Three ranks. Rank 0 goes into one wait after another, and first says what a reader should find there.
 * The others let it go on once the file named for that scene appears in the directory argv[1]. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wstringop-overflow"

#define WORLD MPI_COMM_WORLD
#define ONE(index) data + index, 1, MPI_INT
#define IGNORE MPI_STATUS_IGNORE
#define IGNORE_ALL MPI_STATUSES_IGNORE
#define POLL(call) for (flag = 0; call, !flag;) usleep(100)

static int rank, scene, flag, which, data[8];
static const char *directory;
static MPI_Request requests[8];

static void await_file(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", directory, scene);
    while (access(path, F_OK)) usleep(1000);
}

/* True on rank 0, which is to wait as the account says. */
static int expect(const char *account) {
    scene++;
    if (rank == 0) printf("%s\n", account), fflush(stdout);
    else await_file();
    return rank == 0;
}

/* Rank 0 is outside MPI. */
static void expect_outside(const char *account) {
    if (expect(account)) await_file();
}

static void send_from(int sender, int tag, MPI_Comm comm) {
    if (rank == sender) MPI_Send(ONE(0), 0, tag, comm);
}

static void receive_on(int receiver, int tag) {
    if (rank == receiver) MPI_Recv(ONE(0), 0, tag, WORLD, IGNORE);
}

static MPI_Comm duplicate(const char *name) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_name(comm, name);
    return comm;
}

static void blocking(void) {
    if (expect("MPI_Recv all(Receive MPI_Recv WORLD 1 7 #1)")) MPI_Recv(ONE(0), 1, 7, WORLD, IGNORE);
    send_from(1, 7, WORLD);
    if (expect("MPI_Probe all(Probe MPI_Probe WORLD 1 7 #2)")) MPI_Probe(1, 7, WORLD, IGNORE), MPI_Recv(ONE(0), 1, 7, WORLD, IGNORE);
    send_from(1, 7, WORLD);
    MPI_Message message;
    if (expect("MPI_Mprobe all(Probe MPI_Mprobe WORLD 1 7 #3)")) MPI_Mprobe(1, 7, WORLD, &message, IGNORE), MPI_Mrecv(ONE(0), &message, IGNORE);
    send_from(1, 7, WORLD);
    if (expect("MPI_Sendrecv all(Receive MPI_Sendrecv WORLD 1 7 #4, Send MPI_Sendrecv WORLD 2 8 #1)")) MPI_Sendrecv(ONE(0), 2, 8, ONE(1), 1, 7, WORLD, IGNORE);
    send_from(1, 7, WORLD), receive_on(2, 8);
    if (expect("MPI_Sendrecv_replace all(Receive MPI_Sendrecv_replace WORLD 2 9 #1)")) MPI_Sendrecv_replace(ONE(0), MPI_PROC_NULL, 8, 2, 9, WORLD, IGNORE);
    send_from(2, 9, WORLD);
    if (expect("MPI_Ssend all(SynchronousSend MPI_Ssend WORLD 2 8 #2)")) MPI_Ssend(ONE(0), 2, 8, WORLD);
    receive_on(2, 8);
#if MPI_VERSION >= 4
    if (expect("MPI_Recv all(Receive MPI_Recv WORLD 1 7 #5)")) MPI_Recv_c(ONE(0), 1, 7, WORLD, IGNORE);
    send_from(1, 7, WORLD);
    if (expect("MPI_Wait all(Receive MPI_Isendrecv WORLD 1 7 #6, Send MPI_Isendrecv WORLD 2 8 #3)")) MPI_Isendrecv(ONE(0), 2, 8, ONE(1), 1, 7, WORLD, requests), MPI_Wait(requests, IGNORE);
    send_from(1, 7, WORLD), receive_on(2, 8);
#endif
}

static void nonblocking(void) {
    if (expect("MPI_Waitall all(Receive MPI_Irecv WORLD 1 10 #1, SynchronousSend MPI_Issend WORLD 2 11 #1) open(Receive MPI_Irecv WORLD 1 10 #2)")) {
        MPI_Irecv(ONE(0), 1, 10, WORLD, requests);
        MPI_Issend(ONE(1), 2, 11, WORLD, requests + 1);
        MPI_Irecv(ONE(2), MPI_PROC_NULL, 10, WORLD, requests + 2);
        requests[3] = MPI_REQUEST_NULL;
        MPI_Irecv(ONE(3), 1, 10, WORLD, requests + 4);
        MPI_Waitall(4, requests, IGNORE_ALL);
    }
    send_from(1, 10, WORLD), receive_on(2, 11);
    if (expect("MPI_Waitany any(Receive MPI_Irecv WORLD 1 10 #2, Receive MPI_Irecv WORLD 2 12 #1, Receive MPI_Irecv WORLD 2 13 #1)")) {
        MPI_Irecv(ONE(0), 2, 12, WORLD, requests + 1);
        MPI_Irecv(ONE(1), 2, 13, WORLD, requests + 2);
        MPI_Waitany(5, requests, &which, IGNORE);
    }
    send_from(2, 12, WORLD);
    if (expect("MPI_Waitsome any(Receive MPI_Irecv WORLD 1 10 #2, Receive MPI_Irecv WORLD 2 13 #1)")) MPI_Waitsome(5, requests, &which, data + 3, IGNORE_ALL);
    send_from(2, 13, WORLD);
    if (expect("MPI_Wait all(Receive MPI_Irecv WORLD 1 10 #2)")) MPI_Wait(requests + 4, IGNORE);
    send_from(1, 10, WORLD);

    /* Small sends may all get one handle. */
    for (int index = 0; index < 3; index++) {
        if (rank == 0) MPI_Isend(ONE(0), 1, 14, WORLD, requests + index);
        receive_on(1, 14);
    }
    if (rank == 0) MPI_Wait(requests + 1, IGNORE), MPI_Waitall(3, requests, IGNORE_ALL);
    if (expect("MPI_Ssend all(SynchronousSend MPI_Ssend WORLD 1 14 #4)")) MPI_Ssend(ONE(0), 1, 14, WORLD);
    receive_on(1, 14);
}

static void persistent(void) {
    if (rank == 0) {
        MPI_Recv_init(ONE(0), 1, 20, WORLD, requests);
        MPI_Ssend_init(ONE(1), 2, 21, WORLD, requests + 1);
        MPI_Recv_init(ONE(2), 2, 22, WORLD, requests + 2);
    }
    expect_outside("");
    if (expect("MPI_Waitall all(Receive MPI_Recv_init WORLD 1 20 #1, SynchronousSend MPI_Ssend_init WORLD 2 21 #1)")) MPI_Startall(2, requests), MPI_Waitall(3, requests, IGNORE_ALL);
    send_from(1, 20, WORLD), receive_on(2, 21);
    if (expect("MPI_Waitany any(Receive MPI_Recv_init WORLD 1 20 #2)")) MPI_Start(requests), MPI_Waitany(3, requests, &which, IGNORE);
    send_from(1, 20, WORLD);
    for (int index = 0; rank == 0 && index < 3; index++) MPI_Request_free(requests + index);
    expect_outside("");
}

static void polls(void) {
    if (rank == 0) MPI_Irecv(ONE(0), 1, 30, WORLD, requests), MPI_Irecv(ONE(1), 2, 30, WORLD, requests + 1), MPI_Irecv(ONE(2), 2, 31, WORLD, requests + 2);
    requests[3] = MPI_REQUEST_NULL;
    if (expect("MPI_Test any(Receive MPI_Irecv WORLD 1 30 #1, Receive MPI_Irecv WORLD 2 30 #1) open(Receive MPI_Irecv WORLD 2 31 #1)")) {
        POLL((MPI_Test(requests + 3, &flag, IGNORE), MPI_Test(requests + 1, &flag, IGNORE), MPI_Test(requests, &flag, IGNORE)));
    }
    send_from(1, 30, WORLD);
    if (expect("MPI_Testany any(Receive MPI_Irecv WORLD 2 30 #1, Receive MPI_Irecv WORLD 2 31 #1)")) POLL(MPI_Testany(3, requests, &which, &flag, IGNORE));
    send_from(2, 31, WORLD);
    if (expect("MPI_Testall all(Receive MPI_Irecv WORLD 1 30 #2, Receive MPI_Irecv WORLD 2 30 #1)")) {
        MPI_Irecv(ONE(0), 1, 30, WORLD, requests);
        POLL(MPI_Testall(3, requests, &flag, IGNORE_ALL));
    }
    send_from(1, 30, WORLD), send_from(2, 30, WORLD);
    if (rank == 0) MPI_Irecv(ONE(0), 1, 32, WORLD, requests), MPI_Irecv(ONE(1), 2, 32, WORLD, requests + 1);
    if (expect("MPI_Testall any(Receive MPI_Irecv WORLD 1 32 #1, Receive MPI_Irecv WORLD 2 32 #1)")) {
        POLL((MPI_Testall(1, requests + 1, &flag, IGNORE_ALL), MPI_Testall(1, requests, &flag, IGNORE_ALL)));
    }
    send_from(1, 32, WORLD);
    if (expect("MPI_Request_get_status any(Receive MPI_Irecv WORLD 2 32 #1)")) POLL(MPI_Request_get_status(requests[1], &flag, IGNORE));
    send_from(2, 32, WORLD);
    expect_outside("");
    if (expect("MPI_Testsome any(Receive MPI_Irecv WORLD 1 32 #2)")) {
        MPI_Wait(requests + 1, IGNORE), MPI_Irecv(ONE(0), 1, 32, WORLD, requests + 1);
        POLL(MPI_Testsome(2, requests, &flag, data + 3, IGNORE_ALL));
    }
    send_from(1, 32, WORLD);
    if (expect("MPI_Iprobe any(Probe MPI_Iprobe WORLD * 33)")) {
        POLL((MPI_Iprobe(2, 33, WORLD, &flag, IGNORE), MPI_Iprobe(1, 33, WORLD, &flag, IGNORE)));
        MPI_Recv(ONE(0), 1, 33, WORLD, IGNORE);
    }
    send_from(1, 33, WORLD);
    if (expect("MPI_Iprobe any(Probe MPI_Iprobe SELF 0 33 #1, Unknown MPI_Iprobe)")) {
        POLL((MPI_Iprobe(0, 33, MPI_COMM_SELF, &flag, IGNORE), MPI_Iprobe(1, 33, WORLD, &flag, IGNORE)));
        MPI_Recv(ONE(0), 1, 33, WORLD, IGNORE);
    }
    send_from(1, 33, WORLD);
}

static void communicators(void) {
    MPI_Comm backwards, pair, copy, inter;
    expect("MPI_Barrier all(Collective MPI_Barrier WORLD * * #1)"), MPI_Barrier(WORLD);
    expect("MPI_Comm_split all(Collective MPI_Comm_split WORLD * * #2)"), MPI_Comm_split(WORLD, 0, (rank + 2) % 3, &backwards);
    /* Its ranks are the world's 1, 2 and 0. */
    expect("MPI_Bcast all(Collective MPI_Bcast 0,1,2 2 * #1)"), MPI_Bcast(ONE(0), 1, backwards);
    MPI_Comm_split(backwards, rank == 1, -rank, &pair);
    if (expect("MPI_Recv all(Receive MPI_Recv 0,2 2 40 #1)")) MPI_Recv(ONE(0), 0, 40, pair, IGNORE);
    if (rank == 2) MPI_Send(ONE(0), 1, 40, pair);
    expect("MPI_Wait all(Collective MPI_Iallreduce 0,1,2 * * #3)"), MPI_Iallreduce(data, ONE(1), MPI_SUM, backwards, requests), MPI_Wait(requests, IGNORE);
    expect("MPI_Wait all(Collective MPI_Comm_idup 0,1,2 * * #4)"), MPI_Comm_idup(backwards, &copy, requests), MPI_Wait(requests, IGNORE);
    MPI_Comm_set_name(copy, "copy");
    if (expect("MPI_Wait all(Receive MPI_Irecv copy 1 41 #1)")) MPI_Irecv(ONE(0), 0, 41, copy, requests), MPI_Comm_free(&copy), MPI_Wait(requests, IGNORE);
    if (rank == 1) MPI_Send(ONE(0), 2, 41, copy);
    if (rank != 0) MPI_Comm_free(&copy);

    /* These are not modelled, and may get the handles that were freed. */
    MPI_Comm_free(&backwards);
    MPI_Intercomm_create(pair, 0, WORLD, rank == 1 ? 2 : 1, 42, &inter);
    if (expect("MPI_Recv all(Unknown MPI_Recv)")) MPI_Recv(ONE(0), 0, 43, inter, IGNORE);
    if (rank == 1) MPI_Send(ONE(0), 1, 43, inter);
    if (expect("MPI_Waitany any(Receive MPI_Irecv WORLD 2 44 #1, Unknown MPI_Waitany)")) {
        MPI_Irecv(ONE(0), 0, 43, inter, requests), MPI_Irecv(ONE(1), 2, 44, WORLD, requests + 1);
        MPI_Waitany(2, requests, &which, IGNORE), MPI_Waitall(2, requests, IGNORE_ALL);
    }
    if (rank == 1) MPI_Send(ONE(0), 1, 43, inter);
    send_from(2, 44, WORLD);
    MPI_Comm_free(&inter), MPI_Comm_free(&pair);

    /* More communicators come and go than the table holds. */
    for (int round = 0; round < 1100; round++) {
        MPI_Comm_dup(MPI_COMM_SELF, &copy);
        MPI_Sendrecv(ONE(0), 0, round, ONE(1), 0, round, copy, IGNORE);
        MPI_Comm_free(&copy);
    }
    MPI_Win window;
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, WORLD, &(void *){0}, &window);
    expect("MPI_Win_free any()"), MPI_Win_free(&window);
}

static int barrier_on_delete(MPI_Comm comm, int key, void *value, void *other) {
    (void)comm, (void)key, (void)value;
    return MPI_Barrier(*(MPI_Comm *)other) || MPI_Comm_free(other);
}

static jmp_buf escape;
static void jump(MPI_Comm *comm, int *code, ...) { (void)comm, (void)code, longjmp(escape, 1); }

static __attribute__((noinline)) void receive_deeper(MPI_Comm comm) {
    volatile char untouched[20000];
    untouched[0] = 0;
    MPI_Recv(ONE(0), 1, 55, comm, IGNORE);
    (void)untouched[0];
}

static void doubts(void) {
    static char buffer[4096];
    MPI_Comm comm = duplicate("any");
    if (expect("MPI_Recv all(Receive MPI_Recv any * *) any:wildcards")) MPI_Recv(ONE(0), MPI_ANY_SOURCE, MPI_ANY_TAG, comm, IGNORE);
    send_from(1, 50, comm), send_from(1, 50, comm);
    MPI_Message message;
    if (rank == 0) MPI_Mprobe(1, MPI_ANY_TAG, comm, &message, IGNORE);
    expect_outside("any:wildcards any:untracked");
    if (rank == 0) MPI_Mrecv(ONE(0), &message, IGNORE);
    expect_outside("any:wildcards");
    MPI_Comm_free(&comm);

    comm = duplicate("cancel");
    if (rank == 0) MPI_Irecv(ONE(0), 1, 51, comm, requests), MPI_Cancel(requests), MPI_Wait(requests, IGNORE);
    if (expect("MPI_Recv all(Receive MPI_Recv cancel 1 51) cancel:uncounted")) MPI_Recv(ONE(0), 1, 51, comm, IGNORE);
    send_from(1, 51, comm), MPI_Comm_free(&comm);

    /* A communicator with a transfer that no request shows stays listed after it is freed. */
#define KEPT "freed:untracked buffered:untracked"
    comm = duplicate("freed");
    if (rank == 0) MPI_Issend(ONE(0), 1, 52, comm, requests), MPI_Request_free(requests);
    expect_outside("freed:untracked");
    if (rank == 1) MPI_Recv(ONE(0), 0, 52, comm, IGNORE);
    MPI_Comm_free(&comm);

    comm = duplicate("buffered");
    if (rank == 0) MPI_Buffer_attach(buffer, sizeof buffer), MPI_Bsend(ONE(0), 1, 53, comm);
    expect_outside(KEPT);
    if (rank == 1) MPI_Recv(ONE(0), 0, 53, comm, IGNORE);
    MPI_Comm_free(&comm);

    MPI_Comm inner = duplicate("inner");
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, barrier_on_delete, &key, &inner);
    comm = duplicate("outer"), MPI_Comm_set_attr(comm, key, NULL);
    expect("MPI_Comm_free any() " KEPT), MPI_Comm_free(&comm);

    static MPI_Comm failing;
    MPI_Errhandler handler;
    failing = duplicate("failing");
    MPI_Comm_create_errhandler(jump, &handler), MPI_Comm_set_errhandler(failing, handler);
    if (rank == 0 && !setjmp(escape)) MPI_Recv(data, -1, MPI_INT, 1, 54, failing, IGNORE);
    if (expect("MPI_Recv all(Receive MPI_Recv WORLD 1 55 #1) " KEPT " failing:uncounted failing:untracked"))
        receive_deeper(WORLD);
    send_from(1, 55, WORLD), MPI_Comm_free(&failing);

    /* Four that stay listed do not keep a fifth, whose requests have ended, from being dropped. */
    comm = duplicate("fourth");
    if (rank == 0) MPI_Bsend(ONE(0), 0, 56, comm), MPI_Recv(ONE(1), 0, 56, comm, IGNORE);
    MPI_Comm_free(&comm);
    comm = duplicate("fifth");
    MPI_Irecv(ONE(0), rank, 57, comm, requests), MPI_Send(ONE(1), rank, 57, comm);
    MPI_Comm_free(&comm), MPI_Wait(requests, IGNORE);
    comm = duplicate("last"), MPI_Comm_free(&comm);
}

static void *exchange_with_self(void *tag) {
    for (int round = 0; round < 3000; round++) {
        MPI_Request pair[2];
        int value;
        MPI_Irecv(&value, 1, MPI_INT, 0, (int)(long)tag, MPI_COMM_SELF, pair);
        MPI_Isend(&round, 1, MPI_INT, 0, (int)(long)tag, MPI_COMM_SELF, pair + 1);
        MPI_Waitall(2, pair, IGNORE_ALL);
    }
    MPI_Recv(data + (long)tag, 1, MPI_INT, 1, (int)(long)tag, WORLD, IGNORE);
    return NULL;
}

static void threads(void) {
    pthread_t other;
    if (expect("MPI_Recv all(Receive MPI_Recv WORLD 1 1 #1) MPI_Recv all(Receive MPI_Recv WORLD 1 2 #1) multiple")) {
        pthread_create(&other, NULL, exchange_with_self, (void *)2), exchange_with_self((void *)1), pthread_join(other, NULL);
    }
    send_from(1, 1, WORLD), send_from(1, 2, WORLD);
    if (rank == 0) MPI_Irecv(ONE(0), 0, 2, MPI_COMM_SELF, requests);
    expect_outside("open(Receive MPI_Irecv SELF 0 2 #3001) multiple");
    if (rank == 0) MPI_Send(ONE(1), 0, 2, MPI_COMM_SELF), MPI_Wait(requests, IGNORE);
}

/* Thousands of requests fit, and are all ended. Endless tags do not. */
static void crowds(void) {
    enum { MANY = 3000 };
    static MPI_Request many[MANY];
    static int values[MANY];
    MPI_Comm comm = duplicate("tags");
    if (rank == 0) {
        for (int index = 0; index < MANY; index++) MPI_Irecv(values + index, 1, MPI_INT, 0, index, MPI_COMM_SELF, many + index);
        for (int index = 0; index < MANY; index++) MPI_Send(ONE(0), 0, index, MPI_COMM_SELF);
        MPI_Waitall(MANY, many, IGNORE_ALL);
    }
    expect_outside("");
    for (int tag = 0; rank == 0 && tag < 12000; tag++) MPI_Sendrecv(ONE(0), 0, tag, ONE(1), 0, tag, comm, IGNORE);
    expect_outside("tags:uncounted");
    MPI_Comm_free(&comm);
}

int main(int argc, char **argv) {
    int provided, is_threaded = argc > 2 && !strcmp(argv[2], "threads"), pids[3];
    directory = argv[1];
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    /* This goes unseen, so that it takes no number. */
    int (*gather)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, int, MPI_Comm) = dlsym(RTLD_DEFAULT, "PMPI_Gather");
    gather(&(int){getpid()}, 1, MPI_INT, pids, 1, MPI_INT, 0, WORLD);
    if (rank == 0) printf("%d %d %d\n", pids[0], pids[1], pids[2]);
    if (is_threaded) threads();
    else blocking(), nonblocking(), persistent(), polls(), communicators(), crowds(), doubts();
    if (rank == 0) printf("end\n"), fflush(stdout);
    MPI_Finalize();
    return 0;
}
