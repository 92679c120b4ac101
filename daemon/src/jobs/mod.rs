//! Which job a process belongs to, and what its scheduler gave that job.
//!
//! A scheduler that makes cgroups is one module in `schedulers`. Any other way of grouping is one more [`Resolver`].

mod cgroups;
mod containers;
mod grant;
mod hearings;
mod identity;
mod pick;
mod registration;
mod run;
mod schedulers;
mod service;
mod session;
mod survey;
mod variables;

use std::sync::Arc;

pub(crate) use cgroups::Cgroups;
pub(crate) use containers::{Containers, Location};
pub(crate) use grant::{Grant, Meaning, Numbering, permitted_cards};
pub(crate) use identity::{
    Identity, Life, Pid, Stat, WayIn, descends_from, environment_later, numbers, proc_is_ours,
};
use identity::{file_later, user_of};
pub(crate) use pick::Wish;
pub(crate) use registration::{Enrolment, Registration};
pub use run::run_tag;
pub(crate) use run::{Run, waited_cpu};
use serde::{Deserialize, Serialize};
pub(crate) use survey::{Finding, Subject, Survey, can_own};
pub(crate) use variables::Variables;

/// Names a job. Two users never share one on their processes' own word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobKey {
    /// The job's ID, unless another job has that already.
    pub name: String,
    /// The user on whose word it rests: root for a scheduler's job, whoever owns that.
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

/// One way of grouping processes into jobs. The collector takes the first answer that it can accept.
pub(crate) trait Resolver: Send {
    /// The process's job, if it is one of this kind.
    fn resolve(&self, process: &Identity) -> Option<Placement>;
}

/// The resolvers of the node's daemon. The last places every process.
pub(crate) fn resolvers(cgroups: &Arc<Cgroups>) -> Vec<Box<dyn Resolver>> {
    let services = service::Services(Arc::clone(cgroups));
    vec![Box::new(Arc::clone(cgroups)), Box::new(run::Runs), Box::new(services), Box::new(session::Sessions)]
}
