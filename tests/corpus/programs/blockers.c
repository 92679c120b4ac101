/* Rank 0 does something outside MPI, while the others wait for it in a barrier. */
#include "corpus.h"

#include <fcntl.h>
#include <semaphore.h>
#include <sys/file.h>
#include <sys/wait.h>

#define BLOCKER(name) \
    static void name##_on_rank_0(void); \
    static void name(void) { \
        if (rank == 0) name##_on_rank_0(); \
        MPI_Barrier(WORLD); \
    } \
    static void name##_on_rank_0(void)

static void *log_for_ever(void *unused) {
    for (;; sleep_for(0.1)) printf("still running\n"), fflush(stdout);
    return unused;
}

static void *compute_quietly(void *unused) { return compute_for(quiet), unused; }

static void *sleep_quietly(void *unused) { return sleep_for(quiet), unused; }

static void lock_twice(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock), pthread_mutex_lock(&lock);
}

static void read_to_end(int file) {
    while (read(file, data, sizeof data) > 0) {}
}

static void await_child(void *(*body)(void *)) {
    pid_t child = fork();
    if (child == 0) die_with_parent(), body(NULL), _exit(0);
    waitpid(child, NULL, 0);
}

static void *stay_still(void *unused) { return lock_twice(), unused; }

BLOCKER(mutex) { start_thread(log_for_ever), lock_twice(); }

BLOCKER(own_pipe) {
    int ends[2];
    if (pipe(ends)) abort();
    read_to_end(ends[0]);
}

BLOCKER(still_child) { start_thread(log_for_ever), await_child(stay_still); }
BLOCKER(computing_child) { await_child(compute_quietly); }
BLOCKER(sleeping_child) { await_child(sleep_quietly); }
BLOCKER(computing_thread) { pthread_join(start_thread(compute_quietly), NULL); }
BLOCKER(sleeping_thread) { pthread_join(start_thread(sleep_quietly), NULL); }
BLOCKER(timer) { sleep_for(quiet); }
BLOCKER(fifo) { read_to_end(open("fifo", O_RDONLY)); }
BLOCKER(input) { getchar(); }

/* The lock's holder opens the FIFO once it has the lock. */
BLOCKER(file_lock) { open("fifo", O_RDONLY), flock(open("lock", O_RDONLY), LOCK_EX); }

BLOCKER(checkpoint) {
    int file = open("checkpoint", O_WRONLY | O_CREAT, 0600);
    for (double end = now() + quiet; now() < end; sleep_for(0.05))
        if (write(file, data, 1 << 16) < 0) abort();
}

/* The job's script begins to stage the file in once the FIFO has a reader. */
BLOCKER(staged_file) {
    open("fifo", O_RDONLY);
    while (access("staged", F_OK)) sleep_for(0.2);
}

/* The ranks write in turns, so that each waits while the other is at work. */
static void turns(void) {
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank) checkpoint_on_rank_0(), send_to(1 - rank, 0);
        else receive_from(1 - rank, 0);
    }
    sleep_for(quiet);
}

static sem_t rung;

static void ring(int signal) { (void)signal, sem_post(&rung); }

BLOCKER(alarm_clock) {
    sem_init(&rung, 0, 0), signal(SIGALRM, ring), alarm(quiet);
    while (sem_wait(&rung)) {}
}

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;

static void *doze_with_the_mutex(void *unused) {
    pthread_mutex_lock(&held), sem_post(&rung);
    for (double end = now() + quiet; now() < end;) sleep_for(0.1);
    return pthread_mutex_unlock(&held), unused;
}

BLOCKER(dozing_owner) {
    sem_init(&rung, 0, 0), start_thread(doze_with_the_mutex);
    sem_wait(&rung), pthread_mutex_lock(&held);
}

MAIN(SCENARIO(mutex), SCENARIO(own_pipe), SCENARIO(still_child), SCENARIO(computing_child),
     SCENARIO(sleeping_child), SCENARIO(computing_thread), SCENARIO(sleeping_thread), SCENARIO(timer),
     SCENARIO(fifo), SCENARIO(input), SCENARIO(file_lock), SCENARIO(checkpoint), SCENARIO(staged_file),
     SCENARIO(turns),
     SCENARIO(alarm_clock), SCENARIO(dozing_owner))
