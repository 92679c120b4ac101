/* A timer's handler forks while the program makes MPI calls, and each child returns to wherever the program was.
 * Prints how many of the children a signal killed. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FORKS = 300 };
static volatile sig_atomic_t is_child, forks, killed;

static void set_timer(void) { setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200}, NULL); }

static void fork_and_wait(int signal) {
    int status = signal;
    pid_t child = fork();
    if (child == 0) {
        is_child = 1;
        return;
    }
    waitpid(child, &status, 0);
    killed += status != 0;
    if (++forks < FORKS) set_timer();
}

int main(void) {
    MPI_Init(NULL, NULL);
    signal(SIGALRM, fork_and_wait);
    set_timer();
    MPI_Request none = MPI_REQUEST_NULL;
    for (int flag; forks < FORKS && !is_child;) {
        MPI_Test(&none, &flag, MPI_STATUS_IGNORE);
        if (!is_child) MPI_Send(&flag, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
    }
    if (is_child) _exit(0);
    printf("%d of %d children were killed\n", killed, forks);
    return MPI_Finalize();
}
