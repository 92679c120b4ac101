/* Takes commands by line, and answers each with a line. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "gputally.h"

int MPI_Init(int *, char ***);

enum { DESCRIPTORS = 16 };

static double waited;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static const char *lock(double seconds) {
    double start = now();
    errno = EDOM;
    int outcome = gputally_startup_lock(seconds);
    if (errno != EDOM) abort();
    waited += now() - start;
    if (outcome == ETIMEDOUT && now() - start < seconds) abort();
    switch (outcome) {
    case 0: return "held";
    case ETIMEDOUT: return "ETIMEDOUT";
    case ENOSYS: return "ENOSYS";
    case EINVAL: return "EINVAL";
    case ENOENT: return "ENOENT";
    default: return strerror(outcome);
    }
}

static void *unlock_and_try(void *unused) {
    (void)unused;
    gputally_startup_unlock();
    const char *outcome = lock(0);
    gputally_startup_unlock();
    return (void *)outcome;
}

/* The child answers, and lives until the test closes its end of the output. */
static void in_child(const char *answer) {
    struct pollfd output = {1, 0, 0};
    puts(answer);
    poll(&output, 1, -1);
    _exit(0);
}

int main(int count, char **arguments) {
    char line[64];
    setvbuf(stdout, NULL, _IOLBF, 0);
    umask(077);
    if (count > 1) puts(arguments[1]);
    while (fgets(line, sizeof line, stdin)) {
        const char *answer = "done";
        if (!strncmp(line, "lock ", 5)) {
            answer = lock(atof(line + 5));
        } else if (!strcmp(line, "unlock\n")) {
            gputally_startup_unlock();
        } else if (!strcmp(line, "thread\n")) {
            pthread_t thread;
            pthread_create(&thread, NULL, unlock_and_try, NULL);
            pthread_join(thread, (void **)&answer);
        } else if (!strcmp(line, "fork\n")) {
            if (fork() == 0) in_child(unlock_and_try(NULL));
            continue;
        } else if (!strcmp(line, "clone\n")) {
            if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) in_child("done");
            continue;
        } else if (!strcmp(line, "exec\n")) {
            execl(arguments[0], arguments[0], "done", (char *)NULL);
        } else if (!strcmp(line, "reuse\n")) {
            for (int number = 3; number < DESCRIPTORS; number++) dup2(0, number);
            gputally_startup_unlock();
            for (int number = 3; number < DESCRIPTORS; number++)
                if (fcntl(number, F_GETFD) < 0) answer = "closed";
#ifndef WITHOUT_MPI
        } else if (!strcmp(line, "init\n")) {
            MPI_Init(NULL, NULL);
#endif
        } else {
            printf("%f\n", waited);
            continue;
        }
        puts(answer);
    }
    return 0;
}
