//! Stamps a note with the uptime too, so that it stays true when the system's clock is set.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Note;
use crate::steady_clock::{SteadyClock, TOLERANCE, boot_id, uptime};

/// The uptimes at which a job's Prolog and Epilog ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uptimes {
    boot: String,
    started: Option<Duration>,
    ended: Option<Duration>,
}

impl Note {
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
    pub(super) fn corrected(mut self) -> Self {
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

    /// The steady times of the Prolog and the Epilog.
    pub(crate) fn steady_times(&self, clock: SteadyClock) -> [Option<SystemTime>; 2] {
        [(self.started, self.uptimes.started), (self.ended, self.uptimes.ended)].map(|(time, uptime)| {
            time.map(|time| uptime.map_or(clock.correction.undo(time), |uptime| clock.at(uptime)))
        })
    }
}
