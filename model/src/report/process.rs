//! A process in a job's report.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_abi::codes::{Level, Role, Runtime, State, Status};
use serde::{Deserialize, Serialize};

use super::{DeviceIdentity, StateTimes, Step, Totals};
use crate::process_facts::ExitStatus;
use crate::{DeviceCounts, HostSums, Nanos, ProcessNumber, RankSums, RegionTime};

/// A process, from its first runtime call until it exits or calls `exec`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    /// In the daemon's PID namespace.
    pub pid: u32,
    /// The process's user.
    pub uid: u32,
    /// The process's name.
    pub command: Arc<str>,
    /// The process's rank, where its launcher gave one.
    pub rank: Option<u32>,
    /// The rank that started the process, if that is only its helper, as a data loader's worker is.
    #[serde(default)]
    pub worker_of: Option<u32>,
    /// `MPI_Comm_spawn` started the process, so its rank counts among those that were spawned with it.
    #[serde(default)]
    pub is_spawned: bool,
    /// The process is a rank of `torch.distributed`, and so matters to the verdict even if it calls no runtime.
    #[serde(default)]
    pub is_torch_rank: bool,
    /// The process's place in its job, where its cgroup tells.
    pub step: Step,
    /// How much the process measures. `None` if it has no segment, so that it is known only from outside.
    pub level: Option<Level>,
    /// When the process first called a runtime, or a driver first listed it.
    pub started: SystemTime,
    /// When and how the process ended. `None` while it runs.
    pub ended: Option<(SystemTime, ProcessEnd)>,
    /// The process's exit status. `None` while it runs, and where that is unknown.
    #[serde(default)]
    pub exit: Option<ExitStatus>,
    /// The process's latest runtime call, where that is known.
    #[serde(default)]
    pub last_call: Option<Arc<str>>,
    /// The process's measured span. Zero while it has none.
    pub elapsed: Duration,
    /// The time of the process's lanes. `None` while it has no span: without a segment, or inside `MPI_Init`.
    pub host: Option<HostSums>,
    /// The process's number in the job's timeline, and the end of its span there.
    #[serde(default, rename = "trail")]
    pub timeline_key: Option<(ProcessNumber, Nanos)>,
    /// The process's main lane, if it is an MPI rank.
    pub mpi: Option<RankSums>,
    /// What the process's threads did, without folding them into lanes.
    pub totals: Totals,
    /// The runtimes that the process has used.
    pub runtimes: Arc<[Adapter]>,
    /// The process's living threads that have called a runtime. Empty once it has ended.
    #[serde(skip)]
    pub threads: Vec<Thread>,
    /// The process's local-to-unique map.
    pub devices: Vec<ProcessDevice>,
    /// Why some local ordinals cannot be resolved from the process's environment variables.
    pub unmapped_reason: Option<Arc<str>>,
    /// The process's time in each region, with the region's index into [`Job::regions`](super::Job::regions).
    /// Those that are open are in the order in which it entered them.
    pub regions: Vec<(usize, RegionTime)>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessEnd {
    /// The process called `exit`, `_exit` or `quick_exit`.
    Exited,
    /// The process ended without such a call, as by a signal.
    Killed,
    /// The process called `exec`.
    Replaced,
    /// The process has no segment, and no driver lists it any more.
    LeftDevices,
    /// The process ended while no daemon was watching, or was not found again by the next.
    Unseen,
    /// The process's job ended while it ran.
    Outlived,
}

/// The status of the shim's adapter for a runtime in one process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// The runtime.
    pub runtime: Runtime,
    /// The adapter's status.
    pub status: Status,
    /// What the adapter misses, and what to do about it.
    pub reason: Arc<str>,
}

/// A thread that has called a runtime.
#[derive(Clone, Debug)]
pub struct Thread {
    /// What the thread was doing at the reading.
    pub activity: ThreadActivity,
    /// Whether the thread is a lane of its own.
    pub role: Role,
    /// The thread's own time in each state, over its whole life.
    pub time: StateTimes,
}

/// What a thread is doing.
#[derive(Clone, Debug)]
pub struct ThreadActivity {
    /// The thread's ID, in the process's own PID namespace.
    pub thread: u32,
    /// `None` if the thread is stopped in the middle of a change.
    pub state: Option<State>,
    /// The call that the thread is in.
    pub call: Option<Arc<str>>,
    /// For how long the thread has been in that state.
    pub state_age: Duration,
    /// The time since one of the thread's calls last made progress, if one ever did.
    pub progress_age: Option<Duration>,
}

/// One entry of a process's local-to-unique map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessDevice {
    /// The runtime and the process's number for the device in it. `None` where a driver lists the
    /// process on the device, and nothing tells what it calls it.
    pub local: Option<(Runtime, u32)>,
    /// The device's identity, with its evidence.
    pub device: Arc<DeviceIdentity>,
    /// Whether the process has used the device, rather than just seen it.
    pub used: bool,
    /// What this process ran on the device, if that is traced.
    pub counts: Option<DeviceCounts>,
    /// Commands given and not yet ended, where the runtime allows that to be told.
    pub in_flight: Option<u64>,
    /// The memory that the process holds there, where the driver says.
    pub memory_bytes: Option<u64>,
}

impl Process {
    /// An estimate of the bytes that the process takes without its threads, in memory and as JSON.
    pub fn size_estimate(&self) -> usize {
        256 * (4 + self.devices.len() + self.regions.len())
    }

    /// Ends the process at the time when a daemon last saw it.
    pub fn mark_lost(&mut self, last_seen: SystemTime) {
        self.ended = Some((last_seen, ProcessEnd::Unseen));
        self.threads = Vec::new();
        self.totals.pinned_bytes = self.totals.pinned_bytes.map(|_| 0);
        self.regions.iter_mut().for_each(|(_, time)| time.open = false);
    }
}
