//! Shares out the memory that running jobs may take in the daemon.
//!
//! A user's jobs may take as much as is then still free. So one user gets at most half, and cannot crowd out another.

use std::collections::HashMap;
use std::sync::Arc;

use super::job::Job;
use super::usage::Usage;
use crate::history::{QuotaHolder, QuotaHolders};
use crate::segments::LingeringSegments;

/// For all running jobs together, by their estimates. The rest of 1 GiB is for what those leave out.
const LIMIT: usize = 512 << 20;
/// What a running job takes even with no process.
pub(super) const JOB_BYTES: usize = 32 << 10;
/// What a kept interval takes, in a list with room to grow and in a checkpoint.
const INTERVAL_BYTES: usize = 64;
/// Why a process is not measured. It ends a sentence of the report.
pub(super) const USED_UP: &str = "the user's jobs have used up their share of the daemon's memory";

#[derive(Default)]
pub(super) struct MemoryShares {
    holders: Option<Arc<QuotaHolders>>,
    used: HashMap<QuotaHolder, usize>,
    total: usize,
    /// The user and the size of each ended job that waits for the history's disk. They count from the next recount.
    pub unwritten_jobs: Vec<(u32, usize)>,
    /// These count at once, since any number of processes can end between two recounts.
    pub lingering: LingeringSegments,
}

impl MemoryShares {
    pub fn recount<'a>(&mut self, jobs: impl Iterator<Item = &'a Job>) {
        (self.holders, self.used, self.total) = Default::default();
        let unwritten = std::mem::take(&mut self.unwritten_jobs);
        jobs.map(|job| (job.uid, job.memory()))
            .chain(unwritten)
            .for_each(|(uid, bytes)| self.add(uid, bytes));
    }

    /// Tells the job how much it may take, lets it `grow`, and counts what it then takes.
    pub fn charge<T>(&mut self, job: &mut Job, grow: impl FnOnce(&mut Job) -> T) -> T {
        let before = job.memory();
        self.total = self.total.saturating_sub(before);
        let used = self.used_by(job.uid);
        *used = used.saturating_sub(before);
        job.memory.room = self.room(job.uid);
        let result = grow(job);
        self.add(job.uid, job.memory());
        result
    }

    /// What a further job of this user may take.
    pub fn room(&mut self, uid: u32) -> usize {
        let (mut own, mut total) = (*self.used_by(uid), self.total);
        for (user, lingering) in self.lingering.by_user() {
            total += lingering.bytes;
            own += if self.holder(user) == self.holder(uid) { lingering.bytes } else { 0 };
        }
        LIMIT.saturating_sub(total + own) / 2
    }

    pub fn add(&mut self, uid: u32, bytes: usize) {
        if bytes > 0 {
            *self.used_by(uid) += bytes;
            self.total += bytes;
        }
    }

    fn used_by(&mut self, uid: u32) -> &mut usize {
        let holder = self.holder(uid);
        self.used.entry(holder).or_default()
    }

    fn holder(&mut self, uid: u32) -> QuotaHolder {
        self.holders.get_or_insert_with(QuotaHolders::current).of_user(uid)
    }
}

/// One job's estimates, in bytes.
#[derive(Default)]
pub(super) struct JobMemory {
    /// What the job may take.
    pub room: usize,
    /// The latest report, with its copies.
    pub report: usize,
    /// What is kept of the running processes.
    pub processes: usize,
}

impl JobMemory {
    pub fn total(&self, usage: &Usage) -> usize {
        JOB_BYTES
            + self.report
            + self.processes
            + INTERVAL_BYTES * (usage.ledger.interval_count() + usage.regions.interval_count())
    }

    pub fn is_used_up(&self, usage: &Usage) -> bool {
        self.total(usage) >= self.room
    }
}
