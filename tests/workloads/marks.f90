! Uses all of the Fortran module, with the serial MPI library.
program marks
  use gputally
  use, intrinsic :: iso_c_binding, only: c_int
  implicit none
  interface
    integer(c_int) function barrier(comm) bind(c, name="MPI_Barrier")
      import
      integer(c_int), value :: comm
    end function
  end interface
  character(len=40) :: padded = "inner"
  type(gputally_totals) :: totals
  integer :: round, measured

  call gputally_region_begin("outer")
  do round = 1, 3
    call gputally_region_begin(padded)
    if (barrier(0) /= 0) stop 1
    call gputally_region_end("inner")
  end do
  if (barrier(0) /= 0) stop 1
  call gputally_thread_observe()
  if (barrier(0) /= 0) stop 1
  call gputally_region_end("outer")
  measured = merge(1, 0, gputally_read_totals(totals))
  print '(4(a, i0), a)', '{"measured":', measured, ',"size":', totals%size, ',"lanes":', totals%lanes, &
    ',"mpiCalls":', totals%mpi_calls, '}'
end program
