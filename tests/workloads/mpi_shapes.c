/* Rank 0 works three times as long as the others, in a program that starts and ends MPI as its arguments say. */
#include <mpi.h>
#include <string.h>
#include <unistd.h>

static void uneven(MPI_Comm communicator) {
    int rank;
    MPI_Comm_rank(communicator, &rank);
    for (int step = 0; step < 5; step++) usleep(rank ? 50000 : 150000), MPI_Barrier(communicator);
}

static void with_two_more(char *program) {
    MPI_Comm other, all;
    MPI_Comm_get_parent(&other);
    int is_child = other != MPI_COMM_NULL;
    char *steps[] = {"init", "spawn", "finalize", NULL};
    if (!is_child) MPI_Comm_spawn(program, steps, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(other, is_child, &all);
    uneven(all);
    MPI_Comm_free(&all), MPI_Comm_disconnect(&other);
}

int main(int count, char **steps) {
    for (int at = 1; at < count; at++) {
        if (!strcmp(steps[at], "init")) MPI_Init(NULL, NULL);
        if (!strcmp(steps[at], "finalize")) MPI_Finalize();
        if (!strcmp(steps[at], "world")) uneven(MPI_COMM_WORLD);
        if (!strcmp(steps[at], "spawn")) with_two_more(steps[0]);
        if (!strcmp(steps[at], "sleep")) sleep(3);
#if MPI_VERSION >= 4
        static MPI_Session session;
        if (!strcmp(steps[at], "open")) MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        if (!strcmp(steps[at], "close")) MPI_Session_finalize(&session);
        if (!strcmp(steps[at], "work")) {
            MPI_Group group;
            MPI_Comm communicator;
            MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
            MPI_Comm_create_from_group(group, "shapes", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &communicator);
            uneven(communicator);
            MPI_Comm_free(&communicator), MPI_Group_free(&group);
        }
#endif
    }
    return 0;
}
