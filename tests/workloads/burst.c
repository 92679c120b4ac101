/* Usage: burst COUNT. After a line of input, so many children make one MPI call each at the same moment, and
 * end by _exit. It then prints "over", and waits for the end of its input. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stub_mpi.h"

int main(int argc, char **argv) {
    int gate[2];
    char byte;
    getchar();
    if (pipe(gate)) return 1;
    for (int count = atoi(argv[argc - 1]); count--;) {
        pid_t child = fork();
        if (child < 0) return 1;
        if (child == 0) _exit(close(gate[1]) || read(gate[0], &byte, 1) || MPI_Barrier(0));
    }
    close(gate[1]);
    while (wait(NULL) > 0) {
    }
    puts("over");
    fflush(stdout);
    while (getchar() != EOF) {
    }
}
