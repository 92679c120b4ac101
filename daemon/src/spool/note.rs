//! What Slurm's hooks write of one run of a job. Its times are uptimes too, which stay true when the clock is set.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::directory::check_owner;
use crate::commands::HookRun;
use crate::jobs::RegisterRequest;
use crate::os::steady_clock::{Stamp, SteadyClock, TOLERANCE, boot_id, uptime};

const MAX_BYTES: u64 = 64 << 10;

/// One run of a job on this node. Jobs outlive upgrades, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// Slurm's number for the job.
    pub job: u64,
    /// How often the job has been requeued.
    pub restarts: u32,
    /// The job's SLUID, from Slurm 26.05 on.
    pub sluid: Option<String>,
    /// The owner's name.
    pub user: String,
    /// The owner.
    pub uid: u32,
    /// The owner's group.
    pub gid: u32,
    /// Slurm's name for this node.
    pub node: String,
    /// The job's number of nodes.
    pub nodes: Option<u32>,
    /// The job's GPUs on this node, by Slurm's numbers or by UUID.
    pub devices: Option<Vec<String>>,
    /// When the Prolog ran, if it did.
    pub started: Option<SystemTime>,
    /// When the Epilog ran.
    pub ended: Option<SystemTime>,
    /// The same two moments, on a clock that cannot be set.
    #[serde(default)]
    pub uptimes: Uptimes,
}

/// The uptimes at which a job's Prolog and Epilog ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uptimes {
    boot: String,
    started: Option<Duration>,
    ended: Option<Duration>,
}

impl Note {
    /// The daemon's ID for the job.
    pub fn id(&self) -> String {
        format!("slurm:{}", self.job)
    }

    /// Reads a note, if only root can have written it.
    pub fn read(path: &Path) -> io::Result<Self> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        check_owner(&file.metadata()?)?;
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes).map(Self::corrected)?)
    }

    /// Notes that the Prolog runs now.
    pub fn start_now(self) -> Self {
        let uptimes = Uptimes { boot: boot_id(), started: Some(uptime()), ended: None };
        Self { started: Some(SystemTime::now()), uptimes, ..self }
    }

    /// Notes that the Epilog runs now.
    pub fn end_now(self) -> Self {
        let uptimes = Uptimes { boot: boot_id(), ended: Some(uptime()), ..self.uptimes };
        Self { ended: Some(SystemTime::now()).max(self.started), uptimes, ..self }
    }

    /// Makes the times of a note from this boot agree with the system's clock as it is now.
    fn corrected(mut self) -> Self {
        if self.uptimes.boot.is_empty() || self.uptimes.boot != boot_id() {
            self.uptimes = Uptimes::default();
        }
        let clock = SteadyClock::new();
        for (time, uptime) in
            [(&mut self.started, self.uptimes.started), (&mut self.ended, self.uptimes.ended)]
        {
            if let Some((noted, right)) = time.zip(uptime.map(|uptime| clock.at(uptime)))
                && noted.duration_since(right).unwrap_or_else(|early| early.duration()) > TOLERANCE
            {
                *time = Some(right);
            }
        }
        self
    }

    /// The note in the collector's terms.
    pub(super) fn into_run(self) -> HookRun {
        let job = RegisterRequest {
            id: self.id(),
            alias: self.sluid.map(|sluid| format!("slurm:{sluid}")),
            uid: self.uid,
            devices: self.devices,
            nodes: self.nodes,
            ..RegisterRequest::default()
        };
        let stamp = |time: Option<SystemTime>, uptime| time.map(|time| Stamp { time, uptime });
        HookRun {
            job,
            started: stamp(self.started, self.uptimes.started),
            ended: stamp(self.ended, self.uptimes.ended),
        }
    }
}
