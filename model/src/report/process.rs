//! A process in a job's report.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_abi::codes::{Level, Role, Runtime, State, Status};
use serde::{Deserialize, Serialize};

use super::{DeviceIdentity, StateTimes, Step, Totals};
use crate::{DeviceCounts, HostSums, Nanos, ProcessNumber, RankSums, RegionTime};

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
    pub ended: Option<(SystemTime, ProcessEnd)>,
    /// Its measured span. Zero while it has none.
    pub elapsed: Duration,
    /// Its lanes' time. `None` while it has no span: without a segment, or inside `MPI_Init`.
    pub host: Option<HostSums>,
    /// Its name in the job's timeline, and the end of its span there.
    #[serde(default, rename = "trail")]
    pub timeline_key: Option<(ProcessNumber, Nanos)>,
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
    /// Its stays in regions, each with its index into [`Job::regions`](super::Job::regions).
    pub regions: Vec<(usize, RegionTime)>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessEnd {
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
    /// What it was doing at the reading.
    pub doing: ThreadActivity,
    /// Whether it is a lane of its own.
    pub role: Role,
    /// Its own time in each state, over its whole life.
    pub time: StateTimes,
}

/// What a thread is doing.
#[derive(Clone, Debug)]
pub struct ThreadActivity {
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
    pub device: Arc<DeviceIdentity>,
    /// Whether the process has used it, rather than just seen it.
    pub used: bool,
    /// What this process ran on it, if that is traced.
    pub counts: Option<DeviceCounts>,
    /// Commands given and not yet ended, where the runtime allows that to be told.
    pub in_flight: Option<u64>,
    /// The memory that it holds there, where the driver says.
    pub memory_bytes: Option<u64>,
}

impl Process {
    /// Ends the process at the time when a daemon last saw it.
    pub fn mark_lost(&mut self, last_seen: SystemTime) {
        self.ended = Some((last_seen, ProcessEnd::Unseen));
        self.threads = Vec::new();
        self.totals.pinned_bytes = self.totals.pinned_bytes.map(|_| 0);
        self.regions.iter_mut().for_each(|(_, stay)| stay.open = false);
    }
}
