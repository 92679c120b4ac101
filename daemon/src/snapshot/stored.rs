//! The forms that a job takes in the history.

use std::sync::Arc;
use std::time::SystemTime;

use super::{End, Gap, Job, JobId, Process};
use crate::steady_clock::Correction;

impl Job {
    /// All that a list shows of it.
    pub(crate) fn summary(&self) -> Self {
        Self {
            timeline: self.timeline.without_past(),
            processes: Vec::new(),
            unlisted_processes: self.unlisted_processes.saturating_add(self.processes.len() as u64),
            ..self.clone()
        }
    }

    /// About the bytes that it takes, in memory and as JSON.
    pub(crate) fn bulk(&self) -> usize {
        let rows = |process: &Arc<Process>| 4 + process.devices.len() + process.regions.len();
        let processes: usize = self.processes.iter().map(rows).sum();
        let points =
            self.timeline.waypoints().len() * (1 + self.devices.len()) + self.timeline.process_rows() / 2;
        256 * (16 + processes + 4 * self.regions.len() + points)
    }

    /// Turns every stamp from steady time into the system's.
    pub(crate) fn corrected(mut self, correction: Correction) -> Self {
        if correction != Correction(0) {
            let correct = |time: &mut SystemTime| *time = correction.apply(*time);
            let since = &mut Arc::make_mut(&mut self.judgement).since;
            [&mut self.updated, &mut self.started, since]
                .into_iter()
                .chain(&mut self.ended)
                .for_each(correct);
            for process in self.processes.iter_mut().map(Arc::make_mut) {
                correct(&mut process.started);
                process.ended.iter_mut().for_each(|(time, _)| correct(time));
            }
        }
        self
    }

    /// Ends it at its checkpoint, if it was running then and no daemon has gone on with it.
    pub(crate) fn cut_short(mut self) -> Self {
        if self.ended.is_none() {
            self.ended = Some(self.updated);
            self.gaps.push(Gap::CutShort);
            self.regions.iter_mut().for_each(|region| region.totals.open = false);
            for process in self.processes.iter_mut().filter(|process| process.ended.is_none()) {
                Arc::make_mut(process).lose(self.updated);
            }
        }
        self
    }
}

impl Process {
    /// Ends it as it was when a daemon last `saw` it.
    pub(crate) fn lose(&mut self, saw: SystemTime) {
        self.ended = Some((saw, End::Unseen));
        self.threads = Vec::new();
        self.totals.pinned_bytes = self.totals.pinned_bytes.map(|_| 0);
        self.regions.iter_mut().for_each(|(_, stay)| stay.open = false);
    }
}

impl JobId {
    /// The ID of a job in the history whose own has been given out again.
    pub(crate) fn numbered(&self, number: u64) -> Self {
        Self(format!("{self}~{number}").into())
    }

    /// Undoes [`Self::numbered`].
    pub(crate) fn split(id: &str) -> Option<(&str, u64)> {
        id.rsplit_once('~').and_then(|(id, number)| Some((id, number.parse().ok()?)))
    }
}
