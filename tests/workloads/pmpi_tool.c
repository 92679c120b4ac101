/* Another profiling tool, as Darshan is: it counts barriers through the PMPI interface. */
#include <mpi.h>
#include <stdio.h>

static int barriers;

int MPI_Barrier(MPI_Comm comm) {
    barriers++;
    return PMPI_Barrier(comm);
}

int MPI_Finalize(void) {
    printf("{\"toolBarriers\": %d}\n", barriers);
    return PMPI_Finalize();
}
