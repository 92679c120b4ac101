//! The thread that does an adapter's slow work, such as emptying a vendor library's buffers, so that
//! the job's threads never do.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::clock::Clock;
use crate::os::libc;
use crate::os::syscall::{self, call, input, output};
use crate::thread::Thread;

/// How often it wakes: device time reaches a daemon this much later.
const PERIOD_NANOS: u64 = 200_000_000;
/// How long a job that is exiting, or starting a profiler, waits for the last round.
const TIMEOUT_NANOS: u64 = 3_000_000_000;

const WOKEN: u32 = 1;
const STOPPING: u32 = 2;
const STOPPED: u32 = 4;
const STARTED: u32 = 8;

/// Zeroed, it is a worker that has not been started.
pub struct Worker {
    state: AtomicU32,
    /// When all who wait for the last round give up, or 0 until it is asked for.
    deadline: AtomicU64,
}

impl Worker {
    /// Runs `body` on a detached thread that takes no signal and whose own calls are not measured.
    pub fn start<T: Sync>(
        &self,
        context: &'static T,
        body: extern "C" fn(&'static T) -> *mut c_void,
    ) -> bool {
        const SET_MASK: usize = 2;
        // This leaves out the C library's own signals: `setuid` hangs while a thread blocks them.
        let (mut all, mut before) = ([0; 16], 0_u64);
        libc::sigfillset(&mut all);
        let mut thread = 0;
        // SAFETY: the masks have at least the kernel's size and the first is restored at once; the body's
        // argument is a pointer that lasts.
        unsafe {
            let _ = call(syscall::SIGPROCMASK, [SET_MASK, input(&all), output(&mut before), 8]);
            let failed = libc::pthread_create(
                &mut thread,
                ptr::null(),
                body as *const c_void,
                ptr::from_ref(context).cast(),
            );
            let _ = call(syscall::SIGPROCMASK, [SET_MASK, input(&before), 0, 8]);
            if failed != 0 {
                return false;
            }
            libc::pthread_detach(thread);
        }
        self.signal(STARTED);
        true
    }

    /// The thread's body: calls `round` every period and after each wake-up, and with `true` at the end.
    pub fn run(&self, mut round: impl FnMut(bool)) {
        const SET_NAME: usize = 15;
        // SAFETY: the name is a C string.
        let _ = unsafe { call(syscall::PRCTL, [SET_NAME, input(c"gputally")]) };
        Thread::observe();
        while self.state.fetch_and(!WOKEN, AcqRel) & STOPPING == 0 {
            round(false);
            sleep(&self.state, self.state.load(Acquire) & STARTED, PERIOD_NANOS);
        }
        round(true);
        self.signal(STOPPED);
    }

    /// Asks for a round now.
    pub fn wake(&self) {
        self.signal(WOKEN);
    }

    /// Asks for the last round, and waits for it unless there is no thread or the vendor's library hangs.
    pub fn stop(&self, clock: Clock) {
        self.signal(STOPPING);
        let fresh = clock.nanos().saturating_add(TIMEOUT_NANOS);
        let deadline = self.deadline.compare_exchange(0, fresh, AcqRel, Acquire).err().unwrap_or(fresh);
        loop {
            let (state, left) = (self.state.load(Acquire), deadline.saturating_sub(clock.nanos()));
            if state & (STARTED | STOPPED) != STARTED || left == 0 {
                return;
            }
            sleep(&self.state, state, left);
        }
    }

    fn signal(&self, bit: u32) {
        const WAKE_PRIVATE: usize = 129;
        self.state.fetch_or(bit, AcqRel);
        // SAFETY: the word is ours.
        let _ = unsafe { call(syscall::FUTEX, [input(&self.state), WAKE_PRIVATE, i32::MAX as usize]) };
    }
}

/// Keeps threads out of each other's rare, slow steps. One that times out goes ahead all the same.
pub struct BoundedLock(AtomicU32);

impl BoundedLock {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn run<T>(&self, step: impl FnOnce() -> T) -> T {
        const POLL_NANOS: u64 = 1_000_000;
        for _ in (0..TIMEOUT_NANOS / POLL_NANOS).take_while(|_| self.0.swap(1, AcqRel) != 0) {
            sleep(&self.0, 1, POLL_NANOS);
        }
        let result = step();
        self.0.store(0, Release);
        result
    }
}

fn sleep(word: &AtomicU32, while_value: u32, nanos: u64) {
    const WAIT_PRIVATE: usize = 128;
    let time = [nanos / 1_000_000_000, nanos % 1_000_000_000];
    // SAFETY: the word is ours, and the time is a `struct timespec`.
    let _ = unsafe { call(syscall::FUTEX, [input(word), WAIT_PRIVATE, while_value as usize, input(&time)]) };
}
