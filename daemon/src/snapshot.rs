//! All that the daemon knows at one moment. A snapshot never changes, and shares with the one
//! before it whatever has ended.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::{DeviceIdentity, Event, Job, JobId, Process, Thread, ThreadActivity};
use gputally_model::{DeviceId, Nanos};

use crate::devices::Inventory;
use crate::jobs::{Registration, pod_gpus};
use crate::kubernetes::Pods;
use crate::segments::Refusal;

/// No query gets older states of threads, and none makes the collector read them more often.
const MAX_THREADS_AGE: Duration = Duration::from_millis(200);

/// The node, its devices and its jobs.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// When the figures were read.
    pub taken: SystemTime,
    /// The machine and the daemon.
    pub node: Arc<Node>,
    /// What the drivers say, and how their back ends fare.
    pub inventory: Arc<Inventory>,
    /// The inventory's GPUs in its order, then the devices that only a runtime knows.
    pub devices: Vec<Device>,
    /// Running and finished jobs, oldest first.
    pub jobs: Vec<Arc<Job>>,
    /// What operators have said of the running jobs' processes.
    pub(crate) registrations: HashMap<JobId, Registration>,
    /// `None` on a node without Kubernetes.
    pub(crate) pods: Option<Arc<Pods>>,
    /// Segments accepted since the start.
    pub segments_accepted: u64,
    /// Segments refused since the start, by cause. Causes that never came up are left out.
    pub refusals: Vec<(Refusal, u64)>,
    /// Finished jobs that were forgotten to bound memory.
    pub jobs_forgotten: u64,
    /// The threads' states from a later quick poll.
    pub thread_states: Arc<ThreadStates>,
    /// When the threads' states were read, by either kind of poll.
    pub(crate) threads_read: Nanos,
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
            registrations: HashMap::new(),
            pods: None,
            segments_accepted: 0,
            refusals: Vec::new(),
            jobs_forgotten: 0,
            thread_states: Arc::default(),
            threads_read: Nanos(0),
            events: Arc::default(),
        }
    }

    /// Whether a query that came at this time may have the threads' states as they are.
    pub(crate) fn has_fresh_threads(&self, asked: Nanos) -> bool {
        asked.since(self.threads_read) < MAX_THREADS_AGE
    }

    /// A process's threads, each with its latest known state.
    pub fn threads<'a>(
        &'a self,
        process: &'a Process,
    ) -> impl Iterator<Item = (&'a Thread, &'a ThreadActivity)> {
        let later = self.thread_states.get(&process.pid).map_or(&[][..], Vec::as_slice);
        process.threads.iter().enumerate().map(move |(index, thread)| {
            (
                thread,
                later.get(index).filter(|it| it.thread == thread.activity.thread).unwrap_or(&thread.activity),
            )
        })
    }

    /// The devices that running jobs hold, or may hold, by evidence that only root can give.
    pub fn reserved(&self) -> impl Iterator<Item = &DeviceId> {
        let running = self.jobs.iter().filter(|job| job.ended.is_none());
        let of_jobs =
            running.filter_map(|job| job.allocation.as_ref()).flat_map(|allocation| &allocation.reserved);
        // A pod holds its GPUs from before it starts.
        let pods = self.pods.iter().flat_map(|pods| pods.all());
        of_jobs.chain(pods.flat_map(|pod| pod_gpus(&pod.gpu_ids(), &self.inventory).gpus).map(|gpu| &gpu.id))
    }

    /// The job with this ID, else the latest with this alias.
    pub fn job(&self, id: &str) -> Option<&Arc<Job>> {
        let by_alias = || self.jobs.iter().rfind(|job| job.alias.as_deref() == Some(id));
        self.jobs.iter().find(|job| job.id.as_str() == id).or_else(by_alias)
    }
}

/// The states of running processes' [threads](Process::threads), by PID.
pub type ThreadStates = HashMap<u32, Vec<ThreadActivity>>;

/// What does not change while the daemon runs.
#[derive(Clone, Debug)]
pub struct Node {
    pub hostname: String,
    /// When the daemon started.
    pub started: SystemTime,
}

/// A device of the node. [`Inventory::gpu`] has its readings, unless only a runtime knows it.
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Device {
    #[deref]
    pub identity: Arc<DeviceIdentity>,
    /// The part of the device's energy that went to no job, if there is a reading of it.
    pub unattributed_joules: Option<f64>,
    /// The jobs with a running process that uses the device, as indices into [`Snapshot::jobs`].
    pub jobs: Vec<usize>,
}

/// The events that are still in memory.
#[derive(Clone, Debug, Default)]
pub struct RecentEvents {
    /// Every event with a greater sequence number is in `events`.
    pub after: u64,
    /// The greatest sequence number that has been pushed out of `events`, or zero.
    pub displaced: u64,
    /// Oldest first.
    pub events: VecDeque<Arc<Event>>,
}

impl RecentEvents {
    /// The sequence number that the next event will pass.
    pub fn latest(&self) -> u64 {
        self.events.back().map_or(self.after, |event| event.sequence.max(self.after))
    }

    /// The events with a greater sequence number.
    pub fn since(&self, sequence: u64) -> impl Iterator<Item = &Arc<Event>> {
        self.events.range(self.events.partition_point(|event| event.sequence <= sequence)..)
    }
}
