//! A job's processes that the daemon knows of but does not read: refused ones, and those whose runtime is not
//! measured. A job that no scheduler ends runs as long as one of them does.

use std::collections::VecDeque;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::os::ProcessKey;

/// Twice the processes that a user may have measured, since up to half of those kept may have ended.
const MAX_PROCESSES: usize = 8192;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct UnmeasuredProcesses {
    entries: VecDeque<Entry>,
    /// When the job began, if that was with one of these and it has had other processes since.
    pub first_seen: Option<SystemTime>,
    /// When [`Self::any_runs`] last found one.
    pub last_seen: Option<SystemTime>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    process: ProcessKey,
    was_refused: bool,
}

impl UnmeasuredProcesses {
    /// Gives true if this is the process's first refusal.
    pub fn add(&mut self, process: ProcessKey, was_refused: bool) -> bool {
        if let Some(known) = self.entries.iter_mut().find(|known| known.process == process) {
            return was_refused && !std::mem::replace(&mut known.was_refused, true);
        }
        // Checking two for each that is added keeps those that have ended from piling up.
        for _ in 0..self.entries.len().min(2) {
            let oldest = self.entries.pop_front();
            self.entries.extend(oldest.filter(|it| it.process.is_running()));
        }
        if self.entries.len() < MAX_PROCESSES {
            self.entries.push_back(Entry { process, was_refused });
        }
        was_refused
    }

    pub fn remove(&mut self, process: ProcessKey) {
        self.entries.retain(|known| known.process != process);
    }

    pub fn clear(&mut self) {
        self.entries = VecDeque::new();
    }

    /// Forgets processes that have ended, up to the first that runs. Gives true if there is one.
    pub fn any_runs(&mut self, now: SystemTime) -> bool {
        while let Some(oldest) = self.entries.front() {
            if oldest.process.is_running() {
                self.last_seen = Some(now);
                return true;
            }
            self.entries.pop_front();
        }
        false
    }

    /// An estimate of the bytes that the processes take, here and in a checkpoint.
    pub fn memory(&self) -> usize {
        128 * self.entries.len()
    }
}
