/* With -DOPTIONS, AddressSanitizer's default options. With -DMAIN, a program that leaks, which by default is an error. */
#include <stdio.h>
#include <stdlib.h>

#ifdef OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=0"; }
#endif

#ifdef MAIN
int main(void) {
    for (int i = 0; i < 9; i++) {
        void *volatile leaked = malloc(99);
        (void)leaked;
    }
    puts("result 42");
    return 7;
}
#endif
