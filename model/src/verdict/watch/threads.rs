//! Tells what a process does from what its threads did between two samples.
//!
//! MPI and the GPU runtimes spin while they wait, so CPU time tells only thread by thread.

use std::collections::VecDeque;
use std::time::Duration;

use gputally_abi::codes::State;
use serde::{Deserialize, Serialize};

use super::slots::{SlotSample, is_device_wait, is_mpi};
use super::timers::WokenThreads;
use crate::Additive;
use crate::process_facts::{Blocked, ProcessChange, ThreadChange, ThreadState};
use crate::verdict::{Activity, ProcessState, Spin};

/// The CPU time that a loop may take between two polls, and still do nothing but poll.
const LOOP_COST: Duration = Duration::from_nanos(250);
/// The same in an interpreter.
const INTERPRETED_LOOP_COST: Duration = Duration::from_micros(2);
/// The CPU time that a sleep between two polls may add.
const SLEEP_COST: Duration = Duration::from_micros(50);
/// A thread that has just woken from a long wait gets this long to act, before its process counts as stuck.
const SETTLING: Duration = Duration::from_millis(500);
/// The bytes a second that are more than a heartbeat.
const ACTIVE_IO: f64 = 8192.0;
/// How the names of the threads of GPU drivers, communication libraries and the shim begin.
const LIBRARY_THREADS: [&str; 4] = ["cuda-", "cuda0", "NCCL ", "gputally"];

/// Whether a thread of this name belongs to a library, and does no work of the program's however much it spins.
pub fn is_library_thread(name: &str) -> bool {
    LIBRARY_THREADS.iter().any(|start| name.starts_with(start))
}

/// What counts as work.
#[derive(Clone, Copy)]
pub struct WorkThresholds {
    /// The share of a core from which a process computes.
    pub active_cpu: f64,
    /// The time over which rates are averaged, so that a monitor's short bursts are no work.
    pub horizon: Duration,
}

/// One measured thread's slot at two samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadCalls {
    /// The slot at the earlier sample.
    pub before: SlotSample,
    /// The slot at the later one.
    pub after: SlotSample,
    /// The thread's polls come from an interpreter, such as Python.
    pub is_interpreted: bool,
    /// The thread is the process's first.
    pub is_first: bool,
    /// A device of the process is busy, so a launch or an allocation that lasts waits for it.
    pub is_device_busy: bool,
}

/// What is known of a rank's MPI.
#[derive(Clone, Copy, Debug, Default)]
pub struct MpiFacts<'a> {
    /// No other thread may call MPI while one is blocked in it.
    pub is_exclusive: bool,
    /// The threads that MPI has started.
    pub library_threads: &'a [u32],
}

/// All that is known of a process between two samples.
pub struct Interval<'a> {
    /// What the kernel says.
    pub change: &'a ProcessChange,
    /// What the segment says.
    pub calls: &'a [ThreadCalls],
    /// What the rank's MPI says.
    pub mpi: MpiFacts<'a>,
    /// The process has work in flight on a device.
    pub has_work_in_flight: bool,
    /// The process has an NCCL communicator.
    pub uses_nccl: bool,
    /// The threads whose stacks show a communication library's progress loop.
    pub progress_threads: &'a [u32],
    /// The threads whose stacks show that they run none of the user's code.
    pub foreign_threads: &'a [u32],
    /// The threads whose own code neither communicates nor wakes another thread.
    pub passive_threads: &'a [u32],
}

impl<'a> Interval<'a> {
    /// For a process of which only the kernel says anything.
    pub fn without_shim(change: &'a ProcessChange) -> Self {
        Self {
            change,
            calls: &[],
            mpi: MpiFacts::default(),
            has_work_in_flight: false,
            uses_nccl: false,
            progress_threads: &[],
            foreign_threads: &[],
            passive_threads: &[],
        }
    }
}

