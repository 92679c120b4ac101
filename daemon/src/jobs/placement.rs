//! The key of a job, and a process's place in it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Names a job. No claim of a process can put two users in one job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobKey {
    /// The job's ID, unless another job has that already.
    pub name: String,
    /// The user who is trusted for the name: root for a scheduler's job, whoever owns that.
    pub uid: u32,
    /// Tells apart a user's jobs of one name, where their source gives a name out again.
    pub instance: u64,
}

/// Where a resolver puts a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub key: JobKey,
    /// The job's cgroup, if the job lives as long as that has processes.
    pub cgroup: Option<String>,
    /// That cgroup's user, where the kernel tells.
    pub owner: Option<u32>,
    /// Only the process itself says that it was in that cgroup.
    pub is_claimed: bool,
    pub step: Option<Arc<str>>,
    pub task: Option<u32>,
}

impl From<JobKey> for Placement {
    fn from(key: JobKey) -> Self {
        Self { key, cgroup: None, owner: None, is_claimed: false, step: None, task: None }
    }
}
