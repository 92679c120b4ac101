/* MPI ranks that each do one thing until they are released or killed. Usage: stuck ROLE...
 *
 * Each rank takes the role at its place. These wait for a message from rank 0:
 *
 *   recv      in MPI_Recv
 *   quit      the same, but SIGTERM makes it call exit
 *   poll      by MPI_Test, as fast as it goes
 *   doze      by MPI_Test, with a sleep after each
 *   probe     by MPI_Iprobe, computing between two
 *   thread    in MPI_Recv, while another thread computes
 *
 * These make no MPI call:
 *
 *   sleep     until there is a line of input, and then sends those messages
 *   compute   for ever
 *   write     to a file for ever, slowly, as to a crowded file system
 *   child     waits for a child that computes
 *
 * These take ten steps that each end in a collective, and then finish:
 *
 *   slow, fast   after a tenth of a second, or at once
 *   talk         with much data
 */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) (!strcmp(role, name))

static float data[1 << 22];

static void compute(void) {
    for (volatile int i = 0; i < 1000000; i++) {}
}

static void *compute_for_ever(void *unused) {
    for (;;) compute();
    return unused;
}

/* Launchers give ranks process groups of their own, out of a test's reach. */
static void die_with_parent(void) { prctl(PR_SET_PDEATHSIG, SIGKILL), alarm(600); }

int main(int argc, char **argv) {
    int rank, ranks, provided, done = 0;
    pthread_t thread;
    MPI_Request request;
    die_with_parent();
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const char *role = argv[1 + rank];
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", getpid()), fflush(stdout);

    if (IS("recv") || IS("thread") || IS("quit")) {
        if (IS("quit")) signal(SIGTERM, exit);
        if (IS("thread")) pthread_create(&thread, NULL, compute_for_ever, NULL);
        MPI_Recv(data, 1, MPI_FLOAT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (IS("poll") || IS("doze")) {
        int dozes = IS("doze");
        MPI_Irecv(data, 1, MPI_FLOAT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &request);
        while (MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done)
            if (dozes) usleep(2000);
    } else if (IS("probe")) {
        while (MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &done, MPI_STATUS_IGNORE), !done) compute();
    } else if (IS("sleep")) {
        getchar();
        for (int other = 1; other < ranks; other++) MPI_Send(data, 1, MPI_FLOAT, other, 0, MPI_COMM_WORLD);
    } else if (IS("compute")) {
        compute_for_ever(NULL);
    } else if (IS("write")) {
        int file = fileno(tmpfile());
        while (pwrite(file, data, 1 << 14, 0) > 0) usleep(50000);
    } else if (IS("child")) {
        if (fork() == 0) die_with_parent(), compute_for_ever(NULL);
        wait(NULL);
    } else {
        for (int step = 0; step < 10; step++) {
            if (IS("slow")) usleep(100000);
            int count = IS("talk") ? sizeof data / sizeof *data : 1;
            MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        }
    }
    return MPI_Finalize();
}
