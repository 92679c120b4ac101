//! Names the caller at the other end of the Unix socket.

use anyhow::Context;
use gputally_model::report::Job;
use nix::unistd::Group;
use procfs::process::Process;
use tokio::net::unix::UCred;

use super::access::{Caller, ContainerJob, Origin};
use crate::jobs::{Containers, Location, Placement};
use crate::os::{Pid, ProcessInfo, numbers};
use crate::settings::Settings;
use crate::snapshot::Snapshot;

/// The ID of the group that has this name or number.
pub fn group_id(name: &str) -> anyhow::Result<u32> {
    let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    let missing = || format!("there is no group \"{name}\"; create it with `groupadd`, or give its number");
    named.or(name.parse().ok()).with_context(missing)
}

/// The site's rules on who is who.
pub struct Identifier {
    operators_group: Option<u32>,
    containers: Containers,
}

impl Identifier {
    /// Reads the cgroups' mounts and the daemon's own surroundings, once.
    pub fn new(operators_group: Option<u32>, settings: &Settings) -> Self {
        Self { operators_group, containers: Containers::new(settings) }
    }

    /// Operators see every job. They are root, the daemon's own user, and the members of a group if one is named.
    fn is_operator(&self, peer: UCred, pid: Pid) -> bool {
        let is_listed = |group| {
            pid.read("status").is_ok_and(|status| numbers(&status, "Groups:").any(|own| own == group))
        };
        [0, rustix::process::geteuid().as_raw()].contains(&peer.uid())
            || self.operators_group.is_some_and(|group| peer.gid() == group || is_listed(group))
    }

    /// The caller, if the process that comes with it proves to be the [sender](super::sender). `None` if the
    /// peer is exiting, or is outside the daemon's PID namespace.
    pub(super) fn identify(&self, peer: UCred, snapshot: &Snapshot) -> Option<(Caller, Process)> {
        let opened = Process::new(peer.pid()?).ok()?;
        let pid = Pid(opened.pid.try_into().ok()?);
        let process = ProcessInfo { uid: peer.uid(), ..ProcessInfo::of(pid)? };
        let (origin, is_operator) = match self.containers.locate(&process)? {
            Location::Host => (Origin::User(peer.uid()), self.is_operator(peer, pid)),
            Location::Container(job) => {
                (Origin::Container(peer.uid(), container_job(job, &process, snapshot).into()), false)
            }
        };
        Some((Caller { origin, is_operator }, opened))
    }
}

/// As in the collector, a registration comes before any other way of grouping.
fn container_job(placement: Placement, process: &ProcessInfo, snapshot: &Snapshot) -> ContainerJob {
    let Placement { key, cgroup, .. } = placement;
    let running = || snapshot.jobs.iter().rev().map(|job| &**job).filter(|job| job.ended.is_none());
    let takes = |job: &&Job| snapshot.registrations.get(&job.id).is_some_and(|it| it.takes(process, job.uid));
    let has_alias = |job: &&Job| job.alias.as_deref() == Some(&key.name);
    match running().find(takes).or_else(|| running().find(has_alias)) {
        Some(job) => ContainerJob::new(job.id.to_string(), None),
        None => ContainerJob::new(key.name, cgroup.is_none().then_some(key.uid)),
    }
}
