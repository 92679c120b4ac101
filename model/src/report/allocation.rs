//! What a job holds, and what it takes of the host.

use std::sync::Arc;
use std::time::Duration;

use crate::DeviceId;
use serde::{Deserialize, Serialize};

use super::Job;

/// How it is known that a job holds a device, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AllocationEvidence {
    /// An operator registered it.
    Registration,
    /// The job's device cgroup lists it.
    DeviceCgroup,
    /// The scheduler's variables name it. The job's user can change those.
    Variables,
}

/// A job's claim on devices. Each of its devices says whether it is one of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// The strongest evidence that there is. Weaker evidence is passed over.
    pub evidence: AllocationEvidence,
    /// For how long the daemon has known the job to run.
    pub held: Duration,
    /// How many more devices it holds that cannot be told, and why.
    pub unconfirmed: Option<(u32, Arc<str>)>,
    /// The devices that it holds now, or may hold, on the word of root alone.
    pub reserved: Vec<DeviceId>,
}

impl Job {
    /// Whether it holds the device now.
    pub fn holds(&self, device: &DeviceId) -> bool {
        let Some(allocation) = self.allocation.as_ref().filter(|_| self.ended.is_none()) else {
            return false;
        };
        (allocation.evidence == AllocationEvidence::Variables || allocation.reserved.contains(device))
            && self.devices.iter().any(|own| own.allocated && own.device.id == *device)
    }
}

/// A job's CPU time and memory, as the kernel counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// User and system time.
    pub cpu: Option<Duration>,
    /// Whether that is its cgroup's count, rather than the sum over the processes that were seen.
    pub is_cgroups: bool,
    /// Its memory at the latest look. `None` once it has ended.
    pub memory_bytes: Option<u64>,
    /// The most at any look.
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
