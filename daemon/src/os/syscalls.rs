//! The system calls for which no crate that the daemon uses has a safe form.

#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use gputally_model::process_facts::ExitStatus;

/// The option of a Unix socket that gives its peer's pidfd.
const SO_PEERPIDFD: libc::c_int = 77;

/// The exit status of a process that has been reaped. Linux keeps it from 6.15 on.
pub(super) fn reaped_status(pidfd: impl AsFd) -> Option<ExitStatus> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: the structure holds only numbers.
    let mut info: libc::pidfd_info = unsafe { zeroed() };
    info.mask = wanted;
    // SAFETY: the request carries the structure's size, and the kernel writes no more than that.
    let result = unsafe { libc::ioctl(pidfd.as_fd().as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
    (result == 0 && info.mask & wanted != 0).then(|| ExitStatus::from_wait_status(info.exit_code))
}

/// A pidfd for the process that connected. From Linux 6.16 on, that process may have been reaped.
pub(crate) fn peer_pidfd(socket: impl AsFd) -> Option<OwnedFd> {
    let (mut pidfd, mut size): (libc::c_int, libc::socklen_t) = (-1, 4);
    let (socket, value) = (socket.as_fd().as_raw_fd(), (&raw mut pidfd).cast());
    // SAFETY: `size` is that of `pidfd`, which the call fills.
    let result = unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_PEERPIDFD, value, &raw mut size) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (result == 0 && pidfd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) })
}

/// The CPU time of all of a process's threads, living or ended. Anyone may ask, and the call never blocks.
pub(super) fn process_cpu_time(pid: libc::pid_t) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only fills its last argument.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &raw mut clock) == 0 && libc::clock_gettime(clock, &raw mut time) == 0
    };
    is_read.then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

/// Whether this process has had a `SIGCONT` since the last call. All threads must have the signal blocked.
pub(crate) fn take_sigcont() -> bool {
    // SAFETY: on Linux, zero is the empty set and no time. The signal's details may be null.
    unsafe {
        let (mut set, limit) = (zeroed(), zeroed());
        libc::sigaddset(&raw mut set, libc::SIGCONT);
        libc::sigtimedwait(&raw const set, std::ptr::null_mut(), &raw const limit) > 0
    }
}