/// What a thread has been doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The thread belongs to a library, or is an OpenMP worker with nothing to do.
    Ignored,
    /// The thread stayed in one MPI call, or did nothing but poll.
    InMpi,
    /// The same for a device.
    OnDevice,
    /// The thread waits for this, though it may spin meanwhile.
    Waits(Blocked),
    /// The thread runs the program's own code.
    Free(ThreadState),
}

impl ThreadCalls {
    fn stayed_in(&self) -> Option<State> {
        self.after.open.filter(|_| self.after.open == self.before.open).map(|(state, _)| state)
    }

    /// The thread's polls that found nothing: of MPI, and of a device.
    fn polls(&self) -> [u64; 2] {
        let (before, after) = (&self.before, &self.after);
        let counts = [after.mpi_calls.minus(before.mpi_calls), after.sync_calls.minus(before.sync_calls)];
        if after.achieved == before.achieved { counts } else { [0; 2] }
    }

    /// Whether the thread gives the device work, or may. A watchdog only asks about it.
    fn drives_device(&self) -> bool {
        self.is_first || self.after.launches > 0
    }

    /// Whether the thread stayed in a call that waits for a device, as a launch does while the queue is full.
    fn is_held_by_device(&self) -> bool {
        let may_wait = |state| matches!(state, State::GpuLaunch | State::GpuMemory | State::GpuOther);
        self.stayed_in().is_some_and(|state| is_device_wait(state) || self.is_device_busy && may_wait(state))
    }

    /// Whether the thread waits in a call or polls, with or without work in between.
    pub fn waits(&self) -> bool {
        let [of_mpi, of_device] = self.polls();
        self.stayed_in().is_some_and(|state| is_mpi(state) || state == State::OpenMpLock)
            || self.is_held_by_device()
            || of_mpi > 0
            || of_device > 0 && self.drives_device()
    }

    fn role(&self, thread: &ThreadChange, elapsed: Duration, active_cpu: f64) -> Role {
        let is_asleep = matches!(thread.state, ThreadState::Blocked(_));
        match self.stayed_in() {
            Some(state) if is_mpi(state) => return Role::InMpi,
            _ if self.is_held_by_device() => return Role::OnDevice,
            Some(State::OpenMpSerialIdle | State::OpenMpBarrier) => return Role::Ignored,
            Some(State::OpenMpLock) => return Role::Waits(Blocked::Mutex),
            Some(State::StartupLock) => return Role::Waits(Blocked::FileLock),
            // A driver's own threads, which are ignored, may end a sleep inside it.
            Some(State::GpuLaunch | State::GpuMemory | State::GpuOther) if is_asleep => {
                return Role::OnDevice;
            }
            _ => {}
        }
        let [of_mpi, of_device] = self.polls();
        let polls = of_mpi.plus(of_device);
        // Both bound the CPU time between the polls from above, however crowded the node is.
        let between =
            thread.cpu.min(elapsed.minus(self.after.time_in_calls.minus(self.before.time_in_calls)));
        let times = |each: Duration, count: u64| each.as_secs_f64() * count as f64;
        let each = if self.is_interpreted || of_device > 0 { INTERPRETED_LOOP_COST } else { LOOP_COST };
        let allowed = times(each, polls) + times(SLEEP_COST, thread.sleeps.min(polls));
        let is_light = thread.sleeps > 0 && thread.cpu < elapsed.mul_f64(active_cpu);
        match thread.state {
            _ if polls == 0 || between.as_secs_f64() > allowed && !is_light => Role::Free(thread.state),
            _ if of_mpi == 0 && is_light && !self.drives_device() => Role::Free(thread.state),
            _ if of_device > 0 => Role::OnDevice,
            // A loop that also watches something outside may be ended by that.
            ThreadState::Blocked(on) if on > Blocked::Timer => Role::Free(thread.state),
            _ => Role::InMpi,
        }
    }
}

