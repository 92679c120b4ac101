! Prints its process ID, and stays in `innermost`, reading or spinning.
module solver
  integer, volatile :: calls = 0
contains
  subroutine innermost(spins)
    logical :: spins
    print '(i0)', getpid()
    flush (6)
    do while (spins)
      calls = 1
    end do
    read *, calls
  end subroutine

  subroutine middle(spins)
    logical :: spins
    call innermost(spins)
    calls = 2
  end subroutine
end module

program stacks
  use solver
  character(8) :: mode
  call get_command_argument(1, mode)
  call middle(mode == 'spin')
  calls = 3
end program
