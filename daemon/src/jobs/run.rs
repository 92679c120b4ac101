//! The job of `gputally run`.

use std::sync::LazyLock;
use std::time::Duration;

use super::placement::JobKey;
use crate::os::{Discovery, Pid, ProcessInfo, Stat, descends_from, monotonic};

const PID_BITS: u32 = 32;

/// A value for `GPUTALLY_RUN`: this process's ID, and above it the time. An ID alone comes again,
/// and is often the same in every container.
pub fn run_tag() -> u64 {
    monotonic().0 << PID_BITS | u64::from(std::process::id())
}

/// The CPU time of the children that this process has waited for since the first call. The process may have
/// had others, before an `exec`.
pub(crate) fn waited_cpu() -> Option<Duration> {
    fn total() -> Option<Duration> {
        Stat::of(Pid(std::process::id())).map(|stat| stat.children_cpu)
    }
    static BEFORE: LazyLock<Option<Duration>> = LazyLock::new(total);
    let before = (*BEFORE)?;
    total()?.checked_sub(before)
}

/// A run is named after the process ID of `gputally run` itself.
pub(super) fn key(tag: u64, uid: u32) -> JobKey {
    JobKey { name: format!("run:{}", tag % (1 << PID_BITS)), uid, instance: tag >> PID_BITS }
}

/// One command and all that it starts, as the run's private daemon sees them.
pub(crate) struct Run {
    pub root: Pid,
    pub key: JobKey,
}

impl Run {
    pub fn new(root: Pid) -> Self {
        Self { root, key: key(std::process::id().into(), rustix::process::geteuid().as_raw()) }
    }

    /// Orphans and dead processes have no ancestry. But only the command was told of the socket, and
    /// the sweep looks only at its descendants.
    pub fn takes(&self, process: &ProcessInfo) -> bool {
        let is_trusted = match process.discovery {
            Some(Discovery::Socket) => [self.key.uid, 0].contains(&process.uid),
            Some(Discovery::Sweep) => true,
            None => false,
        };
        is_trusted || descends_from(process.pid, self.root)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_the_sweep_found_stays_in_the_run_once_it_is_gone() {
        let own = Pid(std::process::id());
        let (run, gone) =
            (Run::new(own), ProcessInfo { pid: Pid(u32::MAX), ..ProcessInfo::of(own).unwrap() });
        assert!(!run.takes(&gone));
        assert!(run.takes(&ProcessInfo { discovery: Some(Discovery::Sweep), ..gone }));
    }
}
