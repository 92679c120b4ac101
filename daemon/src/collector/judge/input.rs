//! What the judge is given of a job, and of the moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::{self, Allocation, Gap, JobId, Totals};
use gputally_model::verdict::ProcessName;
use gputally_model::{Nanos, ProcessNumber, Sums, Timeline};

use crate::collector::context::PollContext;
use crate::collector::lifecycle::Lifecycle;
use crate::collector::process::Process;
use crate::collector::usage::Usage;
use crate::os::tasks::KnownPids;
use crate::settings::Verdicts;

/// The bounds of the time between two judgements. Short thresholds shorten it.
pub(super) const SHORTEST_TICK: Duration = Duration::from_millis(100);
pub(super) const LONGEST_TICK: Duration = Duration::from_secs(1);

/// The fields of a job's [report](report::Job) that its verdict rests on.
pub(crate) struct Figures<'a> {
    pub id: &'a JobId,
    pub uid: u32,
    pub ended: Option<SystemTime>,
    pub elapsed: Duration,
    pub timeline: &'a Timeline,
    pub sums: &'a Sums,
    pub totals: &'a Totals,
    pub allocation: Option<&'a Allocation>,
    pub gaps: &'a [Gap],
    pub local_ranks: u32,
    pub total_ranks: Option<u32>,
    pub nodes: Option<u32>,
    /// All of the job's processes are stopped or frozen.
    pub is_suspended: bool,
    /// The time for which the job has been suspended so far.
    pub suspended: Duration,
    /// Under `gputally run`: whether `run` itself got a terminating signal, so that the job was cancelled.
    pub was_signalled: Option<bool>,
}

/// A job as it is in one round.
pub(crate) struct Subject<'a> {
    pub view: &'a Figures<'a>,
    pub running: &'a BTreeMap<ProcessNumber, Process>,
    pub listed: &'a BTreeMap<ProcessNumber, Arc<report::Process>>,
    pub usage: &'a Usage,
    pub lifecycle: &'a Lifecycle,
}

impl Subject<'_> {
    /// The running processes that [count](counts).
    pub(super) fn members(&self) -> impl Iterator<Item = (&Process, &report::Process)> {
        let all =
            self.running.iter().filter_map(|(serial, process)| Some((process, &**self.listed.get(serial)?)));
        all.filter(|(_, view)| counts(view))
    }

    pub(super) fn known_pids(&self) -> KnownPids {
        Arc::new(self.members().map(|(process, _)| process.identity.pid).collect())
    }
}

/// A launcher that has only asked what devices there are does not count.
pub(super) fn counts(process: &report::Process) -> bool {
    process.host.is_some() || process.totals.startup.is_some() || process.level.is_none()
}

pub(super) fn who(process: &report::Process) -> ProcessName {
    ProcessName { rank: process.rank, pid: process.pid }
}

/// One judgement of one job.
pub(super) struct Tick<'a> {
    pub poll: &'a PollContext<'a>,
    pub settings: &'a Verdicts,
    pub now: Nanos,
    /// Since when the daemon has watched the job without a break.
    pub watched_since: Nanos,
}

impl Tick<'_> {
    pub(super) fn was_away(&self) -> bool {
        self.watched_since == self.now
    }

    /// The time between two looks at a process, which is several of the kernel's jiffies at the least.
    pub(super) fn look_period(&self) -> Duration {
        (self.settings.stall_after / 20).max(Duration::from_millis(250))
    }
}
