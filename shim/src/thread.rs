//! Host states: gives each thread a slot, and times its outermost runtime call.

mod costs;
pub mod lanes;
mod overlap;
pub mod usual;

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, compiler_fence,
};

use gputally_abi::clock::Ticks;
use gputally_abi::codes::{Role, Runtime, State, Status, Tally};
use gputally_abi::layout::{Activity, Part, SLOTS, Slot};
use gputally_abi::mpi::Waiter;
use gputally_abi::runtimes::CALL_NUMBERS;

use self::costs::CallIndex;
use crate::call_names;
use crate::clock::Clock;
use crate::os::key::LazyKey;
use crate::os::libc::{self, ThreadKey};
use crate::os::memory::Zeroed;
use crate::os::syscall;
use crate::process::{Process, ProcessPart};

/// The key under which each thread keeps its [`Thread`].
static KEY: LazyKey = LazyKey::new();

/// Names one of a runtime's calls, for the cache of their states and names.
#[derive(Clone, Copy)]
pub struct CallId {
    runtime: Option<Runtime>,
    index: usize,
}

impl CallId {
    /// The wait for the start-up lock, which is no runtime's call.
    pub const STARTUP_LOCK: Self = Self { runtime: None, index: 0 };

    /// `number` is the adapter's own. Numbers past the runtime's share all stand for one call.
    #[inline(always)]
    pub fn new(runtime: Runtime, number: usize) -> Self {
        let numbers = runtime.call_numbers();
        Self { runtime: Some(runtime), index: numbers.start + number.min(numbers.end - numbers.start - 1) }
    }
}

/// Part of the process's state, and so wiped by a fork.
#[repr(C)]
pub struct Threads {
    /// The [pointer](libc::thread_pointer) of the [usual thread](usual), or 0.
    usual_owner: AtomicUsize,
    /// What a thread that is not measured points to. It has no slot.
    ignored: Thread,
    by_slot: [Thread; SLOTS],
    caches: Caches,
}

/// What all threads know of the calls that have been made.
#[repr(C)]
struct Caches {
    /// The [`Activity`] of each call, by [`CallId`].
    activities: [AtomicU32; CALL_NUMBERS],
    calls: CallIndex,
}

// SAFETY: zeros are unclaimed threads and no calls, and no other part has that index.
unsafe impl Zeroed for Threads {}
// SAFETY: as above.
unsafe impl ProcessPart for Threads {
    const INDEX: usize = 0;
}

impl Threads {
    /// Ends the calls whose closing callbacks will never come, once a vendor's hooks are removed.
    pub fn abandon_hooks(&self) {
        for thread in &self.by_slot {
            (0..thread.hooks.load(Relaxed)).for_each(|_| thread.leave_hook(false));
        }
    }
}

/// Only its own thread touches one, except to claim it, to read `team` and in [`Threads::abandon_hooks`].
#[repr(C, align(64))]
pub struct Thread {
    slot: AtomicPtr<Slot>,
    caches: AtomicPtr<Caches>,
    /// Where on the stack the thread's open wrapped call was made, or 0. The lowest bit is its adapter's.
    pub frame: AtomicUsize,
    /// The thread's record in the segment's MPI tables, from its first use.
    pub waiter: AtomicPtr<Waiter>,
    depth: AtomicU32,
    /// How much of `depth` was begun by a vendor's callbacks.
    hooks: AtomicU32,
    /// The OpenMP team in which it last was a worker.
    team: AtomicU64,
    /// When it asked for the OpenMP lock that it has yet to get, in ticks, or 0.
    asked_for_lock: AtomicU64,
    /// One level of `depth` is an OpenMP wait.
    is_waiting: AtomicBool,
    /// A slot keeps its role for good, so that a lane's totals are all its own.
    is_worker: AtomicBool,
    clock: AtomicU8,
    /// The thread has the first slot, and so belongs to no [group](gputally_abi::overlap).
    is_first: AtomicBool,
    /// A bit for each group that its open call has entered.
    groups: AtomicU8,
    is_ignored: AtomicBool,
    is_free: AtomicBool,
}

