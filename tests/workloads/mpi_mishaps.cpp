// One rank that does what argv[1] names. All but "errors" first print the PID and wait for a line.
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <dlfcn.h>
#include <mpi.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

static int value;

static void pause_after(const std::string &line) {
    puts(line.c_str());
    fflush(stdout);
    while (getchar() > '\n') {
    }
}

static void show(int code) {
    MPI_Error_class(code, &code);
    printf("%d\n", code);
}

static void errors() {
    MPI_Comm world = MPI_COMM_WORLD, null = MPI_COMM_NULL, made;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status;
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    // The second round takes the paths for calls that were made before.
    for (int round = 0; round < 2; round++) {
        show(MPI_Send(&value, 1, MPI_INT, 0, 0, null));
        show(MPI_Send(&value, 1, MPI_INT, INT_MAX, 0, world));
        show(MPI_Send(&value, 1, MPI_INT, 0, -7, world));
        show(MPI_Recv(&value, -1, MPI_INT, 0, 0, world, &status));
        show(MPI_Irecv(&value, 1, MPI_INT, -99, 0, world, &request));
        show(MPI_Waitall(0, nullptr, &status));
#ifndef MPI_ABI_VERSION
        // MPICH's library for the standard ABI itself crashes on these.
        show(MPI_Wait(nullptr, &status));
        show(MPI_Waitall(-1, &request, &status));
        show(MPI_Waitany(1, nullptr, &value, &status));
        show(MPI_Cancel(nullptr));
#endif
#ifdef OPEN_MPI
        // MPICH itself crashes on this.
        show(MPI_Waitany(INT_MAX, nullptr, &value, &status));
#endif
        show(MPI_Test(&(request = MPI_REQUEST_NULL), nullptr, &status));
        show(MPI_Start(&request));
        show(MPI_Request_free(&request));
        show(MPI_Comm_free(&null));
        show(MPI_Comm_free(&world));
        show(MPI_Comm_dup(null, &made));
        show(MPI_Comm_set_name(null, "none"));
        show(MPI_Comm_split(world, MPI_UNDEFINED, 0, &made));
    }
    show(MPI_Bcast(&value, 1, MPI_INT, 5, world));
}

static void raise_error(MPI_Comm *, int *, ...) { throw std::runtime_error("caught"); }

static void exception() {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(raise_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    for (int round = 0; round < 2; round++) {
        try {
            MPI_Recv(&value, -1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        } catch (std::exception &error) {
            pause_after(error.what());
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    pause_after("went on");
}

int main(int, char **argv) {
    std::string what = argv[1];
    MPI_Init(nullptr, nullptr);
    if (what == "errors") return errors(), MPI_Finalize();
    pause_after(std::to_string(getpid()));
    if (what == "exception") exception();
    if (what == "abort") MPI_Abort(MPI_COMM_WORLD, 300);
    if (what == "exit") exit(3);
    if (what == "_exit") _exit(4);
    if (what == "quick_exit") quick_exit(5);
    if (what == "killed") alarm(1), MPI_Recv(&value, 1, MPI_INT, 0, 6, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (what == "second") dlopen(argv[2], RTLD_NOW);
    if (what == "failure") MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), MPI_Bcast(&value, 1, MPI_INT, 5, MPI_COMM_WORLD);
#ifdef BYPASS
    PMPI_Barrier(MPI_COMM_WORLD);
#endif
    MPI_Finalize();
    return 256 + 2;
}
