/* Confines itself with a seccomp filter that kills it. It ends with status 7 if the filter does not.
 *
 *   exit, _exit   runs an OpenMP team, allows itself no system call but the last, and ends in that way
 *   launch CMD    runs a command under a filter that allows everything
 *   mpi           forbids itself sockets, calls MPI, and waits for a line */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stub_mpi.h"

static void confine(int call, unsigned for_it, unsigned for_others) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, for_it),
        BPF_STMT(BPF_RET | BPF_K, for_others),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code})) abort();
}

int main(int argc, char **argv) {
    if (!strcmp(argv[argc - 1], "mpi")) {
        confine(SYS_socket, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        return 7 + MPI_Recv(0, 0, 0, 0, 0, 0, 0);
    }
    if (!strcmp(argv[1], "launch")) {
        confine(SYS_socket, SECCOMP_RET_ALLOW, SECCOMP_RET_ALLOW);
        return execv(argv[2], argv + 2);
    }
    int threads = 0;
#pragma omp parallel num_threads(2) reduction(+ : threads)
    threads++;
    confine(SYS_exit_group, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(argv[argc - 1], "_exit")) _exit(5 + threads);
    return 5 + threads;
}
