/* One thread waits in epoll_wait, which any stop would interrupt, and another spins. At the end of its input
 * the program fails if the wait was ever interrupted. */
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>

static void *spin(void *unused) {
    for (volatile int turns = 0;; turns = 1) (void)turns;
    return unused;
}

int main(void) {
    pthread_t thread;
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    epoll_ctl(set, EPOLL_CTL_ADD, 0, &event);
    pthread_create(&thread, NULL, spin, NULL);
    puts("ready"), fflush(stdout);
    return epoll_wait(set, &event, 1, -1) != 1;
}
