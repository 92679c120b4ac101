//! All that the daemon knows at one moment. A snapshot never changes, and shares with the one
//! before it whatever has ended.
//!
//! Commands, call and region names, reasons and runtime-only device names are jobs' own text: valid UTF-8,
//! but with any control characters still in it.

mod allocation;
mod event;
mod gaps;
mod judgement;
mod stored;
mod totals;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_abi::codes::{Level, Role, Runtime, State, Status};
use gputally_model::{
    DeviceCounts, DeviceId, HostSums, Nanos, RankSums, RegionSums, Serial, Stay, Sums, Timeline,
};
use serde::{Deserialize, Serialize};

pub use self::allocation::{Allocation, AllocationEvidence, Resources, Step};
pub use self::event::{Event, EventKind, RecentEvents};
pub use self::gaps::{Gap, Refusal};
pub use self::judgement::Judgement;
pub use self::totals::{Dropped, Drops, StateCalls, StateTimes, Totals};
use crate::collector::Registrar;
use crate::devices::{Control, Inventory, PciAddress, Resolved, Vendor};
use crate::history::History;
use crate::jobs::Registration;
use crate::server::Refusals;

/// The node, its devices and its jobs.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// When its figures were read.
    pub taken: SystemTime,
    /// The machine and the daemon.
    pub node: Arc<Node>,
    /// What the drivers say, and how their back ends fare.
    pub inventory: Arc<Inventory>,
    /// The inventory's cards in its order, then the devices that only a runtime knows.
    pub devices: Vec<Device>,
    /// Running and finished jobs, oldest first.
    pub jobs: Vec<Arc<Job>>,
    /// Segments accepted since the start.
    pub segments_accepted: u64,
    /// Segments refused since the start, by cause. Causes that never came up are left out.
    pub refusals: Vec<(Refusal, u64)>,
    /// Finished jobs that were forgotten to bound memory.
    pub jobs_forgotten: u64,
    /// What threads have been seen to do since then.
    pub glance: Arc<Glance>,
    /// The latest events.
    pub events: Arc<RecentEvents>,
}

impl Snapshot {
    pub(crate) fn empty(node: Arc<Node>) -> Self {
        Self {
            taken: node.started,
            node,
            inventory: Arc::default(),
            devices: Vec::new(),
            jobs: Vec::new(),
            segments_accepted: 0,
            refusals: Vec::new(),
            jobs_forgotten: 0,
            glance: Arc::default(),
            events: Arc::default(),
        }
    }

    /// A process's threads, each with the latest that is known of its doings.
    pub fn threads<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = (&'a Thread, &'a Doing)> {
        let later = self.glance.get(&process.pid).map_or(&[][..], Vec::as_slice);
        process.threads.iter().enumerate().map(move |(index, thread)| {
            (thread, later.get(index).filter(|it| it.thread == thread.doing.thread).unwrap_or(&thread.doing))
        })
    }

    /// The job with this ID, else the latest with this alias.
    pub fn job(&self, id: &str) -> Option<&Arc<Job>> {
        let by_alias = || self.jobs.iter().rfind(|job| job.alias.as_deref() == Some(id));
        self.jobs.iter().find(|job| job.id.as_str() == id).or_else(by_alias)
    }
}

/// The doings of running processes' [threads](Process::threads), by PID.
pub type Glance = HashMap<u32, Vec<Doing>>;

/// What does not change while the daemon runs.
#[derive(Clone, Debug)]
pub struct Node {
    /// The host's name.
    pub hostname: String,
    /// When the daemon started.
    pub started: SystemTime,
    /// Where ended jobs and earlier events are, unless none are kept.
    pub(crate) history: Option<History>,
    /// Takes operators' orders about jobs.
    pub(crate) registrar: Registrar,
    /// Lets go of the drivers for an operator.
    pub(crate) drivers: Control,
    /// What the API has refused for its limits.
    pub(crate) refusals: Arc<Refusals>,
    /// Closes when the collector stops. Waiting for that on the snapshots would wake a thread for each.
    pub(crate) life: tokio::sync::watch::Receiver<()>,
}

/// A device of the node. [`Inventory::card`] has its readings, unless only a runtime knows it.
#[derive(Clone, Debug)]
pub struct Device {
    /// The node-unique ID.
    pub id: DeviceId,
    /// The product's name.
    pub name: String,
    /// Its maker, if there is a back end for it.
    pub vendor: Option<Vendor>,
    /// Its PCI address.
    pub pci: Option<PciAddress>,
    /// The part of its energy that went to no job, if it has a reading of that.
    pub unattributed_joules: Option<f64>,
    /// The jobs with a running process that uses it, as indices into [`Snapshot::jobs`].
    pub jobs: Vec<usize>,
}

/// A job's ID, such as `run:4711` or `session:12`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub(crate) Arc<str>);

