! Prints whether it got the start-up lock with a valid time limit, and with an invalid one.
program startup_lock
  use gputally
  implicit none
  logical :: valid, invalid
  valid = gputally_startup_lock(1d0)
  call gputally_startup_unlock()
  invalid = gputally_startup_lock(-1d0)
  print '(2l1)', valid, invalid
end program
