/* Starts /bin/true with each library preloaded in turn, and prints each one's median time. Usage: start LIBRARY... */
#define _GNU_SOURCE
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>

#include "timing.h"

enum { STARTS = 3001, MAX_ARGUMENTS = 4 };

int main(int argc, char **argv) {
    static double times[MAX_ARGUMENTS][STARTS];
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    if (argc > MAX_ARGUMENTS || sched_setaffinity(0, sizeof core, &core)) return 1;
    for (int start = 0; start < STARTS; start++) {
        for (int library = 1; library < argc; library++) {
            char preload[4200];
            pid_t child;
            int status = 1;
            snprintf(preload, sizeof preload, "LD_PRELOAD=%s", argv[library]);
            double began = nanos();
            if (!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, (char *[]){preload, NULL})) wait(&status);
            times[library][start] = (nanos() - began) / 1e3;
            if (status) return 1;
        }
    }
    for (int library = 1; library < argc; library++)
        printf("%s%f", library == 1 ? "{\"micros\": [" : ", ", median(times[library], STARTS));
    puts("]}");
}
