//! Which job a process belongs to. A new scheduler is one more [`Resolver`].

mod identity;
mod run;
mod session;

use serde::{Deserialize, Serialize};

pub(crate) use identity::{Identity, Pid, Stat, WayIn, descends_from, environment_later, proc_is_ours};
pub use run::run_tag;
pub(crate) use run::{Run, Runs};
pub(crate) use session::Sessions;

/// Names a job. Two users never share one, whatever their processes claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobKey {
    /// The job's ID, unless another job has that already.
    pub name: String,
    pub uid: u32,
    /// Tells apart a user's jobs of one name, where their source gives a name out again.
    pub instance: u64,
}

/// One way of grouping processes into jobs. The collector takes the first answer.
pub(crate) trait Resolver: Send {
    /// The process's job, if it is one of this kind.
    fn resolve(&self, process: &Identity) -> Option<JobKey>;
}
