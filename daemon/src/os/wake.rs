//! Descriptors to wait on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gputally_model::process_facts::ExitStatus;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::PidfdFlags;

use super::process::{Pid, ProcessInfo, ProcessKey, Stat};
use super::syscalls::reaped_status;

/// Wakes a thread that polls it.
pub(crate) struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Whether the waker has been woken since this was last asked.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// How a process's exit will be seen.
pub(crate) enum ExitWatch {
    /// A pidfd, which becomes readable.
    Pidfd(OwnedFd),
    /// The kernel gives no pidfd, so it must be asked again and again.
    Polled,
    /// The process is gone already.
    Gone,
}

impl ExitWatch {
    /// Call this before reading who the process is, so that both are of one process.
    pub fn open(pid: Pid) -> Self {
        match pid.for_kernel().map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty())) {
            Some(Ok(pidfd)) => Self::Pidfd(pidfd),
            Some(Err(Errno::SRCH)) | None => Self::Gone,
            Some(Err(_)) => Self::Polled,
        }
    }

    /// The status of a process that has exited, if the kernel gives it now.
    pub fn exit_status(&self, process: ProcessKey) -> Option<ExitStatus> {
        let reaped = || if let Self::Pidfd(pidfd) = self { reaped_status(pidfd) } else { None };
        // The process can be reaped between the first two.
        reaped().or_else(|| process.unreaped_status()).or_else(reaped)
    }

    pub fn has_exited(&self, process: &ProcessInfo) -> bool {
        match self {
            Self::Pidfd(pidfd) => {
                let mut polled = [PollFd::new(pidfd, PollFlags::IN)];
                rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(1)
            }
            Self::Polled => match Stat::of(process.pid) {
                Some(stat) => stat.is_over() || stat.start_time != process.start_time,
                None => {
                    process.pid.for_kernel().map(rustix::process::test_kill_process) == Some(Err(Errno::SRCH))
                }
            },
            Self::Gone => true,
        }
    }
}

/// Whether the kernel gives the exit status of a process that its parent has reaped. Runs `quick` to find out.
pub fn kernel_keeps_exit_statuses(quick: &mut std::process::Command) -> io::Result<bool> {
    let mut child = quick.spawn()?;
    let watch = ExitWatch::open(Pid(child.id()));
    child.wait()?;
    Ok(matches!(watch, ExitWatch::Pidfd(pidfd) if reaped_status(&pidfd).is_some()))
}

/// The limit on open files.
pub(crate) fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}
