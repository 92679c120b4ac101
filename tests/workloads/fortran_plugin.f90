! A library that a C program loads once MPI is running.
subroutine meet() bind(c)
    use mpi_f08
    implicit none
    call MPI_Barrier(MPI_COMM_WORLD)
    call meet_again
end subroutine

subroutine meet_again
    use mpi
    implicit none
    integer :: error
    call MPI_Barrier(MPI_COMM_WORLD, error)
    if (error /= MPI_SUCCESS) error stop 'the barrier failed'
end subroutine
