//! Finds the jobs whose processes are all stopped or frozen.
//!
//! A process's CPU clock is far cheaper to read than its state, and moves whenever it is stopped or continued.
//! So the clocks decide whose state is read first, and a job that runs has only one process looked at.

use std::cmp::Reverse;
use std::sync::LazyLock;
use std::time::Duration;

use gputally_model::{Additive, Nanos};
use rustix::process::{WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::jobs::{Cgroups, is_schedulers_command};
use crate::os::{ProcessKey, Stat, batch, take_sigcont};

/// The bounds of the time between two rounds. The collector's polls usually fall between them.
const MIN_PERIOD: Duration = Duration::from_millis(150);
const MAX_PERIOD: Duration = Duration::from_millis(250);
/// A longer time between two rounds means that the daemon was stopped or down.
const ABSENCE: Duration = Duration::from_secs(1);
/// The most jobs that a round reads because their CPU clocks suggest a change, and the most others.
const URGENT_READS: usize = 16;
const ROUTINE_READS: usize = 2;
/// A job whose process has just run is read in its turn only this long after its last reading.
const WHILE_RUNNING: Duration = Duration::from_secs(10);
/// The CPU time that a process may use between a round and its stop, and between its restart and the next.
const CPU_AROUND_A_STOP: Duration = Duration::from_millis(300);

static CGROUPS: LazyLock<Cgroups> = LazyLock::new(Cgroups::mounted);

/// What is kept of one job between rounds. Whether it is suspended is in its ledger.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct JobSuspension {
    /// The job's latest update or round.
    pub seen: Nanos,
    /// The job was suspended for all the time since its last update.
    #[serde(skip)]
    pub holds_figures: bool,
    /// The process that is looked at first: the latest that was found running.
    #[serde(skip)]
    probe: Option<ProcessKey>,
    /// The sum of the CPU clocks at the latest round, and how far it had moved since the round before.
    #[serde(skip)]
    cpu: Option<(Duration, Duration)>,
    #[serde(skip)]
    is_urgent: bool,
    /// When the processes' states were last read.
    #[serde(skip)]
    read: Nanos,
}

/// The rounds over all jobs.
#[derive(Default)]
pub(super) struct SuspensionWatch {
    latest: Nanos,
    has_jobs: bool,
    /// The daemon's own wait has been cut short since the latest round, as a stop or a freeze does.
    pub was_interrupted: bool,
}

impl SuspensionWatch {
    pub fn due(&self) -> Option<Nanos> {
        self.has_jobs.then(|| self.latest.after(MAX_PERIOD))
    }

    /// Makes a round if one is due. Gives whether any job was suspended or resumed, and so needs an update now.
    pub fn check<'a>(&mut self, jobs: impl Iterator<Item = &'a mut Job>, now: Nanos) -> bool {
        if now.since(self.latest) < MIN_PERIOD {
            return false;
        }
        let (was_interrupted, mut changed) = (std::mem::take(&mut self.was_interrupted), false);
        let mut watched = Vec::new();
        for job in jobs.filter(|job| job.ended().is_none()) {
            let processes = job.suspendable();
            if processes.is_empty() && !job.usage.ledger.is_suspended() {
                continue;
            }
            let has_hardly_run = read_clocks(job, &processes);
            let was_away = job.suspension.seen != Nanos(0) && now.since(job.suspension.seen) > ABSENCE;
            // The daemon of `gputally run` is stopped or frozen together with its job, and can only tell afterwards.
            let was_stopped_too = job.lifecycle.launcher.is_some_and(|command| {
                // Both signs are taken in every round, so that neither is left for a later stop.
                let (command_was_stopped, was_continued) = (was_stopped(command), take_sigcont());
                // A stop interrupts nothing if it finds the daemon at work. A freeze sends no signal.
                let shared_a_stop = if was_continued { command_was_stopped } else { was_interrupted };
                was_away && shared_a_stop && has_hardly_run
            });
            if was_stopped_too {
                job.usage.ledger.suspend(job.suspension.seen);
                (job.suspension.holds_figures, job.suspension.is_urgent, changed) = (true, true, true);
            }
            // Nothing says when a job resumed while the daemon was away, so none of that time is left out.
            let resumed = if was_away && !was_stopped_too { job.suspension.seen } else { now };
            job.suspension.seen = now;
            watched.push((job, processes, resumed));
        }
        (self.latest, self.has_jobs) = (now, !watched.is_empty());
        watched.sort_by_key(|(job, ..)| (Reverse(job.suspension.is_urgent), job.suspension.read));
        let urgent = watched.iter().filter(|(job, ..)| job.suspension.is_urgent).count().min(URGENT_READS);
        // With few jobs every round reads them all, which finds a stop a round sooner than the clocks do.
        if watched.len() > ROUTINE_READS {
            watched.retain(|(job, ..)| {
                let state = &job.suspension;
                let has_run = state.cpu.is_some_and(|(_, moved)| !moved.is_zero());
                state.is_urgent || !has_run || now.since(state.read) > WHILE_RUNNING
            });
        }
        for (index, (job, processes, resumed)) in watched.into_iter().enumerate() {
            let is_suspended = job.usage.ledger.is_suspended();
            // A job that may have resumed cannot wait, or its work would be left out.
            if index < urgent + ROUTINE_READS || is_suspended && job.suspension.is_urgent {
                let found = job.suspension.read_states(&processes, is_suspended, now);
                changed |= found != is_suspended;
                if found {
                    job.usage.ledger.suspend(now);
                    job.suspension.cpu = Some((cpu_time(&processes), Duration::ZERO));
                    job.suspension.holds_figures |= is_suspended;
                } else if is_suspended {
                    job.usage.ledger.end_suspension(resumed);
                    job.suspension.holds_figures = resumed == now;
                }
            }
        }
        changed
    }
}

