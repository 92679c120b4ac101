/* Prints the number of each signal that it gets. It exits with 7 after SIGINT, and dies of SIGTERM. */
#include <signal.h>
#include <stdio.h>

int main(void) {
    sigset_t awaited;
    sigfillset(&awaited);
    sigdelset(&awaited, SIGTERM);
    sigprocmask(SIG_SETMASK, &awaited, NULL);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (int signal = 0; signal != SIGINT;) {
        sigwait(&awaited, &signal);
        printf("%d\n", signal);
    }
    return 7;
}
