//! Turns the jobs' views from steady time into the system's time, in which clients get them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use gputally_model::report::Job;

use crate::os::steady_clock::Correction;
use crate::snapshot::Node;

#[derive(Default)]
pub(super) struct TimeCorrector {
    correction: Correction,
    /// Each job's latest view and its corrected copy, by record, so that an ended job is copied once.
    copies: HashMap<u64, (Arc<Job>, Arc<Job>)>,
}

impl TimeCorrector {
    /// `started` is the steady time of the daemon's start.
    pub fn correct(
        &mut self,
        correction: Correction,
        jobs: &mut [Arc<Job>],
        node: &mut Arc<Node>,
        started: SystemTime,
    ) {
        let mut copies = std::mem::take(&mut self.copies);
        if std::mem::replace(&mut self.correction, correction) != correction {
            Arc::make_mut(node).started = correction.apply(started);
            copies.clear();
        }
        if correction == Correction(0) {
            return;
        }
        for job in jobs {
            let known = copies.remove(&job.record).filter(|(view, _)| Arc::ptr_eq(view, job));
            let copy =
                known.map_or_else(|| Arc::new(correction.apply_to_job(Job::clone(job))), |(_, copy)| copy);
            self.copies.insert(job.record, (std::mem::replace(job, Arc::clone(&copy)), copy));
        }
    }
}
