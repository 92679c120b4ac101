! Calls the serial library of stub_mpi.h, and waits for a line in MPI_Recv.
program serial
    implicit none
    integer :: error = -1, buffer, status(8)
    call MPI_Init(error)
    call MPI_Recv(buffer, 1, 0, 0, 0, 0, status, error)
    if (error /= 0) error stop 'MPI_Recv failed'
    call MPI_Finalize(error)
end program
