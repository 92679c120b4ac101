/* Plays a script on a fake GPU library. The program that includes this defines play() and fake().
 *
 * A line may start with "RANK:" to be one rank's alone, and then with a time in nanoseconds from the
 * origin, to wait for it. play() gets every line but these:
 *
 *   ranks COUNT       forks into that many processes
 *   threads           prints how many threads there are
 *   say TEXT, wait    prints a line; waits for one
 *   begin NAME        begins a region; `stop NAME` ends it
 *   signals           blocks SIGTERM and the real-time signals, sends itself each, and prints how many were taken
 *   die               SIGKILL
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../shim/include/gputally.h"

static void play(const char *line);
static void fake(const char *line);

static int rank, ranks = 1;
static struct {
    _Atomic int ready;
    _Atomic unsigned long origin;
} *shared;

/* The origin is the moment at which every rank has called this. */
static void set_origin(void) {
    char line[64];
    struct timespec now;
    if (++shared->ready == ranks) {
        clock_gettime(CLOCK_REALTIME, &now);
        shared->origin = now.tv_sec * 1000000000ul + now.tv_nsec;
    }
    while (!shared->origin) usleep(100);
    sprintf(line, "origin %lu", shared->origin);
    fake(line);
}

/* Any thread that does not block one of these takes it, which ends the process. */
static void send_blocked_signals(void) {
    sigset_t set;
    int pending = 0;
    sigfillset(&set);
    sigprocmask(SIG_BLOCK, &set, NULL);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++) kill(getpid(), number);
    kill(getpid(), SIGTERM);
    sigpending(&set);
    for (int number = 1; number <= SIGRTMAX; number++) pending += sigismember(&set, number) == 1;
    printf("{\"taken\": %d}\n", SIGRTMAX - SIGRTMIN + 2 - pending);
}

static void play_any(const char *line) {
    struct stat about;
    if (sscanf(line, "ranks %d", &ranks) == 1) {
        while (rank < ranks - 1 && fork() == 0) rank++;
    } else if (!strcmp(line, "threads")) {
        printf("{\"threads\": %d}\n", stat("/proc/self/task", &about) ? -1 : (int)about.st_nlink - 2);
    } else if (!strncmp(line, "say ", 4)) {
        puts(line + 4);
    } else if (!strcmp(line, "wait")) {
        getchar();
    } else if (!strncmp(line, "begin ", 6)) {
        gputally_region_begin(line + 6);
    } else if (!strncmp(line, "stop ", 5)) {
        gputally_region_end(line + 5);
    } else if (!strcmp(line, "signals")) {
        send_blocked_signals();
    } else if (!strcmp(line, "die")) {
        raise(SIGKILL);
    } else {
        play(line);
    }
}

/* Gives the program's exit status. */
static int play_all(char **lines) {
    setlinebuf(stdout);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (char *line; (line = *lines); lines++) {
        if (line[1] == ':' && atoi(line) != rank) continue;
        if (line[1] == ':') line += 3;
        unsigned long due = shared->origin + strtoul(line, &line, 10);
        clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        play_any(line + (*line == ' '));
    }
    int status = 0;
    wait(&status);
    return status != 0;
}
