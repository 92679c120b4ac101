/* Preloaded into the daemon, this notes each function's first call. It puts an x86-64 breakpoint at each offset that
 * the file $TRACE_FUNCTIONS lists, and appends the offsets that are reached to $TRACE_CALLS, 8 bytes each. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { BREAKPOINT = 0xcc, MAX_PROGRAM = 64 << 20, PAGE = 4096 };
static unsigned char *base, original[MAX_PROGRAM];
static int calls;

static int take_base(struct dl_phdr_info *program, size_t size, void *unused) {
    (void)size, (void)unused;
    base = (unsigned char *)program->dlpi_addr;
    return 1;
}

static void note(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    long offset = (unsigned char *)--((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] - base;
    base[offset] = original[offset];
    if (write(calls, &offset, sizeof offset) != sizeof offset) abort();
}

__attribute__((constructor)) static void start(void) {
    unsetenv("LD_PRELOAD");
    dl_iterate_phdr(take_base, NULL);
    calls = open(getenv("TRACE_CALLS"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = note, .sa_flags = SA_SIGINFO}, NULL);
    FILE *functions = fopen(getenv("TRACE_FUNCTIONS"), "re");
    for (unsigned long offset; fscanf(functions, "%lx", &offset) == 1;) {
        if (offset >= MAX_PROGRAM || mprotect(base + offset / PAGE * PAGE, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
        original[offset] = base[offset];
        base[offset] = BREAKPOINT;
    }
    fclose(functions);
}