/// Runs `call` in the state that `describe` gives, with its name, the first time that it is made.
#[inline(always)]
pub fn timed<T, Name: AsRef<[u8]>>(
    id: CallId,
    describe: impl FnOnce() -> (State, Name),
    call: impl FnOnce() -> T,
    progressed: impl FnOnce(&T) -> bool,
) -> T {
    let thread = Thread::current();
    if let Some(thread) = thread {
        thread.enter(id, describe);
    }
    let result = call();
    if let Some(thread) = thread {
        thread.leave(progressed(&result));
    }
    result
}

impl Thread {
    /// The calling thread, given a slot now if it has none. `None` if it is not measured.
    #[inline(always)]
    pub fn current() -> Option<&'static Self> {
        match Self::known() {
            Some(thread) if !thread.slot.load(Relaxed).is_null() => Some(thread),
            Some(thread) if thread.is_ignored.load(Relaxed) => None,
            _ => Self::attach(Role::Plain),
        }
    }

    /// The calling thread, if it has made a call.
    #[inline(always)]
    pub fn known() -> Option<&'static Self> {
        let key = KEY.get()?;
        // SAFETY: the key is ours, and its values are null or lead to pages that are never unmapped.
        unsafe { libc::pthread_getspecific(key).cast::<Self>().as_ref() }
    }

    /// Begins a call. Only the outermost one changes the state.
    #[inline(always)]
    pub fn enter<Name: AsRef<[u8]>>(&self, id: CallId, describe: impl FnOnce() -> (State, Name)) {
        self.enter_from(id, describe, 0);
    }

    /// As [`Thread::enter`], for a call whose return address is known.
    #[inline(always)]
    pub fn enter_from<Name: AsRef<[u8]>>(
        &self,
        id: CallId,
        describe: impl FnOnce() -> (State, Name),
        caller: u64,
    ) {
        self.begin(id, describe, caller, || self.clock().ticks());
    }

    /// As [`Thread::enter`], for a call that may have begun earlier.
    #[inline(always)]
    pub fn enter_since<Name: AsRef<[u8]>>(
        &self,
        id: CallId,
        describe: impl FnOnce() -> (State, Name),
        since: impl FnOnce() -> Ticks,
    ) {
        self.begin(id, describe, 0, since);
    }

    #[inline(always)]
    fn begin<Name: AsRef<[u8]>>(
        &self,
        id: CallId,
        describe: impl FnOnce() -> (State, Name),
        caller: u64,
        since: impl FnOnce() -> Ticks,
    ) {
        let depth = self.depth.load(Relaxed);
        self.depth.store(depth.wrapping_add(1), Relaxed);
        // From here on a signal handler's call counts as nested, and leaves the slot alone.
        compiler_fence(SeqCst);
        let Some(slot) = self.slot().filter(|_| depth == 0) else { return };
        let activity = self.activity(id, describe);
        let is_listed =
            !matches!(activity.state(), Some(State::MpiSetup | State::OpenMpLock | State::StartupLock));
        if is_listed {
            self.count_call(slot, activity, caller);
        } else {
            slot.cost_entry.set(0);
        }
        slot.enter(activity, since());
        if !self.is_first.load(Relaxed) {
            self.enter_groups(activity);
        }
    }

    /// Ends a call.
    #[inline(always)]
    pub fn leave(&self, progressed: bool) {
        self.leave_at(|now| now, progressed);
    }

    /// As [`Thread::leave`], where `end` turns the present time into the call's end.
    #[inline(always)]
    pub fn leave_at(&self, end: impl FnOnce(Ticks) -> Ticks, progressed: bool) {
        let depth = self.depth.load(Relaxed);
        if let Some(slot) = self.slot().filter(|_| depth == 1) {
            if self.groups.load(Relaxed) != 0 {
                self.leave_groups();
            }
            self.time_call(slot, slot.leave(|| end(self.clock().ticks()), progressed));
        }
        compiler_fence(SeqCst);
        self.depth.store(depth.saturating_sub(1), Relaxed);
    }

    /// The state and the name of a call, which `describe` gives the first time that it is made.
    #[inline(always)]
    pub fn activity<Name: AsRef<[u8]>>(
        &self,
        id: CallId,
        describe: impl FnOnce() -> (State, Name),
    ) -> Activity {
        // SAFETY: null, or pages that are never unmapped.
        let Some(caches) = (unsafe { self.caches.load(Relaxed).as_ref() }) else {
            return Activity::USEFUL;
        };
        cached_activity(&caches.activities, id, describe)
    }

    /// The thread's place among the slots.
    pub fn place(&self, process: Process) -> usize {
        ptr::from_ref(self).addr().wrapping_sub(process.part::<Threads>().by_slot.as_ptr().addr())
            / size_of::<Self>()
    }

    /// When the thread's outermost call began, or its last one ended.
    #[inline(always)]
    pub fn since(&self) -> Ticks {
        Ticks(self.slot().map_or(0, |slot| slot.since.get()))
    }

    /// As [`Thread::enter`], from a vendor's callback, which may be set or removed in mid-call.
    #[inline(always)]
    pub fn enter_hook<Name: AsRef<[u8]>>(&self, id: CallId, describe: impl FnOnce() -> (State, Name)) {
        self.hooks.store(self.hooks.load(Relaxed).wrapping_add(1), Relaxed);
        self.enter(id, describe);
    }

    /// Ends what [`Thread::enter_hook`] began. An end with no beginning is ignored.
    #[inline(always)]
    pub fn leave_hook(&self, progressed: bool) {
        if let Some(hooks) = self.hooks.load(Relaxed).checked_sub(1) {
            self.hooks.store(hooks, Relaxed);
            self.leave(progressed);
        }
    }

    /// Whether the call that the thread is in is the one that counts.
    pub fn is_in_outermost_call(&self) -> bool {
        self.depth.load(Relaxed) == 1
    }

    /// Has the calling thread's later calls ignored. Gives false if it cannot, as inside a call.
    pub fn observe() -> bool {
        let (Some(process), Some(key)) = (Process::existing(), key()) else { return false };
        if Self::known().is_some_and(|thread| thread.depth.load(Relaxed) > 0) {
            return false;
        }
        Self::known().inspect(|thread| thread.release());
        let ignored = &process.part::<Threads>().ignored;
        ignored.is_ignored.store(true, Relaxed);
        // SAFETY: the key is ours.
        unsafe { libc::pthread_setspecific(key, ptr::from_ref(ignored).cast()) == 0 }
    }

    #[inline(always)]
    fn slot(&self) -> Option<&'static Slot> {
        // SAFETY: null, or a slot of a segment that is never unmapped.
        unsafe { self.slot.load(Relaxed).as_ref() }
    }

    #[inline(always)]
    fn clock(&self) -> Clock {
        // SAFETY: only a `Clock` is ever stored, and zero is one.
        unsafe { core::mem::transmute::<u8, Clock>(self.clock.load(Relaxed)) }
    }

    #[cold]
    fn attach(role: Role) -> Option<&'static Self> {
        let process = Process::get()?;
        libc::unnoticed(|| {
            let key = key()?;
            let thread = process.clock().is_readable().then(|| claim(process, role)).flatten();
            // SAFETY: the key is ours.
            let keep =
                |thread: &Self| unsafe { libc::pthread_setspecific(key, ptr::from_ref(thread).cast()) } == 0;
            if thread.is_some_and(keep) {
                return thread;
            }
            thread.inspect(|thread| thread.release());
            if Self::observe() {
                process.header().tally(Tally::DroppedThreads).add(1);
            }
            None
        })
    }

    fn release(&self) {
        let Some(slot) = self.slot() else { return };
        // A thread that is cancelled in a call never returns from it.
        let in_call = self.depth.swap(0, Relaxed) > 0;
        self.leave_groups();
        self.asked_for_lock.store(0, Relaxed);
        if self.is_worker.load(Relaxed) {
            self.leave_lane(slot);
        } else if in_call {
            self.time_call(slot, slot.leave(|| self.clock().ticks(), false));
        }
        slot.cost_entry.set(0);
        self.is_waiting.store(false, Relaxed);
        self.hooks.store(0, Relaxed);
        self.frame.store(0, Relaxed);
        self.waiter.store(ptr::null_mut(), Relaxed);
        if self.is_first.load(Relaxed) {
            usual::forget();
        }
        slot.vacate();
        self.slot.store(ptr::null_mut(), Relaxed);
        self.is_free.store(true, Release);
    }
}

