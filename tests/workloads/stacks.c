/* Prints its process ID, and stays in `innermost`: asleep, spinning, asleep above an array of computed size, or asleep in a signal's handler. */
#include <alloca.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
static const char *mode;
static volatile int calls;

/* Leaves old frames in the stack that `innermost` will have as its variables. */
KEEP static void litter(int depth) {
    if (depth) litter(depth - 1);
    calls++;
}

KEEP static void innermost(void) {
    char unused[2000];
    printf("%d\n", getpid()), fflush(stdout);
    while (!strcmp(mode, "spin")) calls++;
    calls += read(0, unused, 1);
}

KEEP static void innermost_with_array(size_t size) {
    char unused[size + 1];
    if (!size) return;
    printf("%d\n", getpid()), fflush(stdout);
    calls += read(0, unused, 1);
}

/* Leaves a direct call of `innermost_with_array` in the stack, below a later call through a pointer. */
KEEP static void earlier(void) {
    volatile char padding[8000];
    padding[0] = 0, innermost_with_array(0), calls += padding[0];
}

KEEP static void handler(int number) { innermost(), calls += number; }

KEEP static void middle(size_t size) {
    volatile char *room = alloca(size);
    litter(200);
    void (*volatile pointer)(size_t) = innermost_with_array;
    if (!strcmp(mode, "pointer")) earlier(), pointer(size / 4);
    else if (!strcmp(mode, "array")) innermost_with_array(size / 25);
    else if (strcmp(mode, "signal")) innermost();
    else signal(SIGUSR1, handler), raise(SIGUSR1);
    room[0] = 1;
}

int main(int count, char **words) {
    mode = words[count - 1];
    middle(100000);
    return calls == 0;
}
