//! Reads `/proc` on helper threads, so that a process that is stuck in the kernel costs only its own readings.
//!
//! The caller waits for the helper. A helper that stays blocked is abandoned, and further reads that need the
//! same kernel lock fail at once with [`ErrorKind::TimedOut`] until that helper's read returns.

use std::cell::{Cell, OnceCell};
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

const TIMEOUT: Duration = Duration::from_millis(250);
/// A hung driver or file server stops many processes at once, so the timeout is short just after one was found.
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

/// A kernel lock that a read may wait for without end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lock {
    /// A process's memory map, for `environ`, `cmdline` and `maps`. A hung driver or file system can hold it.
    Memory(u32),
    /// The locks that a process holds inside `exec`. Which of its other files take them varies between kernels.
    Exec(u32),
    /// The mutex of all cgroups, which older kernels take for `cgroup`.
    Cgroups,
    /// The lock of all mount namespaces, for `mountinfo`.
    Mounts,
    /// The locks of the tables of sockets, and of loading the module that lists them.
    Sockets,
    /// Those of a file system, whose server may hang.
    Files,
}

/// The read that a helper is in.
#[derive(Clone, Copy, PartialEq)]
struct Read {
    lock: Lock,
    began: Instant,
    thread: rustix::thread::Pid,
}

type Current = Arc<Mutex<Option<Read>>>;
type Work = Box<dyn FnOnce() + Send>;

static IDLE: Mutex<Vec<(mpsc::Sender<Work>, Current)>> = Mutex::new(Vec::new());
static ABANDONED: Mutex<Vec<(Read, Current)>> = Mutex::new(Vec::new());

thread_local! {
    /// Set on helper threads only.
    static HELPER: OnceCell<(Current, rustix::thread::Pid)> = const { OnceCell::new() };
    static HELPERS_CPU: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Locks a mutex, even if another thread has panicked with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The CPU time that this thread has used, with what helpers have used for it.
pub(crate) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default() + HELPERS_CPU.get()
}

/// Runs a read that may wait for a kernel lock.
pub(crate) fn guarded<T: Send + 'static>(
    needs: Lock,
    read: impl Fn() -> io::Result<T> + Send + Sync + 'static,
) -> io::Result<T> {
    batch(move || {
        let helper = HELPER.with(|helper| helper.get().cloned()).filter(|_| !is_stuck(needs));
        let (current, thread) = helper.ok_or(ErrorKind::TimedOut)?;
        *lock(&current) = Some(Read { lock: needs, began: Instant::now(), thread });
        let outcome = read();
        *lock(&current) = None;
        outcome
    })
}

/// Runs many [`guarded`] reads for the cost of one thread switch. `reads` starts again after each that is stuck.
pub(crate) fn batch<T: Send + 'static>(reads: impl Fn() -> T + Send + Sync + 'static) -> T {
    if HELPER.with(|helper| helper.get().is_some()) {
        return reads();
    }
    let (reads, take_idle) = (Arc::new(reads), || lock(&IDLE).pop());
    while let Some((helper, current)) = take_idle().or_else(start_helper) {
        let ((sender, outcome), reads) = (mpsc::sync_channel(1), Arc::clone(&reads));
        let _ = helper.send(Box::new(move || {
            let began = cpu_time();
            let _ = sender.send((reads(), cpu_time() - began));
        }));
        loop {
            match outcome.recv_timeout(SHORT_TIMEOUT) {
                Ok((outcome, cpu)) => {
                    HELPERS_CPU.set(HELPERS_CPU.get() + cpu);
                    lock(&IDLE).push((helper, current));
                    return outcome;
                }
                Err(RecvTimeoutError::Timeout) if abandon_if_blocked(&current) => break,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => panic!("the thread that reads /proc has panicked"),
            }
        }
    }
    // No thread can be started, so each guarded read fails.
    reads()
}

/// Whether an abandoned helper still waits for this lock.
pub(super) fn is_stuck(needs: Lock) -> bool {
    let mut abandoned = lock(&ABANDONED);
    abandoned.retain(|(read, current)| *lock(current) == Some(*read));
    abandoned.iter().any(|(read, _)| read.lock == needs)
}

fn start_helper() -> Option<(mpsc::Sender<Work>, Current)> {
    let ((sender, queue), current) = (mpsc::channel::<Work>(), Current::default());
    let own = Arc::clone(&current);
    let serve = move || {
        HELPER.with(|helper| _ = helper.set((own, rustix::thread::gettid())));
        queue.into_iter().for_each(|work| work());
    };
    std::thread::Builder::new().name("proc".into()).spawn(serve).ok().map(|_| (sender, current))
}

/// A helper that only waits for a CPU, or was stopped with the daemon, is not blocked.
fn abandon_if_blocked(current: &Current) -> bool {
    let Some(read) = *lock(current) else { return false };
    let is_burst = lock(&ABANDONED).last().is_some_and(|(last, _)| last.began.elapsed() < 4 * TIMEOUT);
    let is_asleep = || {
        let status =
            std::fs::read_to_string(format!("/proc/self/task/{}/status", read.thread.as_raw_nonzero()));
        status.is_ok_and(|status| status.contains("State:\tD") || status.contains("State:\tS"))
    };
    let is_blocked = read.began.elapsed() >= if is_burst { SHORT_TIMEOUT } else { TIMEOUT } && is_asleep();
    lock(&ABANDONED).extend(is_blocked.then(|| (read, Arc::clone(current))));
    is_blocked
}