/// Takes the slot of a thread of the same role that has ended, or else a new one.
fn claim(process: Process, role: Role) -> Option<&'static Thread> {
    let threads = process.part::<Threads>();
    let is_worker = role == Role::Worker;
    let take = |thread: &Thread| {
        thread.is_free.load(Acquire)
            && thread.is_worker.load(Relaxed) == is_worker
            && thread.is_free.swap(false, Acquire)
    };
    let reused = threads.by_slot.iter().take(process.header().used(Part::Slots)).position(take);
    let index = reused.unwrap_or_else(|| process.header().claim(Part::Slots, 1));
    let (thread, slot) = (threads.by_slot.get(index)?, process.segment.slots.get(index)?);
    slot.occupy(syscall::thread_id(), role, process.clock().ticks());
    thread.is_worker.store(is_worker, Relaxed);
    if is_worker {
        thread.open_lane(process, slot);
    }
    thread.clock.store(process.clock() as u8, Relaxed);
    thread.is_first.store(index == 0, Relaxed);
    threads.caches.calls.open(process);
    thread.caches.store(ptr::from_ref(&threads.caches).cast_mut(), Relaxed);
    thread.slot.store(ptr::from_ref(slot).cast_mut(), Relaxed);
    if index == 0 && process.clock() == Clock::Cycles {
        usual::remember(threads);
    }
    Some(thread)
}

