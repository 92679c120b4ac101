//! A job's GPU allocation, CPU time and memory.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::DeviceId;

/// How it is known that a job holds a device, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AllocationEvidence {
    /// An operator registered the device.
    Registration,
    /// The kubelet has given the device to the pod.
    Kubelet,
    /// The job's device cgroup lists the device.
    DeviceCgroup,
    /// The container's engine has put the device's file in it.
    DeviceFiles,
    /// The scheduler's environment variables name the device. The job's user can change those.
    Variables,
}

/// A job's claim on devices. Each of its devices says whether it is one of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// The strongest evidence that there is. Weaker evidence is passed over.
    pub evidence: AllocationEvidence,
    /// For how long the daemon has known the job to run.
    pub held: Duration,
    /// How many more devices it holds that cannot be identified, and why.
    pub unconfirmed: Option<(u32, Arc<str>)>,
    /// The devices that the job holds now, or may hold, according to sources that only root can write.
    pub reserved: Vec<DeviceId>,
}

/// A job's CPU time and memory, as the kernel counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// User and system time.
    pub cpu: Option<Duration>,
    /// Whether `cpu` is the cgroup's count, rather than the sum over the processes that were seen.
    #[serde(rename = "is_cgroups")]
    pub cpu_from_cgroup: bool,
    /// The job's memory at the latest reading. `None` once it has ended.
    pub memory_bytes: Option<u64>,
    /// The most memory at any reading.
    pub peak_memory_bytes: Option<u64>,
}

/// A process's place in its job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// A Slurm step, or a pod's container.
    pub name: Option<Arc<str>>,
    /// Slurm's number for the task among the step's on this node.
    pub task: Option<u32>,
}

/// The label of a job that Slurm has given this many shards of its GPUs.
pub const SHARDS_LABEL: &str = "slurm_shards";
/// The label of a job that may use this percentage of its GPU through MPS.
pub const MPS_LABEL: &str = "slurm_mps_percentage";