/// Reads the clocks, and notes whether they suggest a change. Gives whether they have moved no more than they
/// would have around a stop.
fn read_clocks(job: &mut Job, processes: &[ProcessKey]) -> bool {
    let (is_suspended, state) = (job.usage.ledger.is_suspended(), &mut job.suspension);
    state.probe = state.probe.filter(|probe| processes.contains(probe)).or(processes.first().copied());
    let read =
        if is_suspended || job.lifecycle.launcher.is_some() { processes } else { state.probe.as_slice() };
    let sum = cpu_time(read);
    let (before, earlier_move) = state.cpu.unwrap_or_default();
    let moved = sum.abs_diff(before);
    state.cpu = Some((sum, moved));
    state.is_urgent |=
        if is_suspended { !moved.is_zero() } else { moved.is_zero() && !earlier_move.is_zero() };
    let allowed = CPU_AROUND_A_STOP.saturating_mul(read.len().try_into().unwrap_or(u32::MAX));
    sum.minus(before) <= allowed.plus(earlier_move.saturating_mul(3))
}

fn cpu_time(processes: &[ProcessKey]) -> Duration {
    processes.iter().filter_map(|process| process.pid.cpu_time()).fold(Duration::ZERO, Additive::plus)
}

impl JobSuspension {
    /// Whether all of the processes are stopped or frozen.
    fn read_states(&mut self, processes: &[ProcessKey], is_suspended: bool, now: Nanos) -> bool {
        // A tracer stops a process at every system call, so its stop counts only if the process has not run.
        let has_not_run = self.cpu.is_some_and(|(_, moved)| moved.is_zero());
        let (mut processes, probe) = (processes.to_vec(), self.probe);
        processes.sort_by_key(|&process| Some(process) != probe);
        if is_suspended && has_not_run {
            processes.truncate(1);
        }
        let (running, any_stopped) = batch(move || {
            let mut states = processes.iter().filter_map(|&it| Some((it, is_stopped(it, has_not_run)?)));
            let mut any_stopped = false;
            let running = states.find(|&(_, is_stopped)| {
                any_stopped |= is_stopped;
                !is_stopped
            });
            (running.map(|(process, _)| process), any_stopped)
        });
        (self.probe, self.read, self.is_urgent) = (running.or(probe), now, false);
        any_stopped && running.is_none()
    }
}

/// `None` for a process that has no say: one that has ended, or the scheduler's own, which it leaves running.
fn is_stopped(process: ProcessKey, counts_tracer: bool) -> Option<bool> {
    let Some(stat) = Stat::of(process.pid) else { return process.pid.is_stuck().then_some(false) };
    let state = match stat.state {
        _ if !stat.is_of(process) => return None,
        'Z' => Stat::of_second_thread(process.pid)?.state,
        state => state,
    };
    let is_stopped = state == 'T' || state == 't' && counts_tracer || CGROUPS.is_frozen(process.pid);
    (is_stopped || !is_schedulers_command(&stat.command)).then_some(is_stopped)
}

/// Whether a child of this process has been stopped or continued since the last call.
fn was_stopped(child: ProcessKey) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::NOHANG;
    let wait = |pid| rustix::process::waitid(WaitId::Pid(pid), options).ok()?;
    child.pid.for_kernel().and_then(wait).is_some()
}
