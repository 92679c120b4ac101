//! What a job's figures lack because of processes that registered no segment.

use std::collections::BTreeMap;

use gputally_model::Nanos;
use gputally_model::report::{Adapter, Gap};
use serde::{Deserialize, Serialize};

use crate::os::{Pid, ProcessInfo, monotonic};
use crate::segments::Missed;

/// The most processes with an unmeasured runtime that one job counts.
const MAX_UNMEASURED: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Unregistered {
    /// The processes that were seen from outside to use a runtime that is not measured.
    unmeasured: BTreeMap<Pid, Adapter>,
    may_have_missed: bool,
    /// When the job last got a segment, and from which user.
    #[serde(skip)]
    last_arrival: Option<(Nanos, u32)>,
}

impl Unregistered {
    /// Notes a process that has a segment, which from now on tells of its runtimes.
    pub fn note_arrival(&mut self, process: &ProcessInfo) {
        self.unmeasured.remove(&process.pid);
        self.last_arrival = Some((monotonic(), process.uid));
    }

    pub fn note_unmeasured(&mut self, pid: Pid, adapter: Adapter) {
        if self.unmeasured.len() < MAX_UNMEASURED {
            self.unmeasured.insert(pid, adapter);
        }
    }

    /// Gives true the first time that missed processes may be this job's. `owner` is the job's user
    /// while it runs.
    pub fn note_missed(&mut self, missed: &Missed, owner: Option<u32>) -> bool {
        let sender = self.last_arrival.filter(|&(when, _)| owner.is_some() || when >= missed.since);
        let mut users = owner.into_iter().chain(sender.map(|(_, user)| user));
        users.any(|user| missed.concerns(user)) && !std::mem::replace(&mut self.may_have_missed, true)
    }

    pub fn unmeasured(&self) -> impl Iterator<Item = &Adapter> {
        self.unmeasured.values()
    }

    pub fn gap(&self) -> Option<Gap> {
        self.may_have_missed.then_some(Gap::MayHaveMissedProcesses)
    }
}
