//! Gives the processes that are not measured to their jobs, and bounds the jobs that have no others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::Adapter;

use super::scheduled::Role;
use super::table::JobTable;
use crate::collector::context::PollContext;
use crate::collector::job::Job;
use crate::collector::process::Process;
use crate::history::QuotaHolders;
use crate::jobs::JobKey;
use crate::os::ProcessInfo;

/// The most running jobs without a measured process that users may open, all together.
const MAX_UNMEASURED_JOBS: usize = 512;
/// Each user may have this many, whatever the others have.
const JOBS_FOR_EACH_USER: usize = 4;
/// The least time between two lines in the log about that limit.
const LOG_PERIOD: Duration = Duration::from_secs(60);

impl JobTable {
    pub fn note_refusal(&mut self, sender: &ProcessInfo, reason: Arc<str>, poll: &PollContext) {
        if let Some(job) = self.place_unmeasured(sender, poll) {
            job.note_refusal(sender, reason);
        }
    }

    /// Notes a process whose files in `/proc` show a runtime that is not measured.
    pub fn note_unmeasured(&mut self, process: &ProcessInfo, adapter: Adapter, poll: &PollContext) {
        let known = self.by_pid.get(&process.pid).and_then(|&process_number| self.process(process_number));
        if !known.is_some_and(Process::has_segment)
            && let Some(job) = self.place_unmeasured(process, poll)
        {
            job.note_unmeasured(process, adapter);
        }
    }

    fn place_unmeasured(&mut self, process: &ProcessInfo, poll: &PollContext) -> Option<&mut Job> {
        let (number, _) = self.place(process, Role::Unmeasured, poll)?;
        self.jobs.get_mut(&number).map(Box::as_mut)
    }

    /// Whether the job with this key may take a process that is not measured. One that runs already may, and so may
    /// one that root has started. Beyond those, a user may have as many such jobs as are then still free.
    pub(super) fn takes_unmeasured(&mut self, key: &JobKey, poll: &PollContext) -> bool {
        if key.uid == 0 || self.job_with(key).is_some_and(|job| job.ended().is_none()) {
            return true;
        }
        let (holders, mut counts) = (QuotaHolders::current(), HashMap::<_, usize>::new());
        let unmeasured = self.jobs().filter(|job| job.ended().is_none() && job.running.is_empty());
        for key in unmeasured.filter_map(|job| job.lifecycle.key.as_ref()).filter(|key| key.uid != 0) {
            *counts.entry(holders.of_user(key.uid)).or_default() += 1;
        }
        // A user can have more than half, in jobs whose measured processes have ended. Those crowd out nobody.
        let all: usize = counts.values().map(|&count| count.min(MAX_UNMEASURED_JOBS / 2)).sum();
        let own = counts.get(&holders.of_user(key.uid)).copied().unwrap_or(0);
        let (has_room, now) = (own < JOBS_FOR_EACH_USER || all + own < MAX_UNMEASURED_JOBS, poll.clock.now());
        if !has_room && self.unlisted_logged.is_none_or(|logged| now.since(logged) >= LOG_PERIOD) {
            self.unlisted_logged = Some(now);
            tracing::warn!(
                "running jobs with no measured process are at their limit, so further ones of user {} are not listed; that user has {own}",
                key.uid
            );
        }
        has_room
    }
}
