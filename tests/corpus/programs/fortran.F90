! Rank 0 waits for a message from each of ranks 1 and 2, which then enter a barrier. Rank 2 sends its message
! late ("late"), or with a tag that nobody receives ("tag"). -DHEADER, -DMODULE or -DF08 chooses the binding.
program gather
#if defined(F08)
  use mpi_f08
#elif defined(MODULE)
  use mpi
#endif
  implicit none
#if defined(HEADER)
  include 'mpif.h'
#endif
#if defined(F08)
  type(MPI_Comm) :: copy
  type(MPI_Request) :: requests(2)
#else
  integer :: copy, requests(2)
#endif
  integer :: rank, error, first, second, tag
  integer(8) :: ticks, rate
  real :: quiet
  character(16) :: scenario, text

  call get_command_argument(1, scenario)
  call get_environment_variable('QUIET_SECONDS', text)
  read (text, *) quiet
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
  call system_clock(ticks, rate)
  print '(a, f0.6, a)', '{"progress": ', dble(ticks) / rate, '}'
  flush (6)

  if (rank == 0) then
    call MPI_Irecv(first, 1, MPI_INTEGER, 1, 11, copy, requests(1), error)
    call MPI_Irecv(second, 1, MPI_INTEGER, 2, 11, copy, requests(2), error)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error) ! @waitall
  else
    tag = merge(12, 11, rank == 2 .and. scenario == 'tag')
    if (rank == 2 .and. scenario == 'late') call sleep(ceiling(quiet))
    call MPI_Send(rank, 1, MPI_INTEGER, 0, tag, copy, error)
  end if
  call MPI_Barrier(copy, error)
  call MPI_Finalize(error)
end program