/// What a process did in one interval.
#[derive(Clone, Copy, Debug)]
struct Effort {
    elapsed: Duration,
    /// The CPU time of the threads that ran the program's own code.
    cpu: Duration,
    /// The bytes that those threads may have moved.
    own_bytes: u64,
    /// The bytes that any thread moved.
    bytes: u64,
}

/// What a process has been seen to do since its job's last progress.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessWatch {
    /// The process's latest state, and for how long it has been seen in that.
    pub state: Option<(ProcessState, Duration)>,
    /// For how long the process has been seen to do no work.
    pub rested_for: Duration,
    #[serde(default, rename = "wakes")]
    woken: WokenThreads,
    /// The latest intervals, from the last one back.
    #[serde(skip)]
    recent: VecDeque<Effort>,
    /// For how long the process has seemed unable to go on, while its state is still that of an earlier wait.
    #[serde(skip)]
    settling_for: Duration,
}

impl ProcessWatch {
    /// Records that the process has been in `state` for a further `elapsed`.
    pub fn note(&mut self, state: ProcessState, elapsed: Duration) {
        use ProcessState::{InNccl, OnDevice, Unknown, Working};
        let may_work = matches!(state, Working(_) | Unknown(_) | OnDevice | InNccl(_));
        self.rested_for = if may_work { Duration::ZERO } else { self.rested_for.plus(elapsed) };
        let is_same = |old: &ProcessState| match (old, &state) {
            (ProcessState::Still { .. }, ProcessState::Still { .. }) => true,
            _ => *old == state,
        };
        let so_far = self.state.as_ref().filter(|(old, _)| is_same(old)).map_or(Duration::ZERO, |it| it.1);
        self.state = Some((state, so_far.plus(elapsed)));
    }

    /// Whether a thread is a logger or a progress bar, going by what it does when it wakes.
    pub fn is_logger(&self, thread: u32) -> bool {
        self.woken.is_logger(thread)
    }

    /// Whether more than a heartbeat goes through the process's files and sockets, whichever thread moves it.
    pub fn moves_data(&self) -> bool {
        self.sustains(ACTIVE_IO, |effort| effort.bytes as f64)
    }

    /// Whether an amount came at this `rate` a second, both in the last interval and over the recent ones.
    fn sustains(&self, rate: f64, amount: fn(&Effort) -> f64) -> bool {
        [1, usize::MAX].into_iter().all(|count| {
            let each = self.recent.iter().take(count);
            each.clone().map(amount).sum::<f64>()
                >= rate * each.map(|it| it.elapsed.as_secs_f64()).sum::<f64>()
        })
    }

    /// The state that an interval shows, with [`Spin::Unknown`] for a device. Pass it to [`Self::note`].
    pub fn judge(&mut self, interval: &Interval, thresholds: WorkThresholds) -> ProcessState {
        let Interval { change, calls, mpi, .. } = *interval;
        let threads = change.threads.iter().map(|thread| {
            let calls = calls.iter().find(|calls| Some(calls.after.thread) == thread.inner_id);
            let is_library = thread.inner_id.is_some_and(|id| mpi.library_threads.contains(&id))
                || interval.progress_threads.contains(&thread.id)
                || !thread.is_essential && is_library_thread(&thread.name);
            let role = match calls {
                _ if is_library => Role::Ignored,
                Some(calls) => calls.role(thread, change.elapsed, thresholds.active_cpu),
                None => Role::Free(thread.state),
            };
            let [is_foreign, is_passive] =
                [interval.foreign_threads, interval.passive_threads].map(|ids| ids.contains(&thread.id));
            Thread { change: thread, calls, role, is_foreign, is_passive }
        });
        let threads: Vec<_> = threads.collect();
        self.woken.update(change);
        let work = self.work(&threads, change, thresholds);

        let settling_for = std::mem::take(&mut self.settling_for);
        let any = |role: Role| threads.iter().any(|thread| thread.role == role);
        let is_blocked = |thread: &Thread| thread.calls.and_then(ThreadCalls::stayed_in).is_some_and(is_mpi);
        if threads.iter().any(|it| it.change.inner_id.is_some() && it.change.state == ThreadState::Stopped) {
            ProcessState::Stopped
        } else if mpi.is_exclusive && threads.iter().any(is_blocked) {
            ProcessState::InMpi
        } else if interval.uses_nccl && work.is_none() && self.only_waits_for_device(&threads) {
            ProcessState::InNccl(Spin::Unknown)
        } else if threads.iter().any(|it| it.role == Role::OnDevice && it.change.is_essential) {
            // A runtime's own threads may spin meanwhile.
            ProcessState::OnDevice
        } else if let Some(activity) = work {
            ProcessState::Working(activity)
        } else if any(Role::OnDevice) || interval.has_work_in_flight && !any(Role::InMpi) {
            ProcessState::OnDevice
        } else if let Some(on) = self.outside_wait(&threads, any(Role::InMpi)) {
            ProcessState::Blocked(on)
        } else {
            match (if any(Role::InMpi) { ProcessState::InMpi } else { at_rest(&threads) }, &self.state) {
                (
                    ProcessState::InMpi | ProcessState::Still { .. },
                    Some((earlier @ ProcessState::Blocked(_), _)),
                ) if settling_for < SETTLING => {
                    self.settling_for = settling_for.plus(change.elapsed);
                    earlier.clone()
                }
                (state, _) => state,
            }
        }
    }

