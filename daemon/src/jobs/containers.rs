//! Whether a client of the API is in a container, and in which job.
//!
//! Only files of `/proc` that every user may read are used, so the answer needs no capability.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::Arc;

use super::cgroups::{Cgroups, is_within};
use super::placement::Placement;
use super::resolver::Resolver;
use crate::os::{Lock, Pid, ProcessInfo, guarded, numbers};
use crate::settings::Settings;

/// Where a process runs.
pub(crate) enum Location {
    /// On the host, in the daemon's own container or pod, or in a container that the site trusts.
    Host,
    /// In any other container, as part of this job.
    Container(Placement),
}

pub(crate) struct Containers {
    cgroups: Arc<Cgroups>,
    /// The isolation of the daemon and of process 1. They differ if the daemon is in a container with the host's PIDs.
    hosts: Vec<Isolation>,
    /// Jobs' IDs and cgroups' paths.
    trusted: Vec<String>,
}

/// What a container has of its own. A mount namespace alone is no sign of one: systemd's services and
/// Slurm's jobs have private mounts on the host's root file system.
#[derive(PartialEq)]
struct Isolation {
    has_own_pids: bool,
    uid_map: String,
    /// The device and the directory that are mounted at `/`.
    root: Option<[Vec<u8>; 2]>,
}

impl Containers {
    pub fn new(settings: &Settings) -> Self {
        let hosts = [std::process::id(), 1].into_iter().filter_map(|pid| Isolation::of(Pid(pid), |_| true));
        Self {
            cgroups: Arc::new(Cgroups::mounted().with_flux_user(&settings.jobs)),
            hosts: hosts.collect(),
            trusted: settings.trusted_containers.clone(),
        }
    }

    /// `None` for a process that is exiting, or whose files cannot be read.
    pub fn locate(&self, process: &ProcessInfo) -> Option<Location> {
        let cgroups = process.cgroups.as_deref()?;
        let is_known_map = |map: &str| self.hosts.iter().any(|host| host.uid_map == map);
        let isolation = Isolation::of(process.pid, is_known_map)?;
        if !self.cgroups.has_foreign_container(cgroups)
            && (self.hosts.contains(&isolation) || self.cgroups.is_sidecar(cgroups))
        {
            return Some(Location::Host);
        }
        let job = Resolver::Node(Arc::clone(&self.cgroups)).resolve(process, |_| true)?;
        let is_named = |name: &String| match name.starts_with('/') {
            true => is_within(cgroups, name),
            false => *name == job.key.name,
        };
        Some(if self.trusted.iter().any(is_named) { Location::Host } else { Location::Container(job) })
    }
}

impl Isolation {
    /// Any user can make a long table of mounts in a user namespace, so the table is read only where
    /// `needs_root` holds for the map of user IDs.
    fn of(pid: Pid, needs_root: impl Fn(&str) -> bool) -> Option<Self> {
        // A kernel without user namespaces has no such file.
        let uid_map = String::from_utf8(pid.read("uid_map").unwrap_or_default()).ok()?;
        let has_own_pids = numbers(&pid.read("status").ok()?, "NSpid:").count() > 1;
        let root =
            if needs_root(&uid_map) { guarded(Lock::Mounts, move || root_mount(pid)).ok()? } else { None };
        Some(Self { has_own_pids, uid_map, root })
    }
}

/// The device and the directory that are mounted as a process's root.
fn root_mount(pid: Pid) -> io::Result<Option<[Vec<u8>; 2]>> {
    for line in BufReader::new(File::open(format!("/proc/{pid}/mountinfo"))?).split(b'\n') {
        let line = line?;
        let fields: Vec<_> = line.split(|&byte| byte == b' ').take(5).collect();
        if let [_, _, device, directory, b"/"] = fields[..] {
            return Ok(Some([device.to_vec(), directory.to_vec()]));
        }
    }
    Ok(None)
}

#[test]
fn a_callers_mounts_are_read_only_if_needed_and_not_while_their_lock_is_stuck() {
    let own = Pid(std::process::id());
    assert!(Isolation::of(own, |_| true).is_some());

    let (_release, held) = std::sync::mpsc::channel::<()>();
    let held = std::sync::Mutex::new(held);
    let stuck = guarded(Lock::Mounts, move || Ok(crate::os::lock(&held).recv()));
    assert_eq!(stuck.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert!(Isolation::of(own, |_| true).is_none());
    assert!(Isolation::of(own, |_| false).is_some_and(|it| it.root.is_none()));
}
