/* A pod's program. It says what is loaded in it, opens a region, and then waits, or does as its argument says. */
#include "gputally.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *is_mapped(const char *library) {
    char line[4096];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (maps && fgets(line, sizeof line, maps)) found |= strstr(line, library) != NULL;
    return found ? "true" : "false";
}

static void end(int number) { _exit(getenv("FAIL_ON_SIGNAL") ? 1 : 128 + number); }

int main(int argc, char **argv) {
    signal(SIGTERM, end);
    printf("{\"shim\": %s, \"own\": %s, \"api\": %s}\n", is_mapped("libgputally.so"), is_mapped("own.so"),
           access("/.gputally/api.sock", F_OK) && access("/run/gputally", F_OK) ? "false" : "true");
    fflush(stdout);
#ifndef STATIC
    gputally_region_begin("main");
#endif
    if (argc == 1) pause();
    sleep(1);
    if (argc > 1 && !strcmp(argv[1], "crash")) *(volatile int *)NULL = 1;
    if (!strcmp(argv[1], "fail-once") && fopen("/shared/failed", "wx")) return 1;
    if (getenv("STAY")) pause();
    return 0;
}
