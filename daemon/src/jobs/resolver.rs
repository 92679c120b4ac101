//! The ways in which processes are grouped into jobs.

use std::sync::Arc;

use super::cgroups::Cgroups;
use super::placement::{JobKey, Placement};
use super::run::{self, Run};
use crate::os::ProcessInfo;

pub(crate) enum Resolver {
    /// The node's daemon places every process.
    Node(Arc<Cgroups>),
    /// A private daemon places only those of its command.
    Run(Run),
}

impl Resolver {
    /// The first of the process's possible jobs that the caller `accepts`.
    pub fn resolve(&self, process: &ProcessInfo, accepts: impl Fn(&Placement) -> bool) -> Option<Placement> {
        let by_key = |key: Option<JobKey>| key.map(Placement::from).filter(&accepts);
        match self {
            Self::Run(run) => by_key(run.takes(process).then(|| run.key.clone())),
            Self::Node(cgroups) => cgroups
                .resolve(process)
                .filter(&accepts)
                // A false claim moves a process only among its own user's jobs.
                .or_else(|| by_key(process.run.map(|tag| run::key(tag, process.uid))))
                .or_else(|| by_key(service(cgroups, process)))
                .or_else(|| by_key(launch(process)))
                .or_else(|| by_key(Some(session(process)))),
        }
    }

    /// The schedulers' jobs that a process would be in, were it not for a container around them.
    pub fn nested(&self, process: &ProcessInfo) -> Vec<Placement> {
        match self {
            Self::Node(cgroups)
                if process.cgroups.as_ref().is_some_and(|it| cgroups.has_foreign_container(it)) =>
            {
                cgroups.nested(process)
            }
            _ => Vec::new(),
        }
    }
}

/// A systemd service of the system is a job for each user in it: one such as `cron` runs many users' programs.
fn service(cgroups: &Cgroups, process: &ProcessInfo) -> Option<JobKey> {
    // Without logind, those who log in stay in sshd's cgroup.
    if process.login_session.is_some() {
        return None;
    }
    let text = process.cgroups.as_ref().or(process.claimed_cgroups.as_ref())?;
    let unit = cgroups.memberships(text).find_map(|(hierarchy, path)| {
        let depth = path.iter().position(|directory| directory.ends_with(".service"))?;
        let unit = path[depth];
        let counts = unit.bytes().all(|byte| byte.is_ascii_graphic())
            && !unit.starts_with("user@")
            && !cgroups.is_in_foreign_container(&path[..depth])
            && !cgroups.is_own(&path[..=depth])
            && hierarchy.dir_owner(&path[..depth]) == Some(0);
        counts.then_some(unit)
    })?;
    Some(JobKey { name: format!("systemd:{unit}"), uid: process.uid, instance: 0 })
}

/// All that one `mpirun` or torchrun has started.
fn launch(process: &ProcessInfo) -> Option<JobKey> {
    let launcher = process.lineage.launcher?;
    Some(JobKey { name: format!("launch:{}", launcher.pid), uid: process.uid, instance: launcher.start_time })
}

/// The process's audit session, or its process session where there is none.
fn session(process: &ProcessInfo) -> JobKey {
    let name = match process.login_session {
        Some(session) => format!("session:{session}"),
        None => format!("sid:{}", process.process_session),
    };
    JobKey { name, uid: process.uid, instance: 0 }
}
