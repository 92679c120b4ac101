//! The job of `gputally run`.

use super::{Identity, JobKey, Pid, Resolver, descends_from};
use crate::segments::monotonic;

const PID_BITS: u32 = 32;

/// A value for `GPUTALLY_RUN`: this process's ID, and above it the time. An ID alone comes again,
/// and is often the same in every container.
pub fn run_tag() -> u64 {
    monotonic().0 << PID_BITS | u64::from(std::process::id())
}

/// A run is named after the process ID of `gputally run` itself.
fn key(tag: u64, uid: u32) -> JobKey {
    JobKey { name: format!("run:{}", tag % (1 << PID_BITS)), uid, instance: tag >> PID_BITS }
}

/// Every run, as the node's daemon sees them. A false claim moves a process only among its own user's jobs.
pub(crate) struct Runs;

impl Resolver for Runs {
    fn resolve(&self, process: &Identity) -> Option<JobKey> {
        process.run.map(|run| key(run, process.uid))
    }
}

/// One command and all that it starts, as the run's private daemon sees them.
pub(crate) struct Run {
    root: Pid,
    key: JobKey,
}

impl Run {
    pub fn new(root: Pid) -> Self {
        Self { root, key: key(std::process::id().into(), rustix::process::geteuid().as_raw()) }
    }

    pub fn key(&self) -> &JobKey {
        &self.key
    }
}

impl Resolver for Run {
    /// Orphans and dead processes have no ancestry, but only the command was told of the socket.
    fn resolve(&self, process: &Identity) -> Option<JobKey> {
        let told = process.registered && [self.key.uid, 0].contains(&process.uid);
        (told || descends_from(process.pid, self.root)).then(|| self.key.clone())
    }
}