    fn work(
        &mut self,
        threads: &[Thread],
        change: &ProcessChange,
        thresholds: WorkThresholds,
    ) -> Option<Activity> {
        let free = || threads.iter().filter(|thread| matches!(thread.role, Role::Free(_)));
        let cpu = free().fold(change.ended_cpu, |sum, thread| sum.plus(thread.change.cpu));
        // Bytes can be MPI's own, or any process's in a network namespace. Only a thread that ran can have moved them.
        let has_run =
            !cpu.is_zero() || free().any(|it| it.change.sleeps > 0 || it.blocked_on() == Some(Blocked::Disk));
        let (elapsed, bytes) = (change.elapsed, change.data_bytes);
        self.recent.push_front(Effort { elapsed, cpu, own_bytes: if has_run { bytes } else { 0 }, bytes });
        let mut covered = Duration::ZERO;
        self.recent.retain(|effort| {
            let is_recent = covered < thresholds.horizon;
            covered = covered.plus(effort.elapsed);
            is_recent
        });
        // On a crowded node a thread that computes may get little of the CPU, but it always wants more.
        let is_starved = free().any(|it| it.change.state == ThreadState::Runnable && it.change.sleeps == 0);
        if self.sustains(ACTIVE_IO, |effort| effort.own_bytes as f64) {
            Some(Activity::Io)
        } else {
            let computes = self.sustains(thresholds.active_cpu, |effort| effort.cpu.as_secs_f64());
            (computes || is_starved).then_some(Activity::Computing)
        }
    }

    /// What the process waits for, if something outside it could end that wait.
    fn outside_wait(&self, threads: &[Thread], is_in_mpi: bool) -> Option<Blocked> {
        // Beside a wait in MPI, only the threads that can be expected to act on that wait matter.
        let matters = |thread: &Thread| !is_in_mpi || thread.is_principal();
        let needs_children = threads.iter().any(|thread| {
            thread.change.inner_id.is_some()
                // A monitor's children come and go.
                && (matters(thread) || thread.change.sleeps == 0)
                && matches!(thread.blocked_on(), Some(Blocked::Child | Blocked::OwnPipe))
        });
        let relevant = threads.iter().filter(|thread| thread.change.inner_id.is_some() || needs_children);
        let waits = relevant.filter_map(|thread| {
            let on = thread.blocked_on()?;
            let counts = match on {
                _ if on < Blocked::Timer => false,
                _ if matters(thread) && on != Blocked::Timer || thread.is_principal() => true,
                Blocked::Timer if thread.is_housekeeper() => !self.woken.contains(thread.change.id),
                Blocked::Timer => !self.is_logger(thread.change.id) || is_in_mpi && !thread.is_passive,
                // A thread that has not called MPI yet may do so once its input has come.
                Blocked::Pipe | Blocked::Socket => true,
                Blocked::Signal | Blocked::Other => false,
                _ => thread.change.sleeps == 0,
            };
            counts.then_some((thread.is_principal(), on != Blocked::Other, on))
        });
        waits.max().map(|(.., on)| on)
    }

