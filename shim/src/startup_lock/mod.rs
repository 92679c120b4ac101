//! The node's GPU start-up lock: a `flock` that a program takes through `shim/include/gputally.h`.
//!
//! The shim waits here because the program has asked it to. `flock` has no time
//! limit short of a signal or a thread, so a waiter tries again and again.

mod file;

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use gputally_abi::codes::State;

use self::file::LockFile;
use crate::clock::Clock;
use crate::os::libc;
use crate::os::syscall::{self, Errno, call, input};
use crate::text::Message;
use crate::thread::{CallId, Thread};
use crate::{process, settings};

const BUSY: Errno = Errno(11);
const INVALID: Errno = Errno(22);
const UNAVAILABLE: Errno = Errno(38);
const TIMED_OUT: Errno = Errno(110);

const FIRST_PAUSE_NANOS: u64 = 200_000;
const MAX_PAUSE_NANOS: u64 = 10_000_000;

/// The process and thread that hold the lock or are trying it, or 0. Only they touch the next three.
static OWNER: AtomicU64 = AtomicU64::new(0);
/// Locks that the owner has not undone.
static DEPTH: AtomicU32 = AtomicU32::new(0);
/// The open file's descriptor, or 0.
static DESCRIPTOR: AtomicUsize = AtomicUsize::new(0);
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Gives 0 once the calling thread holds the lock, or else an `errno` value.
#[unsafe(no_mangle)]
extern "C" fn gputally_startup_lock(seconds: f64) -> c_int {
    let outcome = if settings::is_privileged() {
        Err(UNAVAILABLE)
    } else if seconds >= 0.0 {
        gputally_startup_waiting(1);
        // The conversion saturates, so infinity is several centuries.
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
        let outcome = libc::unnoticed(|| wait((seconds * 1e9) as u64));
        gputally_startup_waiting(0);
        outcome
    } else {
        Err(INVALID)
    };
    outcome.map_or_else(|Errno(code)| c_int::try_from(code).unwrap_or(c_int::MAX), |()| 0)
}

/// Undoes one lock of the calling thread's, if it has any.
#[unsafe(no_mangle)]
extern "C" fn gputally_startup_unlock() {
    if OWNER.load(Relaxed) == caller() && DEPTH.fetch_sub(1, Relaxed) == 1 {
        // Closing alone would leave it to any child that ran no fork handlers.
        take_file().inspect(LockFile::unlock);
        OWNER.store(0, Release);
    }
}

/// Begins or ends a wait. Python waits in slices, to hear of signals, and makes them one wait by this.
#[unsafe(no_mangle)]
extern "C" fn gputally_startup_waiting(begins: c_int) {
    match Thread::current() {
        Some(thread) if begins != 0 => {
            thread.enter(CallId::STARTUP_LOCK, || (State::StartupLock, "gputally_startup_lock"));
        }
        Some(thread) => thread.leave(true),
        None => {}
    }
}

fn wait(nanos: u64) -> Result<(), Errno> {
    static HANDLES_FORKS: AtomicBool = AtomicBool::new(false);
    if !HANDLES_FORKS.load(Acquire) {
        // Threads that race register it twice, which is harmless.
        HANDLES_FORKS.store(process::in_each_child(forget), Release);
    }
    let deadline = Clock::SystemCall.nanos().saturating_add(nanos);
    let mut pause = FIRST_PAUSE_NANOS;
    loop {
        match attempt() {
            Err(BUSY) => {}
            Err(error) => {
                settings::debug(Message::new().and("no start-up lock, errno ").and_number(error.0 as u64));
                return Err(error);
            }
            Ok(()) => return Ok(()),
        }
        let left = deadline.saturating_sub(Clock::SystemCall.nanos());
        if left == 0 {
            return Err(TIMED_OUT);
        }
        // SAFETY: that is a `struct timespec`.
        let _ = unsafe { call(syscall::NANOSLEEP, [input(&[0, pause.min(left)])]) };
        pause = pause.saturating_mul(2).min(MAX_PAUSE_NANOS);
    }
}

/// Opens the file afresh, so that waiters follow it if it is replaced, and keep nothing open meanwhile.
fn attempt() -> Result<(), Errno> {
    let (caller, owner) = (caller(), OWNER.load(Relaxed));
    if owner == caller {
        DEPTH.fetch_add(1, Relaxed);
        return Ok(());
    }
    // An owner in another process is the parent of a child that ran no fork handlers.
    if owner >> 32 == caller >> 32 || OWNER.compare_exchange(owner, caller, Acquire, Relaxed).is_err() {
        return Err(BUSY);
    }
    drop(take_file());
    DEPTH.store(1, Relaxed);
    let outcome = LockFile::open().and_then(|file| {
        IDENTITY.iter().zip(file.identity).for_each(|(place, word)| place.store(word, Relaxed));
        DESCRIPTOR.store(file.descriptor.number(), Release);
        let outcome = file.try_lock();
        file.descriptor.abandon();
        outcome
    });
    if outcome.is_err() {
        forget();
    }
    outcome
}

/// Closes the file and frees the lock. A child does so too: it shares its parent's open file, and would keep the lock after the parent's death.
extern "C" fn forget() {
    drop(take_file());
    OWNER.store(0, Release);
}

fn take_file() -> Option<LockFile> {
    let number = Some(DESCRIPTOR.swap(0, Acquire)).filter(|&number| number != 0)?;
    LockFile::reclaim(number, IDENTITY.each_ref().map(|word| word.load(Relaxed)))
}

fn caller() -> u64 {
    u64::from(syscall::process_id()) << 32 | u64::from(syscall::thread_id())
}
