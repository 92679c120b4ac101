//! Who may see what.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use nix::unistd::Group;
use tokio::net::unix::UCred;
use tonic::Status;

use crate::Snapshot;
use crate::snapshot::Job;

/// Those who see every job: root, the daemon's own user, and the members of a group if one is named.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operators {
    group: Option<u32>,
}

/// The operators' group could not be looked up.
#[derive(Debug, thiserror::Error)]
#[error("there is no group \"{0}\"; create it with `groupadd`, or give its number")]
pub struct UnknownGroup(String);

impl Operators {
    /// With the group that has this name or number.
    pub fn with_group(name: &str) -> Result<Self, UnknownGroup> {
        let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
        let group = named.or(name.parse().ok()).ok_or_else(|| UnknownGroup(name.to_owned()))?;
        Ok(Self { group: Some(group) })
    }

    pub(super) fn identify(self, peer: UCred) -> Caller {
        let in_group =
            |group| peer.gid() == group || supplementary_groups(peer).is_some_and(|all| all.contains(&group));
        let own = rustix::process::geteuid().as_raw();
        Caller {
            origin: Origin::User(peer.uid()),
            is_operator: [0, own].contains(&peer.uid()) || self.group.is_some_and(in_group),
        }
    }
}

fn supplementary_groups(peer: UCred) -> Option<Vec<u32>> {
    let status = procfs::process::Process::new(peer.pid()?).ok()?.status().ok()?;
    // By now the PID may be another user's.
    (status.euid == peer.uid()).then_some(status.groups)
}

#[derive(Clone, Copy, Debug)]
enum Origin {
    User(u32),
    /// It has shown a certificate, and so sees every job.
    Host(IpAddr),
}

/// The client of a connection, as the kernel or its certificate named it on connecting.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    origin: Origin,
    pub is_operator: bool,
}

impl fmt::Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin {
            Origin::User(uid) => write!(out, "user {uid}"),
            Origin::Host(address) => write!(out, "a client at {address}"),
        }
    }
}

impl Caller {
    pub const ROOT: Self = Self { origin: Origin::User(0), is_operator: true };

    pub fn remote(address: IpAddr, is_operator: bool) -> Self {
        Self { origin: Origin::Host(address), is_operator }
    }

    /// Refuses a change to anyone but an operator.
    pub fn may(self, change: &str) -> Result<(), Status> {
        let who = match self.origin {
            _ if self.is_operator => return Ok(()),
            Origin::User(_) => "root and the operators' group",
            Origin::Host(_) => "the certificates in tcp.operators",
        };
        Err(Status::permission_denied(format!("only {who} may {change}")))
    }

    pub fn sees(self, job: &Job) -> bool {
        self.sees_user(job.uid)
    }

    pub fn sees_user(self, uid: u32) -> bool {
        self.only_user().is_none_or(|own| own == uid)
    }

    /// The one user whose jobs the caller sees, unless it is everyone's.
    pub fn only_user(self) -> Option<u32> {
        match self.origin {
            Origin::User(uid) if !self.is_operator => Some(uid),
            _ => None,
        }
    }

    pub fn jobs(self, snapshot: &Snapshot) -> impl Iterator<Item = &Arc<Job>> {
        snapshot.jobs.iter().filter(move |job| self.sees(job))
    }

    /// Another user's job gets the same answer as one that does not exist.
    pub fn job<'a>(self, snapshot: &'a Snapshot, id: &str) -> Result<&'a Arc<Job>, Status> {
        snapshot.job(id).filter(|job| self.sees(job)).ok_or_else(|| {
            let id: String = id.chars().take(200).collect();
            let hint = match id.parse::<u64>() {
                Ok(_) => format!("an ID begins with its kind, as in slurm:{id}, and "),
                Err(_) => String::new(),
            };
            Status::not_found(format!(
                "no job \"{id}\"{}; {hint}`gputally jobs --all` lists them",
                self.scope()
            ))
        })
    }

    /// Words that tell a caller that there may be more than they see.
    pub fn scope(self) -> &'static str {
        if self.only_user().is_none() { "" } else { " of yours" }
    }
}