    /// Whether a thread that gives the device work waits for it, and no other such thread can be expected to wake.
    fn only_waits_for_device(&self, threads: &[Thread]) -> bool {
        let own = threads.iter().filter(|it| it.change.inner_id.is_some());
        let drivers = own.filter(|it| it.is_principal() || it.calls.is_some_and(ThreadCalls::drives_device));
        // PyTorch's threads for the backward pass and their caller wake nothing but each other.
        let is_autograd = |thread: &Thread| thread.change.name.starts_with("pt_autograd");
        let is_in_backward = drivers.clone().any(|it| is_autograd(it) && it.role == Role::OnDevice);
        let may_be_woken = |thread: &Thread| {
            let awaits_backward = is_in_backward && thread.calls.is_some_and(|calls| calls.is_first);
            thread.blocked_on().is_some_and(|on| on != Blocked::Mutex)
                && !is_autograd(thread)
                && !awaits_backward
        };
        drivers.clone().any(|thread| thread.role == Role::OnDevice)
            && drivers.clone().all(|it| it.role != Role::InMpi && it.blocked_on().is_none_or(|on| on < Blocked::Timer))
            && !(drivers.clone().any(may_be_woken) && self.outside_wait(threads, true).is_some())
            // NCCL's own threads may be moving a collective's data through sockets.
            && !self.moves_data()
    }
}

/// The state of a process in which nothing waits for anything outside it, but for threads that wake on timers.
fn at_rest(threads: &[Thread]) -> ProcessState {
    let own = threads.iter().filter(|thread| thread.change.inner_id.is_some());
    let waits = own.filter_map(|thread| Some((thread.is_principal(), thread.blocked_on()?)));
    let (timers, inner): (Vec<_>, Vec<_>) = waits.partition(|&(_, on)| on >= Blocked::Timer);
    let (on, has_timers) = (inner.into_iter().max().map_or(Blocked::Lock, |(_, on)| on), !timers.is_empty());
    match on {
        // Any thread can signal a condition or write to a pipe. Only its owner frees a mutex.
        Blocked::Lock | Blocked::OwnPipe if has_timers => ProcessState::Blocked(on),
        _ => ProcessState::Still { on, has_timers },
    }
}

struct Thread<'a> {
    change: &'a ThreadChange,
    calls: Option<&'a ThreadCalls>,
    role: Role,
    is_foreign: bool,
    is_passive: bool,
}

impl Thread<'_> {
    /// Whether the thread is more than a logger or a monitor.
    fn is_principal(&self) -> bool {
        self.change.is_essential || self.calls.is_some_and(|calls| calls.after.mpi_calls > 0)
    }

    /// Whether the thread is a library's or a child's, or a watchdog that only asks about a device.
    fn is_housekeeper(&self) -> bool {
        let is_watchdog = |calls: &ThreadCalls| calls.after.sync_calls > 0 && !calls.drives_device();
        self.is_foreign || self.change.inner_id.is_none() || self.calls.is_some_and(is_watchdog)
    }

    /// A thread that was caught awake, and uses too little CPU time to be at work, is between two sleeps.
    fn blocked_on(&self) -> Option<Blocked> {
        match self.role {
            Role::Waits(on) | Role::Free(ThreadState::Blocked(on)) => Some(on),
            Role::Free(ThreadState::Runnable) => Some(Blocked::Timer),
            Role::Free(ThreadState::Stopped) => Some(Blocked::Signal),
            Role::Ignored | Role::InMpi | Role::OnDevice => None,
        }
    }
}
