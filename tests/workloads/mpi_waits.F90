! As mpi_waits.c, through the binding that -DMPIF, -DMODULE or -DF08 chooses.
#ifdef F08
#define HANDLE(kind) type(kind)
#define ERROR
#else
#define HANDLE(kind) integer
#define ERROR , code
#endif
#define ONE(index) data(index), 1, MPI_INTEGER
#define WORLD MPI_COMM_WORLD
program waits
#if defined(F08)
  use mpi_f08
#elif defined(MODULE)
  use mpi
#endif
  use iso_c_binding
  implicit none
#ifdef MPIF
  include 'mpif.h'
#endif
  interface
    subroutine usleep(micros) bind(c)
      import
      integer(c_int), value :: micros
    end subroutine
  end interface
  integer :: code, rank, scene = 0, which, indices(3), data(4) = 0, pids(3)
  logical :: found
  character(4096) :: directory
  HANDLE(MPI_Request) :: requests(3)
  HANDLE(MPI_Comm) :: turned, copy

  call get_command_argument(1, directory)
  call MPI_Init(code)
  call MPI_Comm_rank(WORLD, rank, code)
  data(1) = getpid()
  call MPI_Gather(ONE(1), pids, 1, MPI_INTEGER, 0, WORLD ERROR)
  if (rank == 0) print '(i0, 1x, i0, 1x, i0)', pids

  call expect('MPI_Recv all(Receive MPI_Recv WORLD 1 7 #1)')
  if (rank == 0) call MPI_Recv(ONE(1), 1, 7, WORLD, MPI_STATUS_IGNORE ERROR)
  call send_from(1, 7)
  call expect('MPI_Sendrecv all(Receive MPI_Sendrecv WORLD 1 7 #2)')
  if (rank == 0) call MPI_Sendrecv(ONE(1), MPI_PROC_NULL, 8, ONE(2), 1, 7, WORLD, MPI_STATUS_IGNORE ERROR)
  call send_from(1, 7)

  requests = MPI_REQUEST_NULL
  call expect('MPI_Waitany any(Receive MPI_Irecv WORLD 1 10 #1, Receive MPI_Recv_init WORLD 2 11 #1)')
  if (rank == 0) then
    call MPI_Irecv(ONE(1), 1, 10, WORLD, requests(1) ERROR)
    call MPI_Recv_init(ONE(2), 2, 11, WORLD, requests(2) ERROR)
    call MPI_Start(requests(2) ERROR)
    call MPI_Waitany(3, requests, which, MPI_STATUS_IGNORE ERROR)
  end if
  call send_from(2, 11)
  call expect('MPI_Waitsome any(Receive MPI_Irecv WORLD 1 10 #1, Receive MPI_Irecv WORLD 2 12 #1)')
  if (rank == 0) then
    call MPI_Irecv(ONE(3), 2, 12, WORLD, requests(3) ERROR)
    call MPI_Waitsome(3, requests, which, indices, MPI_STATUSES_IGNORE ERROR)
  end if
  call send_from(2, 12)
  call expect('MPI_Testany any(Receive MPI_Irecv WORLD 1 10 #1, Receive MPI_Recv_init WORLD 2 11 #2)')
  if (rank == 0) call MPI_Start(requests(2) ERROR)
  found = rank /= 0
  do while (.not. found)
    call MPI_Testany(3, requests, which, found, MPI_STATUS_IGNORE ERROR)
  end do
  call send_from(2, 11)
  call expect('MPI_Testsome any(Receive MPI_Irecv WORLD 1 10 #1, Receive MPI_Recv_init WORLD 2 11 #3)')
  if (rank == 0) call MPI_Start(requests(2) ERROR)
  which = rank
  do while (which == 0)
    call MPI_Testsome(3, requests, which, indices, MPI_STATUSES_IGNORE ERROR)
  end do
  call send_from(2, 11)
  call expect('MPI_Waitall all(Receive MPI_Irecv WORLD 1 10 #1)')
  if (rank == 0) call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE ERROR)
  if (rank == 0) call MPI_Request_free(requests(2) ERROR)
  call send_from(1, 10)

  call expect('MPI_Comm_split all(Collective MPI_Comm_split WORLD * * #2)')
  call MPI_Comm_split(WORLD, 0, mod(rank + 2, 3), turned ERROR)
  call MPI_Comm_set_name(turned, 'turned' ERROR)
  call expect('MPI_Bcast all(Collective MPI_Bcast turned 2 * #1)')
  call MPI_Bcast(ONE(1), 1, turned ERROR)
  call expect('MPI_Wait all(Collective MPI_Comm_idup turned * * #2)')
  call MPI_Comm_idup(turned, copy, requests(1) ERROR)
  call MPI_Wait(requests(1), MPI_STATUS_IGNORE ERROR)
  call MPI_Comm_free(turned ERROR)
  call expect('MPI_Probe all(Probe MPI_Probe 0,1,2 1 *)')
  if (rank == 0) call MPI_Probe(0, MPI_ANY_TAG, copy, MPI_STATUS_IGNORE ERROR)
  if (rank == 1) call MPI_Send(ONE(1), 2, 20, copy ERROR)
  if (rank == 0) call MPI_Recv(ONE(1), 0, 20, copy, MPI_STATUS_IGNORE ERROR)

  if (rank == 0) print '(a)', 'end'
  flush (6)
  call MPI_Finalize(code)

contains
  subroutine expect(account)
    character(*) :: account
    character(12) :: number
    logical :: exists
    scene = scene + 1
    write (number, '(i0)') scene
    if (rank == 0) print '(a)', account
    flush (6)
    exists = rank == 0
    do while (.not. exists)
      call usleep(1000)
      inquire (file=trim(directory)//'/'//trim(number), exist=exists)
    end do
  end subroutine

  subroutine send_from(sender, tag)
    integer :: sender, tag
    if (rank == sender) call MPI_Send(ONE(4), 0, tag, WORLD ERROR)
  end subroutine
end program