/// As [`Thread::activity`], for a thread that may have no slot.
pub fn activity<Name: AsRef<[u8]>>(
    process: Process,
    id: CallId,
    describe: impl FnOnce() -> (State, Name),
) -> Activity {
    cached_activity(&process.part::<Threads>().caches.activities, id, describe)
}

#[inline(always)]
fn cached_activity<Name: AsRef<[u8]>>(
    activities: &[AtomicU32; CALL_NUMBERS],
    id: CallId,
    describe: impl FnOnce() -> (State, Name),
) -> Activity {
    let cached = &activities[id.index % CALL_NUMBERS];
    match cached.load(Acquire) {
        0 => first_use(id.runtime, cached, describe),
        known => Activity(known),
    }
}

#[cold]
fn first_use<Name: AsRef<[u8]>>(
    runtime: Option<Runtime>,
    cached: &AtomicU32,
    describe: impl FnOnce() -> (State, Name),
) -> Activity {
    let Some(process) = Process::existing() else { return Activity::USEFUL };
    let (state, name) = describe();
    let activity = Activity::new(state, process.segment.intern(name.as_ref()));
    let activity = if call_names::is_blocking(state, name.as_ref()) { activity.blocking() } else { activity };
    cached.store(activity.0, Release);
    if let Some(runtime) = runtime.filter(|&runtime| process.header().adapter(runtime).status.get() == 0) {
        process.report(runtime, Status::Active, "");
    }
    activity
}

fn key() -> Option<ThreadKey> {
    unsafe extern "C" fn on_thread_exit(thread: *mut c_void) {
        // SAFETY: the key's values are `Thread`s, and this is never called with null.
        unsafe { &*thread.cast::<Thread>() }.release();
    }

    // SAFETY: the key's values are `Thread`s.
    unsafe { KEY.get_or_create(on_thread_exit) }
}
