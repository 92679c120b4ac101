/* Takes the steps that its arguments name. After each it prints the step and the monotonic time. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "stub_mpi.h"

static void await_line(void) {
    char byte;
    while (read(0, &byte, 1) == 1 && byte != '\n') {
    }
}

/* A session of both kinds that no other test shares. A new audit session takes root. */
static void new_session(void) {
    if (setpgid(0, getpgid(getppid())) != 0 || setsid() < 0) exit(3);
    FILE *login = fopen("/proc/self/loginuid", "w");
    if (login) {
        fprintf(login, "%u", getuid());
        fclose(login);
    }
}

static void *receive_and_exit(void *unused) {
    MPI_Recv(unused, 0, 0, 0, 0, 0, 0);
    exit(0);
}

__attribute__((noinline)) static void vfork_and_exit(void) {
    if (vfork() == 0) _exit(0);
}

int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        const char *step = argv[index];
#define IS(name) (strcmp(step, name) == 0)
        if (IS("init")) MPI_Init(0, 0);
        else if (IS("finalize")) MPI_Finalize();
        else if (IS("open")) MPI_Session_init(0, 0, 0);
        else if (IS("barrier")) MPI_Barrier(0);
        else if (IS("recv")) MPI_Recv(0, 0, 0, 0, 0, 0, 0);
        else if (IS("wait")) await_line();
        else if (IS("nap")) usleep(1000);
        else if (IS("session")) new_session();
        else if (IS("rename")) prctl(PR_SET_NAME, "a) \xff\x1b[2J (");
        else if (IS("nobody")) { if (setuid(65534) != 0) return 3; }
        else if (IS("close")) { for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor); }
        /* Both take the rest. */
        else if (IS("fork")) { if (fork() < 0) return 3; }
        /* A child that only holds what it inherits, until the test kills the process group. */
        else if (IS("holder")) { if (fork() == 0) for (;;) pause(); }
        /* A child takes the steps up to "exit", and the parent then takes the rest. */
        else if (IS("child")) {
            pid_t child = fork();
            if (child == 0) continue;
            if (waitpid(child, 0, 0) != child) return 3;
            while (strcmp(argv[++index], "exit") != 0) {
            }
            continue;
        }
        /* The first thread ends, and another waits in MPI_Recv. */
        else if (IS("handover")) { pthread_t heir; pthread_create(&heir, 0, receive_and_exit, 0); pthread_exit(0); }
        else if (IS("exit")) return 0;
        else if (IS("_exit")) _exit(0);
        else if (IS("_Exit")) _Exit(0);
        else if (IS("quick_exit")) quick_exit(0);
        else if (IS("kill")) raise(SIGKILL);
        else if (IS("vfork")) vfork_and_exit();
        else if (IS("exec")) { argv[index] = argv[0]; execv(argv[0], argv + index); return 3; }
        else return 2;
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        printf("%s %ld.%09ld\n", step, (long)now.tv_sec, now.tv_nsec);
        fflush(stdout);
    }
    return 0;
}
