//! How reports and verdicts name a process.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A process, which goes by its rank if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessName {
    /// The process's rank, where its launcher gave one.
    pub rank: Option<u32>,
    /// The process's ID on its node.
    pub pid: u32,
}

impl fmt::Display for ProcessName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(out, "rank {rank}"),
            None => write!(out, "process {}", self.pid),
        }
    }
}
