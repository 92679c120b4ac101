//! The jobs and events that wait to be written. The disk may stay full, so the backlog is bounded, and whoever has most
//! in it loses first. A running job's checkpoint is never dropped: the job has one here at most, which is part of the
//! collector's estimate of the job's memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gputally_model::report::Event;

use super::quota::{Eviction, QuotaHolders};
use super::store::Checkpoint;

/// For ended jobs, while the disk works. All jobs that the collector has memory for can end at once, and fit.
const MAX_BYTES: usize = 256 << 20;
const MAX_BYTES_WHILE_FAILING: usize = 32 << 20;
/// The jobs of one write. The writer keeps them in memory, even when later checkpoints have replaced them.
const BATCH_BYTES: usize = 4 << 20;
const MAX_EVENTS: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Backlog {
    /// The latest checkpoint of each job, by record.
    jobs: BTreeMap<u64, Checkpoint>,
    events: VecDeque<Arc<Event>>,
    /// The size of the ended jobs.
    bytes: usize,
    /// Since when items have waited with no write begun.
    since: Option<Instant>,
    /// How many ended jobs and events were dropped for lack of room.
    pub dropped: u64,
}

impl Backlog {
    pub fn add(&mut self, jobs: Vec<Checkpoint>, events: Vec<Arc<Event>>, is_failing: bool) {
        self.since.get_or_insert_with(Instant::now);
        for job in jobs {
            self.bytes += ended_bytes(&job);
            self.bytes -= self.jobs.insert(job.view.record, job).as_ref().map_or(0, ended_bytes);
        }
        self.events.extend(events);
        let limit = if is_failing { MAX_BYTES_WHILE_FAILING } else { MAX_BYTES };
        if self.bytes > limit {
            self.drop_jobs(&QuotaHolders::current(), limit);
        }
        if self.events.len() > MAX_EVENTS {
            let before = self.events.len();
            Eviction::trim_events(&mut self.events, MAX_EVENTS);
            self.dropped += (before - self.events.len()) as u64;
        }
    }

    /// Drops ended jobs. The biggest is spared, since it alone could exceed the limit.
    fn drop_jobs(&mut self, holders: &QuotaHolders, limit: usize) {
        let biggest = self.jobs.iter().max_by_key(|(_, job)| ended_bytes(job)).map(|(&record, _)| record);
        let may_go = |job: &Checkpoint| job.view.ended.is_some() && Some(job.view.record) != biggest;
        let share = |job: &Checkpoint| (holders.of_user(job.view.uid), bytes(job) as u64);
        let mut eviction =
            Eviction::new(self.jobs.values().filter(|job| may_go(job)).map(share), limit as u64);
        self.jobs.retain(|_, job| {
            let (holder, size) = share(job);
            let goes = may_go(job) && eviction.takes(holder, size);
            self.bytes -= if goes { bytes(job) } else { 0 };
            self.dropped += u64::from(goes);
            !goes
        });
    }

    pub fn waited(&self) -> Duration {
        self.since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// The records of the jobs that wait, oldest first.
    pub fn records(&self) -> VecDeque<u64> {
        self.jobs.keys().copied().collect()
    }

    /// The user and the size of each ended job that waits.
    pub fn ended_jobs(&self) -> Vec<(u32, usize)> {
        let ended = self.jobs.values().filter(|job| job.view.ended.is_some());
        ended.map(|job| (job.view.uid, bytes(job))).collect()
    }

    /// Copies all events, and a batch of jobs whose records it takes from the front of `records`. The items stay
    /// until [`Self::written`] is called.
    pub fn peek(&mut self, records: &mut VecDeque<u64>) -> (Vec<Checkpoint>, Vec<Arc<Event>>) {
        let (mut jobs, mut size) = (Vec::new(), 0);
        while size < BATCH_BYTES
            && let Some(record) = records.pop_front()
        {
            jobs.extend(self.jobs.get(&record).inspect(|job| size += bytes(job)).cloned());
        }
        self.since = (jobs.len() < self.jobs.len()).then(Instant::now);
        (jobs, self.events.iter().cloned().collect())
    }

    pub fn written(&mut self, jobs: &[Checkpoint], events: &[Arc<Event>]) {
        for job in jobs {
            let record = job.view.record;
            if self.jobs.get(&record).is_some_and(|latest| Arc::ptr_eq(&latest.state, &job.state)) {
                self.jobs.remove(&record);
                self.bytes -= ended_bytes(job);
            }
        }
        let latest = events.last().map_or(0, |event| event.sequence);
        self.events.retain(|event| event.sequence > latest);
    }
}

fn bytes(job: &Checkpoint) -> usize {
    job.state.len() + job.view.size_estimate()
}

fn ended_bytes(job: &Checkpoint) -> usize {
    if job.view.ended.is_some() { bytes(job) } else { 0 }
}

#[cfg(test)]
pub(super) mod tests {
    use gputally_model::report::{EventKind, Job};
    use rusqlite::{Connection, OpenFlags};

    use super::*;

    pub fn stored_job() -> Job {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/history/1/history.db");
        let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
        let query = "SELECT summary FROM jobs WHERE NOT running";
        let packed: Vec<u8> = database.query_row(query, [], |row| row.get(0)).unwrap();
        serde_json::from_reader(flate2::read::GzDecoder::new(&packed[..])).unwrap()
    }

    #[test]
    fn one_users_jobs_and_events_do_not_push_out_anothers() {
        let (mut backlog, job) = (Backlog::default(), stored_job());
        let state: Arc<Vec<u8>> = vec![0; MAX_BYTES_WHILE_FAILING / 10].into();
        for record in 1..=40 {
            let uid = if record <= 2 { 1 } else { 2 };
            let event =
                Arc::new(Event { owner: Some(uid), ..Event::of_node(EventKind::History, String::new()) });
            let view = Arc::new(Job { record, uid, ..job.clone() });
            backlog.add(vec![Checkpoint { view, state: Arc::clone(&state) }], vec![event; 1000], true);
        }
        assert_eq!(backlog.records(), [1, 2, 33, 34, 35, 36, 37, 38, 39, 40]);
        let events = &backlog.events;
        assert_eq!(events.iter().filter(|event| event.owner == Some(1)).count(), 2000);
        assert_eq!((events.len(), backlog.dropped), (MAX_EVENTS, 30 + 40_000 - MAX_EVENTS as u64));
    }

    #[test]
    fn only_ended_jobs_are_dropped_and_few_are_written_at_once() {
        let (mut backlog, job) = (Backlog::default(), stored_job());
        let state: Arc<Vec<u8>> = vec![0; MAX_BYTES / 10].into();
        let checkpoint = |record| {
            let view = Arc::new(Job { record, ended: job.ended.filter(|_| record > 20), ..job.clone() });
            Checkpoint { view, state: Arc::clone(&state) }
        };
        backlog.add((1..=40).map(checkpoint).collect(), Vec::new(), false);
        assert_eq!(backlog.records(), Vec::from_iter((1..=20).chain(31..=40)));
        assert_eq!((backlog.dropped, backlog.ended_jobs().len()), (10, 10));
        assert_eq!(backlog.peek(&mut backlog.records()).0.len(), 1);
    }
}
