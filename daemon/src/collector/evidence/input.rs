//! What a verdict is gathered from: a job, and the moment.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::process_facts::ExitStatus;
use gputally_model::report::{self, Allocation, Gap, JobId, Totals};
use gputally_model::verdict::watch::WorkThresholds;
use gputally_model::{Additive, DeviceSums, Nanos, ProcessName, ProcessNumber, Sums, Timeline};

use crate::collector::context::{PollContext, REPORT_COPIES};
use crate::collector::lifecycle::Lifecycle;
use crate::collector::process::Process;
use crate::collector::usage::Usage;
use crate::os::tasks::KnownPids;
use crate::os::{Pid, ProcessKey};
use crate::settings::Verdicts;
use crate::stacks::Targets;

/// The bounds of the time between two judgements. Short thresholds shorten it.
pub(super) const MIN_TICK: Duration = Duration::from_millis(100);
pub(super) const MAX_TICK: Duration = Duration::from_secs(1);

/// The fields of a job's [report](report::Job) that its verdict rests on.
pub(crate) struct Figures<'a> {
    pub id: &'a JobId,
    pub record: u64,
    pub uid: u32,
    pub started: SystemTime,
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
    /// Whether the job was cancelled, where that is known: `gputally run` got a signal, or the pod was deleted.
    pub was_signalled: Option<bool>,
    /// Under `gputally run`: how the command ended.
    pub command_status: Option<ExitStatus>,
}

/// A job as it is in one poll.
pub(crate) struct Subject<'a> {
    pub view: &'a Figures<'a>,
    pub running: &'a BTreeMap<ProcessNumber, Box<Process>>,
    pub listed: &'a BTreeMap<ProcessNumber, Arc<report::Process>>,
    pub usage: &'a Usage,
    pub lifecycle: &'a Lifecycle,
    /// The latest reports of the group's other pods on this node, oldest first.
    pub peers: &'a [&'a report::Job],
    /// The bytes of memory that the job may still take.
    pub room: usize,
}

impl Subject<'_> {
    /// The running processes that are [members](is_member).
    pub(super) fn members(&self) -> impl Iterator<Item = (&Process, &report::Process)> {
        let all = self
            .running
            .iter()
            .filter_map(|(process_number, process)| Some((&**process, &**self.listed.get(process_number)?)));
        all.filter(|(_, view)| is_member(view))
    }

    /// Whether the job has ranks, so that its other processes are only helpers.
    pub(super) fn has_ranks(&self) -> bool {
        self.listed.values().any(|process| process.rank.is_some())
    }

    /// Whether a process that has ended was a pod's probe or `kubectl exec`. Those inherit the pod's rank.
    pub(super) fn is_probe_or_exec(&self, ended: &report::Process) -> bool {
        let is_main = |other: &Arc<report::Process>| {
            is_member(other)
                && other.ended.is_none()
                && other.rank == ended.rank
                && other.started < ended.started
        };
        self.lifecycle.labels.contains_key(report::pod::POD) && self.listed.values().any(is_main)
    }

    pub(super) fn stack_targets(&self) -> Targets {
        stack_targets(self.view.record, self.view.uid, self.running, self.listed, self.lifecycle)
    }

    pub(super) fn known_pids(&self) -> KnownPids {
        Arc::new(self.members().map(|(process, _)| process.identity.pid).collect())
    }
}

/// A launcher that has only asked what devices there are is no member.
pub(super) fn is_member(process: &report::Process) -> bool {
    process.host.is_some()
        || process.totals.startup.is_some()
        || process.level.is_none()
        || process.is_torch_rank
}

/// Whether a process is a rank of `torch.distributed` that makes no calls of MPI or for a device.
pub(super) fn is_on_cpu(process: &report::Process) -> bool {
    process.is_torch_rank && process.totals.startup.is_none() && !process.devices.iter().any(|it| it.used)
}

/// The processes from which a reading of a job's stacks starts.
pub(crate) fn stack_targets(
    record: u64,
    uid: u32,
    running: &BTreeMap<ProcessNumber, Box<Process>>,
    listed: &BTreeMap<ProcessNumber, Arc<report::Process>>,
    lifecycle: &Lifecycle,
) -> Targets {
    let members = running.keys().filter_map(|number| listed.get(number)).filter(|view| is_member(view));
    let roots = running.values().map(|process| ProcessKey::of(&process.identity));
    let roots = roots.chain(lifecycle.root()).chain(lifecycle.members.iter().copied()).collect();
    Targets { record, uid, measured: members.map(|view| (Pid(view.pid), view.rank)).collect(), roots }
}

pub(super) fn name_of(process: &report::Process) -> ProcessName {
    ranked_name_of(process, None)
}

/// The rank that MPI gives counts for more than the launcher's. A spawned rank's number is another rank's too.
pub(super) fn ranked_name_of(process: &report::Process, mpi_rank: Option<u32>) -> ProcessName {
    ProcessName { rank: mpi_rank.or(process.rank).filter(|_| !process.is_spawned), pid: process.pid }
}

/// The commands that have ended on a device.
pub(super) fn commands(device: &DeviceSums) -> u64 {
    let counts = device.counts.iter().flat_map(|it| [it.kernels, it.collectives, it.copies, it.fills]);
    counts.fold(0, Additive::plus)
}

/// One judgement of one job.
pub(super) struct Tick<'a> {
    pub poll: &'a PollContext<'a>,
    pub settings: &'a Verdicts,
    pub now: Nanos,
    /// The time since the last tick, or zero if the daemon was away.
    pub elapsed: Duration,
    /// The bytes that readings of MPI's and NCCL's tables may still take.
    pub room: Cell<usize>,
}

impl Tick<'_> {
    /// Takes room for a reading, if there is enough.
    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        let left = self.room.get().checked_sub(bytes.saturating_mul(REPORT_COPIES));
        self.room.set(left.unwrap_or(0));
        left.is_some()
    }

    /// The time without progress before a process is first sampled, and the least between two samples.
    pub(super) fn sample_period(&self) -> Duration {
        (self.settings.thresholds().diagnose_after() / 4).max(Duration::from_millis(250))
    }

    pub(super) fn work_thresholds(&self) -> WorkThresholds {
        WorkThresholds {
            active_cpu: self.settings.active_cpu,
            horizon: self.settings.thresholds().diagnose_after(),
        }
    }
}
