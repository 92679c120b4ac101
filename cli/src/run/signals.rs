//! Safe wrappers of libc's signal calls. They take numbers, so that real-time signals are covered.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::time::Duration;

use rustix::process::Pid;

/// Every signal number.
pub fn all() -> impl Iterator<Item = c_int> {
    1..=libc::SIGRTMAX()
}

/// The kernel's `sigaction`: handler, flags, restorer and mask. libc's calls refuse the two signals
/// that it keeps for threads, whose dispositions are inherited like any other.
type Action = [usize; 4];
const MASK_BYTES: usize = 8;

pub fn is_ignored(signal: c_int) -> bool {
    let mut action = Action::default();
    // SAFETY: the call only fills `action`, which has the kernel's size.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, null::<Action>(), &raw mut action, MASK_BYTES) };
    action[0] == libc::SIG_IGN
}

/// Ignores a signal, or gives it its default action.
pub fn set_ignored(signal: c_int, ignored: bool) {
    let action: Action = [if ignored { libc::SIG_IGN } else { libc::SIG_DFL }, 0, 0, 0];
    // SAFETY: `action` has the kernel's size, and neither disposition runs any code.
    unsafe {
        libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, null_mut::<Action>(), MASK_BYTES)
    };
}

pub fn send(process: Pid, signal: c_int) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(process.as_raw_pid(), signal) };
}

#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl FromIterator<c_int> for SignalSet {
    fn from_iter<I: IntoIterator<Item = c_int>>(signals: I) -> Self {
        // SAFETY: on Linux, zero is the empty set.
        let mut set = unsafe { zeroed() };
        for signal in signals {
            // SAFETY: the set is valid, and a bad number is refused.
            unsafe { libc::sigaddset(&raw mut set, signal) };
        }
        Self(set)
    }
}

impl SignalSet {
    /// The calling thread's mask.
    pub fn blocked() -> Self {
        let mut mask = Self::from_iter([]);
        // SAFETY: the call only fills the set.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, null(), &raw mut mask.0) };
        mask
    }

    /// Makes this the mask of the calling thread, and of the threads that it then starts.
    pub fn block_only(&self) {
        // SAFETY: the set is valid.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.0, null_mut()) };
    }

    /// Takes one of these signals, which must be blocked, if it comes in time.
    pub fn take(&self, within: Duration) -> Option<c_int> {
        let limit = libc::timespec {
            tv_sec: within.as_secs().try_into().ok()?,
            tv_nsec: within.subsec_nanos().into(),
        };
        // SAFETY: the set and the time are valid, and the details may be null.
        let signal = unsafe { libc::sigtimedwait(&raw const self.0, null_mut(), &raw const limit) };
        (signal > 0).then_some(signal)
    }
}
