// MPI calls that an error handler leaves by an exception or by longjmp.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include "corpus.h"

#include <csetjmp>
#include <stdexcept>

static std::jmp_buf recovery;
static MPI_Comm failed;

static void throw_error(MPI_Comm *, int *, ...) { throw std::runtime_error("an MPI call failed"); }
static void jump_back(MPI_Comm *, int *, ...) { std::longjmp(recovery, 1); }

static void fail_with(MPI_Comm_errhandler_function *function) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(function, &handler);
    MPI_Comm_dup(WORLD, &failed);
    MPI_Comm_set_errhandler(failed, handler);
    MPI_Recv(data, -1, MPI_INT, (rank + 1) % ranks, 0, failed, MPI_STATUS_IGNORE);
    abort();
}

static void catch_one() {
    try {
        fail_with(throw_error);
    } catch (const std::runtime_error &) {
    }
}

static void work() {
    for (int step = 0; step < 10 * quiet; step++) compute_for(0.1), MPI_Barrier(WORLD);
}

static void exception_then_work() { catch_one(), work(); }

static void longjmp_then_work() {
    if (!setjmp(recovery)) fail_with(jump_back);
    work();
}

// No later call closes the one that was left.
static void exception_then_silence() { catch_one(), compute_for(quiet); }

static void exception_then_deadlock() {
    catch_one();
    MPI_Ssend(data, 1, MPI_INT, 1 - rank, 0, WORLD); // @ssend
}

// The call that was left may have posted its receive.
static void exception_then_hang() {
    catch_one();
    MPI_Ssend(data, 1, MPI_INT, 1 - rank, 0, failed);
}

MAIN(SCENARIO(exception_then_work), SCENARIO(longjmp_then_work), SCENARIO(exception_then_silence),
     SCENARIO(exception_then_deadlock), SCENARIO(exception_then_hang))
