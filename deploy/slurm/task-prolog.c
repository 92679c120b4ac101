/* Slurm's TaskProlog: has gputally print the lines that put its shim into the task.
 *
 * Slurm runs it with the task's environment, and cancels the task unless it exits with 0. A script's
 * interpreter would load the task's LD_PRELOAD, which may work only in the task's own program. So this is
 * a static program with no C library, and `make deploy/slurm/task-prolog` builds it. */
#include <stddef.h> /* Older kernel headers for aarch64 use size_t without it. */

#include <asm/signal.h>
#include <asm/unistd.h>

#if defined(__x86_64__)
__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall start");
#elif defined(__aarch64__)
__asm__(".globl _start\n_start: mov x0, sp\nbl start");
#else
#error "only x86-64 and aarch64 are supported"
#endif

static long system_call(long number, long first, long second, long third) {
#if defined(__x86_64__)
    register long fourth __asm__("r10") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(fourth) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = second,
                     x2 __asm__("x2") = third, x3 __asm__("x3") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#endif
}

static int starts_with(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix) text++, prefix++;
    return !*prefix;
}

/* Hides the loader's variables from gputally, which reads the task's LD_PRELOAD as GT_PRELOAD. */
static void hide_from_loader(char **environment) {
    char **kept = environment;
    for (char **entry = environment; *entry; entry++) {
        if (starts_with(*entry, "GT_PRELOAD=")) continue;
        if (starts_with(*entry, "LD_PRELOAD=")) (*entry)[0] = 'G', (*entry)[1] = 'T';
        if (!starts_with(*entry, "LD_")) *kept++ = *entry;
    }
    *kept = 0;
}

/* The kernel's stack holds the number of arguments, the arguments and the environment. */
void start(long *stack) {
    static const char *const command[] = {"/usr/bin/gputally", "slurm", "task-prolog", "--shim", "/usr/lib/gputally/libgputally.so", 0};
    char **environment = (char **)stack + stack[0] + 2;
    hide_from_loader(environment);
    long child = system_call(__NR_clone, SIGCHLD, 0, 0);
    if (child == 0) system_call(__NR_execve, (long)command[0], (long)command, (long)environment);
    if (child > 0) system_call(__NR_wait4, child, 0, 0);
    system_call(__NR_exit, 0, 0, 0);
}
