/* A serial MPI library, like those that solvers ship for builds without MPI. It has no PMPI_* names. */
int MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
int MPI_Session_init(int info, int handler, int *session);

/* Gives 0 at once. */
int MPI_Barrier(int comm);

/* Blocks until standard input has a line, or ends. */
int MPI_Recv(void *buffer, int count, int type, int source, int tag, int comm, void *status);

/* Calls back from inside a call, as error handlers and reduction operations do. */
int MPI_Start(void (*callback)(void));

/* Gives the value of -DANSWER, so that two builds of the library can be told apart. */
int MPI_Cancel(void *request);

/* Fortran's, which call C's as MPICH's do. After MPI_Init, the first takes half a second more. */
void mpi_init_(int *error);
void mpi_finalize_(int *error);
void mpi_recv_(void *buffer, int *count, int *type, int *source, int *tag, int *comm, void *status, int *error);
void mpi_recv_f08ts_(void **descriptor, int *count, int *type, int *source, int *tag, int *comm, void *status, int *error);
