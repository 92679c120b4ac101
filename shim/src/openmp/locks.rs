//! Waits for locks and for `critical`, `ordered` and `atomic` sections, as a host state.

use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use gputally_abi::codes::{Runtime, State};

use super::{BEGIN, CallbackSetter};
use crate::os::{libc, loader};
use crate::process::Process;
use crate::thread::{CallId, Thread, lanes};

/// Values of `ompt_mutex_t`. Those between are of `omp_test_lock` and its like, which never wait.
const LOCK: c_int = 1;
const NEST_LOCK: c_int = 3;
const CRITICAL: c_int = 5;
const ATOMIC: c_int = 6;
const ORDERED: c_int = 7;

/// Offload's calls have the numbers below this.
const FIRST_CALL: usize = 128;

/// Older runtimes announce `omp_test_lock` as if it were `omp_set_lock`, and say nothing when it fails.
static TELLS_TESTS_APART: AtomicBool = AtomicBool::new(false);

/// The ticks that taking a free lock may last, with the two callbacks. Anything shorter is no wait.
static MIN_WAIT: AtomicU64 = AtomicU64::new(0);

/// The time of a dozen readings of the clock, about 150 ns, whatever its ticks are.
fn min_wait(process: Process) -> u64 {
    let read = || process.clock().ticks().0;
    let dozen = || {
        let start = read();
        (0..12).fold(start, |_, _| read()).wrapping_sub(start)
    };
    (0..4).map(|_| dozen()).min().unwrap_or(0)
}

/// Gives false if the runtime lacks one of the events.
pub fn register(process: Process, setter: CallbackSetter) -> bool {
    MIN_WAIT.store(if lanes::can_read_clock(process) { min_wait(process) } else { 0 }, Relaxed);
    // The runtime has no version number. This function came in LLVM 19, two releases after the fix.
    let is_recent = |runtime: crate::os::elf::Image| {
        runtime.contains(setter.0 as usize) && runtime.function(c"__kmpc_dispatch_deinit").is_some()
    };
    TELLS_TESTS_APART.store(libc::unnoticed(|| loader::any(is_recent)), Relaxed);
    // The ends come first, so that a runtime which lacks one begins no wait.
    let callbacks = [(27, acquired as *const c_void), (28, nest_lock as _), (26, acquire as _)];
    // SAFETY: each has its event's type.
    callbacks.into_iter().all(|(event, callback)| unsafe { setter.set(event, callback) })
}

#[inline(always)]
fn call(kind: c_int) -> Option<(&'static Thread, CallId, (State, &'static str))> {
    let name = match kind {
        LOCK => "omp_set_lock",
        NEST_LOCK => "omp_set_nest_lock",
        CRITICAL => "omp critical",
        ATOMIC => "omp atomic",
        ORDERED => "omp ordered",
        _ => return None,
    };
    let id = CallId::new(Runtime::OpenMp, FIRST_CALL + kind.unsigned_abs() as usize);
    Some((Thread::current()?, id, (State::OpenMpLock, name)))
}

/// Whether the thread is sure to wait until it has the lock. If not, its wait is counted afterwards.
fn is_sure_wait(kind: c_int) -> bool {
    kind >= CRITICAL || TELLS_TESTS_APART.load(Relaxed)
}

extern "C" fn acquire(kind: c_int, _hint: c_uint, _method: c_uint, _lock: u64, _caller: usize) {
    let Some((thread, id, described)) = call(kind) else { return };
    let since = thread.ask_for_lock();
    if is_sure_wait(kind) {
        thread.enter_since(id, || described, || since);
    }
}

extern "C" fn acquired(kind: c_int, _lock: u64, _caller: usize) {
    let Some((thread, id, described)) = call(kind) else { return };
    let Some(since) = thread.got_lock() else { return };
    if !is_sure_wait(kind) {
        thread.enter_since(id, || described, || since);
    }
    // A loop that polls in a critical section takes a lock each time, and gets nowhere.
    thread.leave_at(
        |now| if now.0.wrapping_sub(since.0) > MIN_WAIT.load(Relaxed) { now } else { since },
        false,
    );
}

/// The owner of a nested lock has taken it again, or given one level back.
extern "C" fn nest_lock(endpoint: c_int, lock: u64, caller: usize) {
    if endpoint == BEGIN {
        acquired(NEST_LOCK, lock, caller);
    }
}
