/* Two ranks whose main threads wait for each other, beside threads that will release them or will not. */
#include "corpus.h"

static void *log_for_ever(void *unused) {
    for (;; sleep_for(0.1)) printf("step 4100, all is well\n"), fflush(stdout);
    return unused;
}

static void *spin_for_ever(void *unused) {
    for (;;) compute_steps(1000);
    return unused;
}

static void *compute_and_send(void *unused) { return compute_for(quiet), send_to(1, 0), unused; }

static void *sleep_and_send(void *unused) { return sleep_for(quiet), send_to(1, 0), unused; }

static void *run_and_send(void *unused) { return system("sleep $QUIET_SECONDS") ? unused : (send_to(1, 0), unused); }

/* Wakes as often as a logger does, but has called MPI. */
static void *doze_and_send(void *unused) {
    send_to(1, 1);
    for (double end = now() + quiet; now() < end;) sleep_for(0.1);
    return send_to(1, 0), unused;
}

/* Has never called MPI, and wakes as often as a logger does. */
static void *poll_and_send(void *unused) {
    for (puts("waiting for the input"), fflush(stdout); access("input", F_OK);) sleep_for(0.1);
    return send_to(1, 0), unused;
}

/* From outside, this one is a logger. */
static void *count_down_and_send(void *unused) {
    for (double end = now() + quiet; now() < end; sleep_for(0.1)) puts("not yet"), fflush(stdout);
    return send_to(1, 0), unused;
}

static void *count_down_and_call(void *callback) {
    for (double end = now() + quiet; now() < end; sleep_for(0.1)) puts("not yet"), fflush(stdout);
    return ((void *(*)(void *))callback)(NULL);
}

static void *send_now(void *unused) { return send_to(1, 0), unused; }

static void *read_status_and_send(void *unused) {
    for (int is_ready = 0; !is_ready; sleep_for(0.1)) {
        FILE *status = fopen("input", "a+");
        is_ready = fgetc(status) != EOF;
        fclose(status), puts("waiting for the input"), fflush(stdout);
    }
    return send_to(1, 0), unused;
}

static void *receive(void *unused) { return receive_from(1 - rank, 2), unused; }

static void exchange_beside(void *(*body)(void *)) {
    if (rank == 1) {
        receive_from(0, 0), send_to(0, 0);
        return;
    }
    pthread_t thread = start_thread(body);
    receive_from(1, 0);
    pthread_join(thread, NULL);
}

static void logger(void) { exchange_beside(log_for_ever); }
static void logger_that_may_call_mpi(void) { exchange_beside(log_for_ever); }
static void spinner(void) { exchange_beside(spin_for_ever); }
static void spinners_that_may_call_mpi(void) { start_thread(spin_for_ever), receive_from(1 - rank, 0); }
static void worker_computes(void) { exchange_beside(compute_and_send); }
static void worker_sleeps(void) { exchange_beside(sleep_and_send); }
static void worker_runs_a_command(void) { exchange_beside(run_and_send); }
static void worker_polls_for_a_file(void) { exchange_beside(poll_and_send); }
static void worker_reads_a_status_file(void) { exchange_beside(read_status_and_send); }
static void worker_counts_down(void) { exchange_beside(count_down_and_send); }
static void all_threads_receive(void) { exchange_beside(receive); }

static void worker_calls_back(void) {
    pthread_t thread;
    if (rank == 0) pthread_create(&thread, NULL, count_down_and_call, (void *)send_now);
    receive_from(1 - rank, 0);
    if (rank == 0) pthread_join(thread, NULL);
    else send_to(0, 0);
}

static void worker_dozes(void) {
    if (rank == 1) receive_from(0, 1);
    exchange_beside(doze_and_send);
}

static void main_thread_dozes(void) {
    pthread_t thread = start_thread(receive);
    for (double end = now() + quiet; now() < end;) sleep_for(0.1);
    send_to(1 - rank, 2);
    pthread_join(thread, NULL);
}

static volatile int result_is_ready;

static void *compute_result(void *unused) { return compute_for(quiet), result_is_ready = 1, unused; }

static void *count_down_to_result(void *unused) {
    for (double end = now() + quiet; now() < end; sleep_for(0.1)) puts("not yet"), fflush(stdout);
    return result_is_ready = 1, unused;
}

/* Only the main thread calls MPI. On rank 0 it polls until its worker has a result to send. */
static void poll_beside(void *(*worker)(void *)) {
    MPI_Request request;
    int done;
    MPI_Irecv(data, 1, MPI_INT, 1 - rank, 0, WORLD, &request);
    if (rank == 0) start_thread(worker);
    while (rank == 0 && !result_is_ready) MPI_Test(&request, &done, MPI_STATUS_IGNORE), sleep_for(0.01);
    if (rank == 0) send_to(1, 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) send_to(0, 0);
}

static void poller_has_a_worker(void) { poll_beside(compute_result); }
static void poller_awaits_a_flag(void) { poll_beside(count_down_to_result); }

static void openmp_master(void) {
#pragma omp parallel num_threads(2)
#pragma omp master
    receive_from(MPI_ANY_SOURCE, 0);
}

static void *read_and_send(void *unused) { return fgetc(fopen("fifo", "r")), send_to(1, 0), unused; }

static void worker_reads(void) { exchange_beside(read_and_send); }

MAIN(SCENARIO(logger), THREADED(logger_that_may_call_mpi), SCENARIO(spinner), THREADED(worker_computes),
     THREADED(worker_sleeps), THREADED(all_threads_receive), THREADED(worker_dozes), THREADED(main_thread_dozes),
     SCENARIO(poller_has_a_worker), SCENARIO(openmp_master), THREADED(spinners_that_may_call_mpi),
     THREADED(worker_reads), THREADED(worker_runs_a_command), THREADED(worker_polls_for_a_file),
     THREADED(worker_reads_a_status_file), THREADED(worker_counts_down), THREADED(worker_calls_back),
     SCENARIO(poller_awaits_a_flag))
