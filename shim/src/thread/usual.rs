//! A short way for the usual thread: the one that has the first slot and reads the cycle counter.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, compiler_fence};

use gputally_abi::clock::{Ticks, cycles};
use gputally_abi::codes::State;
use gputally_abi::costs::{CallEntry, call_key};
use gputally_abi::layout::Activity;
use gputally_abi::runtimes::CALL_NUMBERS;

use super::{CallId, Thread, Threads};
use crate::os::libc;

/// A fork wipes what this points to.
static THREADS: AtomicPtr<Threads> = AtomicPtr::new(ptr::null_mut());

/// Makes the calling thread, which has just got the first slot, the usual one.
pub(super) fn remember(threads: &'static Threads) {
    threads.usual_owner.store(libc::thread_pointer(), Release);
    THREADS.store(ptr::from_ref(threads).cast_mut(), Release);
}

/// The thread of the first slot calls this before it gives the slot up.
pub(super) fn forget() {
    UsualThread::current().inspect(|usual| usual.0.usual_owner.store(0, Relaxed));
    compiler_fence(SeqCst);
}

/// The calling thread, known to be the usual one.
#[derive(Clone, Copy)]
pub struct UsualThread(&'static Threads);

/// A call that the usual thread has made from the same place before.
#[derive(Clone, Copy)]
pub struct KnownCall {
    pub activity: Activity,
    pub entry: &'static CallEntry,
    index: usize,
}

impl UsualThread {
    /// Faster than [`Thread::current`], but `None` for any other thread.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        // SAFETY: null, or pages that are never unmapped.
        let threads = unsafe { THREADS.load(Acquire).as_ref() }?;
        (threads.usual_owner.load(Relaxed) == libc::thread_pointer()).then_some(Self(threads))
    }

    #[inline(always)]
    pub fn thread(self) -> &'static Thread {
        &self.0.by_slot[0]
    }

    /// Whether the thread is outside every call, and outside OpenMP's waits.
    #[inline(always)]
    pub fn is_outside_calls(self) -> bool {
        self.thread().depth.load(Relaxed) as usize | self.thread().frame.load(Relaxed) == 0
    }

    #[inline(always)]
    pub fn known_call(self, id: CallId, caller: u64) -> Option<KnownCall> {
        let caches = &self.0.caches;
        let activity = Activity(caches.activities[id.index % CALL_NUMBERS].load(Acquire));
        let (index, entry) = caches.calls.find(call_key(activity.0, 0), caller).ok()?;
        Some(KnownCall { activity, entry, index })
    }

    /// [`Thread::enter`] for an outermost call, whose activity has that `state`. The caller counts
    /// the call in its entry, as late as it can: the entry's address takes long to work out.
    #[inline(always)]
    pub fn enter(self, call: KnownCall, state: State, now: Ticks) {
        self.thread().depth.store(1, Relaxed);
        compiler_fence(SeqCst);
        // A signal handler can fork at any point, and its child then has no slot.
        if let Some(slot) = self.thread().slot() {
            slot.cost_entry.set(call.index as u64 + 1);
            slot.enter_in(state as usize, call.activity, now);
        }
    }

    /// Stops the time of the call, if no other is open. Further calls count as nested
    /// until [`UsualThread::leave`].
    #[inline(always)]
    pub fn stop(self, call: KnownCall, state: State, progressed: bool) {
        if let Some(slot) = self.thread().slot() {
            call.entry.ticks.add_alone(slot.leave_from(state as usize, cycles, progressed));
        }
    }

    /// Ends the call. One that left a vendor's hook open is not `stopped`, and ends as any other thread's does.
    #[inline(always)]
    pub fn leave(self, stopped: bool, progressed: bool) {
        #[cold]
        #[inline(never)]
        fn leave_unusual(thread: &Thread, progressed: bool) {
            thread.leave(progressed);
        }

        if !stopped {
            return leave_unusual(self.thread(), progressed);
        }
        compiler_fence(SeqCst);
        self.thread().depth.store(0, Relaxed);
    }
}
