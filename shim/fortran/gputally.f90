! Marks regions of a program for gputally, reads its own totals, and takes the GPU start-up lock.
!
! Compile this file with your project; it is Fortran 2003. There is no gputally library to link: each
! procedure finds the shim when it is first called, and does nothing where there is none. Before
! glibc 2.34, add -ldl. Any thread may call any procedure.
!
! SPDX-License-Identifier: MIT OR Apache-2.0
module gputally
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: gputally_totals
  public :: gputally_region_begin, gputally_region_end, gputally_thread_observe, gputally_read_totals
  public :: gputally_startup_lock, gputally_startup_unlock

  ! A process's host time so far. The fields are those of gputally.h.
  type, bind(c) :: gputally_totals
    integer(c_int64_t) :: size = 0
    real(c_double) :: elapsed_seconds = 0, useful_seconds = 0, mpi_seconds = 0
    real(c_double) :: gpu_runtime_seconds = 0, openmp_seconds = 0
    integer(c_int64_t) :: lanes = 0, mpi_calls = 0, gpu_runtime_calls = 0
  end type
  integer(c_int64_t), parameter :: totals_size = 72

  ! Each holds a function's address in one word, so that threads that race all store the same.
  integer(c_intptr_t), parameter :: unsought = 0, absent = 1
  integer(c_intptr_t), volatile, save :: cache(6) = unsought

  interface
    type(c_funptr) function dlsym(handle, name) bind(c, name="dlsym")
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: name(*)
    end function
    type(c_ptr) function dlerror() bind(c, name="dlerror")
      import
    end function
  end interface

  abstract interface
    subroutine takes_name(name) bind(c)
      import
      character(kind=c_char), intent(in) :: name(*)
    end subroutine
    subroutine takes_nothing() bind(c)
    end subroutine
    integer(c_int) function takes_totals(totals) bind(c)
      import
      type(gputally_totals), intent(inout) :: totals
    end function
    integer(c_int) function takes_seconds(seconds) bind(c)
      import
      real(c_double), value :: seconds
    end function
  end interface

contains

  ! Begins the region of that name for the whole process. Trailing blanks are no part of a name.
  recursive subroutine gputally_region_begin(name)
    character(len=*), intent(in) :: name
    call mark(1, "gputally_region_begin", name)
  end subroutine

  ! Ends one begin of that name, made on any thread.
  recursive subroutine gputally_region_end(name)
    character(len=*), intent(in) :: name
    call mark(2, "gputally_region_end", name)
  end subroutine

  ! Leaves the calling thread's runtime calls out of the host figures from now on.
  recursive subroutine gputally_thread_observe()
    call invoke(3, "gputally_thread_observe")
  end subroutine

  ! Fills in totals and is true, or zeroes them and is false if the process is not being measured.
  recursive logical function gputally_read_totals(totals) result(is_measured)
    type(gputally_totals), intent(out) :: totals
    procedure(takes_totals), pointer :: fill
    type(c_funptr) :: address
    is_measured = found(4, "gputally_read_totals", address)
    if (.not. is_measured) return
    call c_f_procpointer(address, fill)
    totals%size = totals_size
    is_measured = fill(totals) /= 0
    if (.not. is_measured) totals%size = 0
  end function

  ! Waits up to that many seconds for the node's GPU start-up lock, and is true if this thread now holds it.
  recursive logical function gputally_startup_lock(seconds) result(is_held)
    real(c_double), intent(in) :: seconds
    procedure(takes_seconds), pointer :: take
    type(c_funptr) :: address
    is_held = found(5, "gputally_startup_lock", address)
    if (.not. is_held) return
    call c_f_procpointer(address, take)
    is_held = take(seconds) == 0
  end function

  ! Undoes one lock of the calling thread's, if it has any.
  recursive subroutine gputally_startup_unlock()
    call invoke(6, "gputally_startup_unlock")
  end subroutine

  recursive subroutine invoke(place, symbol)
    integer, intent(in) :: place
    character(len=*), intent(in) :: symbol
    procedure(takes_nothing), pointer :: action
    type(c_funptr) :: address
    if (.not. found(place, symbol, address)) return
    call c_f_procpointer(address, action)
    call action()
  end subroutine

  recursive subroutine mark(place, symbol, name)
    integer, intent(in) :: place
    character(len=*), intent(in) :: symbol, name
    procedure(takes_name), pointer :: edge
    type(c_funptr) :: address
    if (.not. found(place, symbol, address)) return
    call c_f_procpointer(address, edge)
    call edge(name(:len_trim(name)) // c_null_char)
  end subroutine

  recursive logical function found(place, symbol, address) result(is_there)
    integer, intent(in) :: place
    character(len=*), intent(in) :: symbol
    type(c_funptr), intent(out) :: address
    integer(c_intptr_t) :: word
    type(c_ptr) :: message
    word = cache(place)
    if (word == unsought) then
      word = transfer(dlsym(c_null_ptr, symbol // c_null_char), word)
      if (word == 0) then
        message = dlerror()
        word = absent
      end if
      cache(place) = word
    end if
    address = transfer(word, c_null_funptr)
    is_there = word /= absent
  end function

end module
