//! A job's last progress, and what its processes have done since.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::{Dropped, Gap};
use gputally_model::stacks::{ProcessStacks, StackFacts};
use gputally_model::verdict::watch::SlotSample;
use gputally_model::verdict::{PowerDraw, ProcessEvidence, ProcessState};
use gputally_model::{Additive, Nanos, ProcessNumber, mpi_state, nccl_state};
use serde::{Deserialize, Serialize};

use super::auxiliary::Auxiliaries;
use super::blocked::BlockedRanks;
use super::devices::Devices;
use super::input::{Subject, Tick, commands};
use super::member::Member;
use crate::os::cpu_time;

/// The CPU time after which a tick samples no more of a job's processes.
const SLICE: Duration = Duration::from_millis(40);
/// Sampling may take this much CPU time in a burst.
const BURST: Duration = Duration::from_millis(500);
/// In the long run, sampling takes at most one part in this many of a core.
const BUDGET_PARTS: u32 = 200;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    /// The latest moment at which the job made progress, or may have.
    pub latest: Nanos,
    /// The job's time in suspension up to then.
    suspended: Duration,
    /// The device commands that had ended at the last tick.
    commands: u64,
    #[serde(rename = "processes")]
    members: BTreeMap<ProcessNumber, Member>,
    /// What `latest` was when the members' states began.
    states_from: Nanos,
    #[serde(skip)]
    auxiliaries: Auxiliaries,
    #[serde(skip)]
    blocked: BlockedRanks,
    /// When the ranks' waits and the auxiliary processes were last read.
    #[serde(skip)]
    read: Nanos,
    /// The CPU time that sampling has taken, and that the budget has not yet made up for.
    #[serde(skip)]
    debt: Duration,
}

impl Progress {
    /// Takes note of progress that no slot shows.
    pub fn note(&mut self, job: &Subject, now: Nanos) {
        (self.latest, self.suspended) = (now, job.view.suspended);
    }

    /// A process's slots, as the last update read them.
    pub fn slots(&self, process: ProcessNumber) -> &[SlotSample] {
        self.members.get(&process).map_or(&[], |member| &member.slots)
    }

    /// Tells each process what its stacks show.
    pub fn take_stacks(&mut self, job: &Subject, stacks: &[ProcessStacks]) {
        for (process, view) in job.members() {
            self.members.entry(process.number()).or_default().take_stacks(StackFacts::of(view.pid, stacks));
        }
    }

    /// Whether some process has changed its state since its stacks were read.
    pub fn has_stale_stacks(&self) -> bool {
        self.members.values().any(Member::has_stale_stacks)
    }

    /// Reads the processes' progress, and gives the time for which the job has run without any.
    pub fn update(&mut self, job: &Subject, tick: &Tick) -> Duration {
        let count = self.members.len();
        self.members.retain(|number, _| job.running.contains_key(number));
        if self.members.len() < count {
            // The CPU time of a process that has ended goes to its launcher, which must not seem to compute.
            self.auxiliaries = Auxiliaries::default();
        }
        let (before, has_ranks) = (self.latest, job.has_ranks());
        for (process, view) in job.members() {
            let own = self.members.entry(process.number()).or_default().progress(process, view, tick);
            let start = (!has_ranks || view.rank.is_some()).then_some(process.started);
            self.latest = own.into_iter().chain(start).fold(self.latest, Nanos::max);
        }
        let dropped = job.view.totals.drops.get(Dropped::VendorRecords);
        let ended = job.view.sums.devices.iter().map(commands).fold(dropped, Additive::plus);
        if std::mem::replace(&mut self.commands, ended) != ended {
            self.latest = tick.now;
        }
        // A date that is converted from ticks again can move a little, so only a later one starts anew.
        if self.latest.since(self.states_from) > tick.sample_period() / 2 {
            self.members.values_mut().for_each(Member::reset);
            (self.states_from, self.auxiliaries, self.read) = (self.latest, Auxiliaries::default(), Nanos(0));
        }
        if self.latest > before {
            self.suspended = job.view.suspended;
        }
        tick.now.since(self.latest).minus(job.view.suspended.minus(self.suspended))
    }

    /// Samples the processes that are due, and says what each does. Until that is worth its cost, only of those long in MPI.
    pub fn processes(&mut self, job: &Subject, quiet_for: Duration, tick: &Tick) -> Vec<ProcessEvidence> {
        if job.view.is_suspended {
            self.members.values_mut().for_each(Member::skip_interval);
        }
        let has_signal = job.members().any(|(process, _)| process.has_segment() || process.is_torch_rank);
        if !has_signal || job.members().any(|(it, _)| it.is_missed()) {
            return Vec::new();
        }
        self.debt = self.debt.minus(tick.elapsed / BUDGET_PARTS);
        if quiet_for < tick.sample_period() {
            let began = cpu_time();
            let blocked = self.blocked.evidence(job, &self.members, self.debt < BURST, tick);
            self.debt += cpu_time() - began;
            return blocked;
        }
        if self.debt < BURST && !job.view.is_suspended {
            let began = cpu_time();
            self.sample(job, quiet_for, began, tick);
            self.debt += cpu_time() - began;
        }
        let is_refused = job.view.gaps.iter().any(|gap| matches!(gap, Gap::Refused { .. }));
        let each = job.members().filter_map(|(process, view)| {
            let mut evidence = self.members.get(&process.number())?.evidence(process, view, tick);
            if job.view.is_suspended {
                evidence.state = ProcessState::Stopped;
            } else if is_refused && matches!(evidence.state, ProcessState::Still { .. }) {
                evidence.state =
                    ProcessState::Unknown("may wait for a process whose segment was refused".into());
            }
            Some(evidence)
        });
        each.chain(self.auxiliaries.evidence()).collect()
    }

    fn sample(&mut self, job: &Subject, quiet_for: Duration, began: Duration, tick: &Tick) {
        // The longer nothing has changed, the less often it is checked.
        let slow = (quiet_for / 5).min(tick.settings.stall_after / 20).max(tick.sample_period());
        let due = job.members().filter_map(|(process, view)| {
            let member = self.members.get(&process.number())?;
            let period = if member.has_moved() { tick.sample_period() } else { slow };
            (tick.now.since(member.sampled) >= period).then_some((member.sampled, process, view))
        });
        let mut due: Vec<_> = due.collect();
        if due.is_empty() {
            return;
        }
        due.sort_by_key(|(sampled, ..)| *sampled);
        let known = job.known_pids();
        if tick.now.since(self.read) >= tick.sample_period() {
            self.read = tick.now;
            for (process, view) in job.members() {
                self.members.entry(process.number()).or_default().read_peers(process, view, tick);
            }
            nccl_state::prune(self.members.values_mut().flat_map(|member| &mut member.nccl));
            let ranks = self.members.values_mut().filter_map(|member| member.mpi.as_mut()?.as_mut().ok());
            mpi_state::prune(&mut ranks.map(|rank| Arc::make_mut(&mut rank.state)).collect::<Vec<_>>());
            self.auxiliaries.sample(job, &known, tick);
        }
        for (index, (_, process, view)) in due.into_iter().enumerate() {
            if index > 0 && cpu_time() - began >= SLICE {
                break;
            }
            self.members.entry(process.number()).or_default().sample(process, view, &known, tick);
        }
    }
}

/// The readings of the busy device that draws the largest share of its limit.
pub(super) fn draw(job: &Subject, tick: &Tick) -> Option<PowerDraw> {
    PowerDraw::highest(job.members().filter_map(|(process, view)| Devices::of(process, view, tick).draw))
}
