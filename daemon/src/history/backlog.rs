//! The jobs and events that wait to be written. The disk may stay full, so the backlog is bounded, and whoever has most
//! in it loses first.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gputally_model::report::Event;

use super::quota::{Eviction, QuotaHolders};
use super::store::Checkpoint;

const MAX_BYTES: usize = 32 << 20;
const MAX_EVENTS: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Backlog {
    /// The latest checkpoint of each job, by record.
    jobs: BTreeMap<u64, Checkpoint>,
    events: VecDeque<Arc<Event>>,
    bytes: usize,
    /// When the oldest item arrived that no write has tried yet.
    since: Option<Instant>,
    /// How many ended jobs and events were dropped for lack of room.
    pub dropped: u64,
}

impl Backlog {
    pub fn add(&mut self, jobs: Vec<Checkpoint>, events: Vec<Arc<Event>>) {
        self.since.get_or_insert_with(Instant::now);
        for job in jobs {
            self.bytes += bytes(&job);
            self.bytes -= self.jobs.insert(job.view.record, job).as_ref().map_or(0, bytes);
        }
        self.events.extend(events);
        if self.bytes > MAX_BYTES {
            self.drop_jobs(&QuotaHolders::current());
        }
        if self.events.len() > MAX_EVENTS {
            let before = self.events.len();
            Eviction::trim_events(&mut self.events, MAX_EVENTS);
            self.dropped += (before - self.events.len()) as u64;
        }
    }

    /// The biggest job is spared, since it alone could exceed the limit while the disk works.
    fn drop_jobs(&mut self, holders: &QuotaHolders) {
        let biggest = self.jobs.iter().max_by_key(|(_, job)| bytes(job)).map(|(&record, _)| record);
        let share = |job: &Checkpoint| (holders.of_user(job.view.uid), bytes(job) as u64);
        let others = self.jobs.values().filter(|job| Some(job.view.record) != biggest);
        let mut eviction = Eviction::new(others.map(share), MAX_BYTES as u64);
        self.jobs.retain(|&record, job| {
            let (holder, size) = share(job);
            let goes = Some(record) != biggest && eviction.takes(holder, size);
            self.bytes -= if goes { bytes(job) } else { 0 };
            self.dropped += u64::from(goes && job.view.ended.is_some());
            !goes
        });
    }

    pub fn waited(&self) -> Duration {
        self.since.map(|since| since.elapsed()).unwrap_or_default()
    }

    /// Copies everything that waits. The items stay until [`Self::written`] is called.
    pub fn peek(&mut self) -> (Vec<Checkpoint>, Vec<Arc<Event>>) {
        self.since = None;
        (self.jobs.values().cloned().collect(), self.events.iter().cloned().collect())
    }

    pub fn written(&mut self, jobs: &[Checkpoint], events: &[Arc<Event>]) {
        for job in jobs {
            let record = job.view.record;
            if self.jobs.get(&record).is_some_and(|latest| Arc::ptr_eq(&latest.state, &job.state)) {
                self.jobs.remove(&record);
                self.bytes -= bytes(job);
            }
        }
        let latest = events.last().map_or(0, |event| event.sequence);
        self.events.retain(|event| event.sequence > latest);
    }
}

fn bytes(job: &Checkpoint) -> usize {
    job.state.len() + job.view.size_estimate()
}

#[cfg(test)]
mod tests {
    use gputally_model::report::{EventKind, Job};
    use rusqlite::{Connection, OpenFlags};

    use super::*;

    fn stored_job() -> Job {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/history/1/history.db");
        let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
        let query = "SELECT summary FROM jobs WHERE NOT running";
        let packed: Vec<u8> = database.query_row(query, [], |row| row.get(0)).unwrap();
        serde_json::from_reader(flate2::read::GzDecoder::new(&packed[..])).unwrap()
    }

    #[test]
    fn one_users_jobs_and_events_do_not_push_out_anothers() {
        let (mut backlog, job) = (Backlog::default(), stored_job());
        let state: Arc<Vec<u8>> = vec![0; MAX_BYTES / 10].into();
        for record in 1..=40 {
            let uid = if record <= 2 { 1 } else { 2 };
            let event =
                Arc::new(Event { owner: Some(uid), ..Event::of_node(EventKind::History, String::new()) });
            let view = Arc::new(Job { record, uid, ..job.clone() });
            backlog.add(vec![Checkpoint { view, state: Arc::clone(&state) }], vec![event; 1000]);
        }
        let (jobs, events) = backlog.peek();
        assert_eq!(
            Vec::from_iter(jobs.iter().map(|job| job.view.record)),
            [1, 2, 33, 34, 35, 36, 37, 38, 39, 40]
        );
        assert_eq!(events.iter().filter(|event| event.owner == Some(1)).count(), 2000);
        assert_eq!((events.len(), backlog.dropped), (MAX_EVENTS, 30 + 40_000 - MAX_EVENTS as u64));
    }
}