impl JobId {
    /// The text of the ID.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

/// One user's processes that belong together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Unique in the snapshot.
    pub id: JobId,
    /// Unique in the history, where an ID can come again. A later job has a greater one.
    pub record: u64,
    /// When these figures were taken.
    pub updated: SystemTime,
    /// Its owner.
    pub uid: u32,
    /// The command line given to `run`, else the name of its first process.
    pub command: Arc<str>,
    /// When it was first seen at work.
    pub started: SystemTime,
    /// When it ended. `None` while it runs.
    pub ended: Option<SystemTime>,
    /// The measured span, or from `started` on where nothing was measured.
    pub elapsed: Duration,
    /// The sums over the whole span. Its `devices` match this job's, one for one.
    pub sums: Sums,
    /// Gives the sums of windows, whose `devices` match this job's too.
    pub timeline: Timeline,
    /// Its processes' own totals, added up.
    pub totals: Totals,
    /// The devices that it has held or used, in the order in which that became known.
    pub devices: Vec<JobDevice>,
    /// Its running processes and the latest of those that have ended, in the order of discovery.
    pub processes: Vec<Arc<Process>>,
    /// Ended processes that are no longer listed. They stay in every sum.
    pub unlisted_processes: u64,
    /// The MPI ranks seen on this node.
    pub ranks_here: u32,
    /// The ranks on all nodes, where the launcher said.
    pub ranks_total: Option<u32>,
    /// Another ID of the same job.
    pub alias: Option<Arc<str>>,
    /// What an operator has said of its processes.
    #[serde(skip)]
    pub(crate) registration: Option<Registration>,
    /// The number of its nodes, where its scheduler said.
    pub nodes: Option<u32>,
    /// Its claim on devices, where anything tells of one.
    pub allocation: Option<Allocation>,
    /// Its CPU time and memory.
    pub resources: Resources,
    /// What was not seen.
    pub gaps: Vec<Gap>,
    /// Its regions, in the order in which they were first seen.
    pub regions: Vec<Region>,
    /// Its verdict.
    pub judgement: Arc<Judgement>,
}

/// The regions of one name in all of a job's processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    /// Unique in the job.
    pub name: Arc<str>,
    /// The sums over the whole job.
    pub totals: RegionSums,
}

/// A device that a job has held or used. Its time and counts are in [`Job::sums`], at the same index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDevice {
    /// Which device it is.
    pub device: Arc<Resolved>,
    /// Whether the job is known to hold it, or to have held it.
    pub allocated: bool,
    /// How that is known.
    pub evidence: Option<AllocationEvidence>,
    /// Whether a process of the job has been seen on it.
    pub used: bool,
    /// The most memory that the job's processes held at once, where the driver says.
    pub peak_memory_bytes: Option<u64>,
}

/// A process, from its first runtime call until it exits or calls `exec`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    /// In the daemon's PID namespace.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
    /// Its name.
    pub command: Arc<str>,
    /// Its rank, where its launcher gave one.
    pub rank: Option<u32>,
    /// Its place in its job, where its cgroup tells.
    pub step: Step,
    /// How much it measures. `None` if it has no segment, so that only a driver knows of it.
    pub level: Option<Level>,
    /// When it first called a runtime, or a driver first listed it.
    pub started: SystemTime,
    /// When and how it ended. `None` while it runs.
    pub ended: Option<(SystemTime, End)>,
    /// Its measured span. Zero while it has none.
    pub elapsed: Duration,
    /// Its lanes' time. `None` while it has no span: without a segment, or inside `MPI_Init`.
    pub host: Option<HostSums>,
    /// Its name in the job's timeline, and the end of its span there.
    #[serde(default)]
    pub trail: Option<(Serial, Nanos)>,
    /// Its main lane, if it is an MPI rank.
    pub mpi: Option<RankSums>,
    /// What its threads did, without folding them into lanes.
    pub totals: Totals,
    /// The runtimes that it has used.
    pub runtimes: Arc<[Adapter]>,
    /// Its living threads that have called a runtime. Empty once it has ended.
    #[serde(skip)]
    pub threads: Vec<Thread>,
    /// Its local-to-unique map.
    pub devices: Vec<ProcessDevice>,
    /// Why some of its ordinals cannot be told from its variables.
    pub unmapped_reason: Option<Arc<str>>,
    /// Its stays in regions, each with its index into [`Job::regions`].
    pub regions: Vec<(usize, Stay)>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// It called `exit`, `_exit` or `quick_exit`.
    Exited,
    /// It ended without such a call, as by a signal.
    Killed,
    /// It called `exec`.
    Replaced,
    /// It has no segment, and no driver lists it any more.
    LeftDevices,
    /// It ended while no daemon was watching, or was not found again by the next.
    Unseen,
    /// Its job ended while it ran.
    Outlived,
}

/// How the shim's adapter for a runtime fares in one process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// The runtime.
    pub runtime: Runtime,
    /// Its status.
    pub status: Status,
    /// What it misses, and what to do about it.
    pub reason: Arc<str>,
}

/// A thread that has called a runtime.
#[derive(Clone, Debug)]
pub struct Thread {
    /// What it was doing at the reading. [`Snapshot::threads`] may know better.
    pub doing: Doing,
    /// Whether it is a lane of its own.
    pub role: Role,
    /// Its own time in each state, over its whole life.
    pub time: StateTimes,
}

/// What a thread is doing.
#[derive(Clone, Debug)]
pub struct Doing {
    /// Its ID, in the process's own PID namespace.
    pub thread: u32,
    /// `None` if it is stopped in the middle of a change.
    pub state: Option<State>,
    /// The call that it is in.
    pub call: Option<Arc<str>>,
    /// For how long it has been in that state.
    pub state_age: Duration,
    /// The time since a call of its last made progress, if one ever did.
    pub progress_age: Option<Duration>,
}

/// One entry of a process's local-to-unique map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessDevice {
    /// The runtime and the process's number for the device in it. `None` where a driver lists the
    /// process on the device, and nothing tells what it calls it.
    pub local: Option<(Runtime, u32)>,
    /// Which device it is, and on what evidence.
    pub device: Arc<Resolved>,
    /// Whether the process has used it, rather than just seen it.
    pub used: bool,
    /// What this process ran on it, if that is traced.
    pub counts: Option<DeviceCounts>,
    /// Commands given and not yet ended, where the runtime allows that to be told.
    pub in_flight: Option<u64>,
    /// The memory that it holds there, where the driver says.
    pub memory_bytes: Option<u64>,
}
