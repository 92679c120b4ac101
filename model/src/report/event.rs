//! Things that happened at one moment.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{HealthState, JobId};
use crate::{DeviceId, verdict};

/// What happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventKind {
    /// A process still holds a device after its job has ended.
    ProcessOutlivedJob {
        /// In the daemon's PID namespace.
        pid: u32,
    },
    /// The history has failed, works again, or has deleted jobs for lack of space.
    History,
    /// A job's verdict has changed.
    Verdict {
        /// The earlier verdict.
        from: verdict::Kind,
        /// The new verdict.
        to: verdict::Kind,
        /// Who waits for whom, if the new verdict says.
        #[serde(default)]
        diagnosis: Option<verdict::Diagnosis>,
    },
    /// A device's health has changed.
    DeviceHealth {
        /// The new state.
        state: HealthState,
        /// Why, unless the device is healthy.
        reason: String,
        /// The earlier state, if the device had been read.
        previous: Option<HealthState>,
    },
    /// NVIDIA's driver has reported an error on a device.
    Xid {
        /// The XID's number.
        code: u32,
        /// How often the device has had this XID since the daemon started.
        count: u64,
    },
}

/// Something that a scheduler or an operator may want to act on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Greater than that of every earlier event, across restarts too.
    pub sequence: u64,
    /// When the daemon noticed the event.
    pub time: SystemTime,
    /// What happened.
    pub kind: EventKind,
    /// The one user who may see the event, besides operators. `None` if everyone may.
    pub owner: Option<u32>,
    /// The jobs that the event concerns, each with its user, who alone is told.
    pub jobs: Vec<(JobId, u32)>,
    /// The device that the event concerns.
    pub device: Option<DeviceId>,
    /// A sentence for people. That of an event without an `owner` names no job.
    pub message: String,
}

impl Event {
    /// An event that everyone may see. It gets its sequence number and time when it is published.
    pub fn of_node(kind: EventKind, message: String) -> Self {
        let (sequence, time) = (0, SystemTime::UNIX_EPOCH);
        Self { sequence, time, kind, owner: None, jobs: Vec::new(), device: None, message }
    }

    /// An event of a device, which everyone may see.
    pub fn of_device(device: &DeviceId, kind: EventKind, message: String) -> Self {
        Self { device: Some(device.clone()), ..Self::of_node(kind, message) }
    }

    /// An event that only the job's user and operators may see.
    pub fn of_job(job: &JobId, uid: u32, kind: EventKind, message: String) -> Self {
        Self { owner: Some(uid), jobs: vec![(job.clone(), uid)], ..Self::of_node(kind, message) }
    }
}
