//! A job's processes that the daemon knows of but does not read: refused ones, and those whose runtime is not
//! measured. A job that no scheduler ends runs as long as one of them does.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::os::ProcessKey;

/// Twice the processes that a user may have measured, since up to half of those kept may have ended.
const MAX_PROCESSES: usize = 8192;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct LeftOut(VecDeque<ProcessKey>);

impl LeftOut {
    pub fn add(&mut self, process: ProcessKey) {
        if self.0.contains(&process) {
            return;
        }
        // Checking two for each that is added keeps those that have ended from piling up.
        for _ in 0..self.0.len().min(2) {
            let oldest = self.0.pop_front();
            self.0.extend(oldest.filter(|it| it.is_running()));
        }
        if self.0.len() < MAX_PROCESSES {
            self.0.push_back(process);
        }
    }

    pub fn remove(&mut self, process: ProcessKey) {
        self.0.retain(|&known| known != process);
    }

    /// Forgets processes that have ended, up to the first that runs. Gives true if there is one.
    pub fn any_runs(&mut self) -> bool {
        while let Some(oldest) = self.0.front() {
            if oldest.is_running() {
                return true;
            }
            self.0.pop_front();
        }
        self.0.shrink_to_fit();
        false
    }

    pub fn processes(&self) -> impl Iterator<Item = ProcessKey> {
        self.0.iter().copied()
    }

    /// An estimate of the bytes that are kept for the processes, here and in the cgroup poller.
    pub fn memory(&self) -> usize {
        256 * self.0.len()
    }
}
