//! Who may see what.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use derive_more::Display;
use gputally_model::report::{Event, Job, JobId};
use tonic::Status;

use crate::handles::Handles;
use crate::history::Scope;
use crate::os::steady_clock::uptime;
use crate::snapshot::Snapshot;

pub type Answer<T> = Result<T, Status>;

/// One call. It answers from one snapshot, and reaches jobs only through its [`Caller`].
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub handles: &'a Handles,
    pub snapshot: &'a Arc<Snapshot>,
    pub caller: &'a Caller,
}

#[derive(Clone, Debug, Display)]
pub enum Origin {
    /// A process on the host, or in a container that counts as the host.
    #[display("user {_0}")]
    User(u32),
    /// A process in any other container. Its user ID is the container's choice, and gives it nothing.
    #[display("user {_0}")]
    Container(u32, Arc<ContainerJob>),
    /// A process that the daemon could not examine, and which sees no job.
    #[display("user {_0}")]
    Unknown(u32),
    /// A client that has shown a certificate, and so sees every job.
    #[display("a client at {_0}")]
    Host(IpAddr),
}

/// The one job that a caller in a container sees.
#[derive(Debug)]
pub struct ContainerJob {
    id: String,
    /// The job's user, where each user has a job of that name.
    uid: Option<u32>,
    /// An event from before the boot is of another job with the same ID.
    booted: SystemTime,
}

impl ContainerJob {
    pub fn new(id: String, uid: Option<u32>) -> Self {
        Self { id, uid, booted: SystemTime::now() - uptime() }
    }

    fn is(&self, id: &str, owner: u32) -> bool {
        match (id.strip_prefix(&self.id), self.uid) {
            (Some(rest), Some(uid)) => uid == owner && (rest.is_empty() || rest == format!("@{uid}")),
            (rest, _) => rest == Some(""),
        }
    }
}

/// The client of a connection, as the kernel or its certificate named it on connecting.
#[derive(Clone, Debug, Display)]
#[display("{origin}")]
pub struct Caller {
    pub origin: Origin,
    pub is_operator: bool,
}

/// Those who share one set of [limits](super::limits) on the Unix socket.
#[derive(PartialEq, Eq, Hash)]
pub enum LimitKey {
    User(u32),
    Container(String),
}

impl Caller {
    pub const ROOT: Self = Self { origin: Origin::User(0), is_operator: true };

    pub fn unknown(uid: u32) -> Self {
        Self { origin: Origin::Unknown(uid), is_operator: false }
    }

    /// Containers that root has made share user IDs, so each has limits of its own. Those that a user can
    /// make in any number count against that user.
    pub fn limit_key(&self, uid: u32) -> LimitKey {
        let Origin::Container(_, job) = &self.origin else { return LimitKey::User(uid) };
        let is_engines = ["docker:", "podman:", "k8s:"].iter().any(|source| job.id.starts_with(source));
        match job.id.rsplit_once('@').map(|(_, maker)| maker.parse()) {
            None if is_engines => LimitKey::Container(job.id.clone()),
            Some(Ok(maker)) => LimitKey::User(maker),
            _ => LimitKey::User(uid),
        }
    }

    /// Refuses a change to anyone but an operator.
    pub fn may(&self, change: &str) -> Answer<()> {
        Err(Status::permission_denied(match self.origin {
            _ if self.is_operator => return Ok(()),
            Origin::User(_) => format!("only root and the operators' group may {change}"),
            Origin::Container(_, ref job) => format!(
                "a caller in a container, as you are in {}, may not {change}; do it on the host, or name \
                 the container in trusted_containers",
                job.id
            ),
            Origin::Unknown(_) => format!(
                "a caller whose process the daemon cannot see may not {change}; give the daemon the host's \
                 PID namespace, and call from the process that connected"
            ),
            Origin::Host(_) => format!("only the certificates in tcp.operators may {change}"),
        }))
    }

    pub fn sees_all(&self) -> bool {
        self.is_operator || matches!(self.origin, Origin::Host(_))
    }

    /// Whether the caller may see the stacks of the jobs that they see. A certificate alone makes nobody an owner.
    pub fn sees_stacks(&self) -> bool {
        self.is_operator || !matches!(self.origin, Origin::Host(_))
    }

    fn sees_id(&self, id: &str, owner: u32) -> bool {
        match &self.origin {
            _ if self.sees_all() => true,
            Origin::User(uid) => *uid == owner,
            Origin::Container(_, job) => job.is(id, owner),
            Origin::Unknown(_) | Origin::Host(_) => false,
        }
    }

    pub fn sees(&self, job: &Job) -> bool {
        self.sees_id(job.id.as_str(), job.uid)
            || job.alias.as_ref().is_some_and(|alias| self.sees_id(alias, job.uid))
    }

    pub fn sees_event(&self, event: &Event) -> bool {
        match (event.owner, &self.origin) {
            (Some(owner), Origin::User(uid)) => self.is_operator || owner == *uid,
            (Some(_), _) => self.sees_all() || self.jobs_in(event).next().is_some(),
            (None, _) => true,
        }
    }

    /// Those of an event's jobs that the caller may be told of.
    pub fn jobs_in<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = &'a JobId> {
        let is_earlier = matches!(&self.origin, Origin::Container(_, job) if event.time < job.booted);
        let seen = event.jobs.iter().filter(move |(id, uid)| !is_earlier && self.sees_id(id.as_str(), *uid));
        seen.map(|(id, _)| id)
    }

    /// The stored jobs that the caller sees, if any. A container's job is in memory, and a stored one with
    /// its ID may be another's.
    pub fn stored_jobs(&self, snapshot: &Snapshot) -> Option<Scope> {
        let uid = match self.origin {
            _ if self.sees_all() => None,
            Origin::User(uid) => Some(uid),
            _ => return None,
        };
        Some(Scope { uid, taken: snapshot.taken })
    }

    pub fn jobs<'a>(&self, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a Arc<Job>> {
        snapshot.jobs.iter().filter(move |job| self.sees(job))
    }

    /// Another user's job gets the same answer as one that does not exist.
    pub fn job<'a>(&self, snapshot: &'a Snapshot, id: &str) -> Result<&'a Arc<Job>, Status> {
        snapshot.job(id).filter(|job| self.sees(job)).ok_or_else(|| {
            let id: String = id.chars().take(200).collect();
            let scope = self.scope();
            Status::not_found(format!("no job \"{id}\"{scope}; `gputally jobs --all` lists them"))
        })
    }

    /// Words that tell a caller that there may be more than they see.
    pub fn scope(&self) -> &'static str {
        match self.origin {
            _ if self.sees_all() => "",
            Origin::Container(..) => " that this container may see",
            Origin::Unknown(_) => " for a caller whose process the daemon cannot see",
            _ => " of yours",
        }
    }
}
