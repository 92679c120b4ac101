/* Usage: many_regions PROCESSES REGIONS once|open|loop
 * Each process enters each region once, and leaves all but the first, or with "open" none. The program prints "ready"
 * when all have, and goes on until its input ends. With "loop" each process enters them all again every second. */
#include <gputally.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void enter(int regions, int left_open) {
    for (int region = 0; region < regions; region++) {
        char name[32];
        snprintf(name, sizeof name, "phase %d", region);
        gputally_region_begin(name);
        if (region >= left_open) gputally_region_end(name);
    }
}

int main(int count, char **arguments) {
    int entered[2];
    if (count != 4 || pipe(entered)) return 2;
    int processes = atoi(arguments[1]), regions = atoi(arguments[2]), loops = !strcmp(arguments[3], "loop");
    char sign = 0;
    for (int process = 0; process < processes; process++) {
        if (fork() == 0) {
            enter(regions, strcmp(arguments[3], "open") ? !loops : regions);
            if (write(entered[1], &sign, 1) != 1) return 1;
            while (poll(&(struct pollfd){0, POLLIN, 0}, 1, loops ? 1000 : -1) == 0) enter(regions, 0);
            return 0;
        }
        if (read(entered[0], &sign, 1) != 1) return 1;
        usleep(3000);
    }
    puts("ready"), fflush(stdout);
    while (wait(NULL) > 0) {}
}
