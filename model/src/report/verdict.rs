//! A job's verdict, with its evidence.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::verdict::{Evidence, Thresholds, Verdict};

/// The verdict on the last window of a running job, or on the whole of one that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobVerdict {
    /// The verdict can lag behind `evidence`, since most changes have to last before they are given.
    pub verdict: Verdict,
    /// Since when the verdict has been of this kind.
    pub since: SystemTime,
    /// The latest evidence.
    pub evidence: Evidence,
    /// The thresholds in force.
    pub thresholds: Thresholds,
}

impl JobVerdict {
    /// The verdict without the evidence on each process, which only merging needs.
    pub(super) fn summary(&self) -> Self {
        let mut summary = self.clone();
        summary.evidence.processes = Vec::new();
        summary
    }
}
