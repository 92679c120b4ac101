//! The history: ended jobs, events, and checkpoints of running jobs, in SQLite.
//!
//! One thread does all of its I/O, so that a full or hung disk holds up neither the collector nor
//! the queries about live jobs.

mod backlog;
mod calendar;
mod quota;
mod read;
mod retention;
mod store;
mod writer;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use gputally_model::report::Event;
use tokio::sync::{Semaphore, oneshot};

pub(crate) use self::quota::{Eviction, QuotaHolder, QuotaHolders};
pub(crate) use self::read::{JobFilter, Restored, Scope, StoredJob};
pub(crate) use self::retention::Evicted;
pub(crate) use self::store::{Checkpoint, Failure, Store};
pub use self::writer::Status;
use self::writer::{Request, Shared, Writer};
use crate::os::lock;
use crate::os::steady_clock::SteadyClock;
use crate::settings;

/// How long any caller waits for the disk.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 64;

/// The handle through which other threads use the history.
#[derive(Clone)]
pub struct History {
    shared: Arc<Mutex<Shared>>,
    requests: mpsc::SyncSender<Request>,
    /// Ordinary users' queries enter the queue one at a time, so that operators' never wait behind many.
    user_permit: Arc<Semaphore>,
}

impl History {
    /// Opens the database in `directory`, and returns the state that an earlier daemon left.
    pub(crate) fn start(
        directory: PathBuf,
        settings: settings::History,
    ) -> std::io::Result<(Self, Restored)> {
        let (shared, (requests, inbox)) = (Arc::default(), mpsc::sync_channel(MAX_QUEUED));
        let writer = Writer::new(directory, settings, Arc::clone(&shared));
        let (found, wait) = mpsc::channel();
        std::thread::Builder::new().name("history".into()).spawn(move || writer.run(&found, &inbox))?;
        let restored = wait.recv_timeout(2 * DISK_TIMEOUT).unwrap_or_else(|_| {
            tracing::warn!("the history is slow to open, so running jobs start new records");
            Restored::default()
        });
        Ok((Self { shared, requests, user_permit: Arc::new(Semaphore::new(1)) }, restored))
    }

    pub fn status(&self) -> Status {
        let shared = lock(&self.shared);
        let stuck = shared.backlog.waited() > 6 * DISK_TIMEOUT;
        let stuck =
            stuck.then(|| "The history's disk does not answer; check the state directory.".to_owned());
        Status { failure: shared.status.failure.clone().or(stuck), loss: shared.status.loss.clone() }
    }

    /// Call this before the first [`Self::save`], and whenever the correction may have changed.
    pub(crate) fn set_clock(&self, clock: SteadyClock) {
        if lock(&self.shared).clock.replace(clock) != Some(clock) {
            let _ = self.requests.try_send(Request::Write);
        }
    }

    /// What has been deleted for lack of space since the last call.
    pub(crate) fn take_evicted(&self) -> Option<Evicted> {
        lock(&self.shared).evicted.take()
    }

    /// Queues checkpoints and events for writing. Never waits.
    pub(crate) fn save(&self, jobs: Vec<Checkpoint>, events: Vec<Arc<Event>>) {
        if !jobs.is_empty() || !events.is_empty() {
            let is_failing = self.status().failure.is_some();
            lock(&self.shared).backlog.add(jobs, events, is_failing);
            // If the queue is full, the writer is about to look at the backlog anyway.
            let _ = self.requests.try_send(Request::Write);
        }
    }

    /// The user and the size of each ended job that is in memory until it is written.
    pub(crate) fn unwritten_jobs(&self) -> Vec<(u32, usize)> {
        lock(&self.shared).backlog.ended_jobs()
    }

    /// Waits for the backlog to be written, for as long as it shrinks, and closes the database.
    pub(crate) fn close(&self) {
        let (done, wait) = mpsc::channel();
        let (mut unsent, mut left, mut shrank) = (Some(Request::Close(done)), usize::MAX, Instant::now());
        let mut is_closed = false;
        while !is_closed && shrank.elapsed() < DISK_TIMEOUT {
            if let Some(Err(mpsc::TrySendError::Full(again))) =
                unsent.take().map(|it| self.requests.try_send(it))
            {
                unsent = Some(again);
            }
            is_closed = wait.recv_timeout(DISK_TIMEOUT / 500) == Err(mpsc::RecvTimeoutError::Disconnected);
            let count = lock(&self.shared).backlog.job_count();
            if count < left {
                (left, shrank) = (count, Instant::now());
            }
        }
        if left > 0 {
            tracing::warn!("jobs whose latest figures could not be written to the history: {left}");
        }
    }

    /// Runs a query on the history's thread. The error is a sentence for the client.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        for_operator: bool,
        query: impl FnOnce(&Store) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, String> {
        let busy = "The history is busy; try again.";
        let deadline = tokio::time::Instant::now() + DISK_TIMEOUT;
        let turn = (!for_operator).then(|| Arc::clone(&self.user_permit).acquire_owned());
        let permit = match turn {
            Some(turn) => Some(tokio::time::timeout_at(deadline, turn).await.map_err(|_| busy)?),
            None => None,
        };
        let ((answer, mut found), (done, wait)) = (oneshot::channel(), oneshot::channel());
        let task = Box::new(move |store: &Store| {
            let _permit = permit;
            if !answer.is_closed() {
                let _ = answer.send(query(store)?);
            }
            Ok(())
        });
        self.requests.try_send(Request::Query(task, done)).map_err(|_| busy)?;
        match tokio::time::timeout_at(deadline, wait).await {
            Ok(_) => found.try_recv().map_err(|_| self.status().problem()),
            Err(_) => Err("The history's disk is slow to answer; try again.".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use gputally_model::report::Job;

    use super::*;

    #[test]
    fn a_working_disk_gets_all_of_many_jobs_that_are_saved_at_once() {
        let (dir, job) = (tempfile::tempdir().unwrap(), backlog::tests::stored_job());
        let (history, _) = History::start(dir.path().into(), settings::History::default()).unwrap();
        history.set_clock(SteadyClock::new());
        let state: Arc<Vec<u8>> = vec![0; 1 << 20].into();
        let checkpoint = |record| {
            let ended = (record % 2 == 0).then(std::time::SystemTime::now);
            Checkpoint { view: Arc::new(Job { record, ended, ..job.clone() }), state: Arc::clone(&state) }
        };
        history.save((1..=70).map(checkpoint).collect(), Vec::new());
        let mut left = usize::MAX;
        // On a starved machine, `close` may give up on a writer that is still at work.
        while left > 0 && history.status().failure.is_none() {
            history.close();
            left = lock(&history.shared).backlog.job_count();
        }
        let database = rusqlite::Connection::open(Store::path(dir.path())).unwrap();
        let counts = database.query_row("SELECT count(*), sum(running) FROM jobs", [], |row| row.try_into());
        assert_eq!((counts, history.status()), (Ok((70, 35)), Status::default()));
    }

    #[tokio::test(flavor = "current_thread")]
    async fn an_operator_waits_behind_one_of_the_users_queries() {
        let dir = tempfile::tempdir().unwrap();
        let (history, _) = History::start(dir.path().into(), settings::History::default()).unwrap();
        let (gate, (served, order)) = (Arc::new(std::sync::OnceLock::new()), mpsc::channel());
        let ask = |for_operator| {
            let (history, gate, served) = (history.clone(), Arc::clone(&gate), served.clone());
            let query = move |_: &Store| {
                let () = gate.wait();
                Ok(served.send(for_operator).is_ok())
            };
            tokio::spawn(async move { history.ask(for_operator, query).await })
        };
        let flood = [false; 2 * MAX_QUEUED].map(ask);
        let operator = ask(true);
        // Tasks start in order, so all have asked when this one opens the gate.
        tokio::spawn(async move { gate.set(()) });
        assert_eq!(operator.await.unwrap(), Ok(true));
        assert_eq!(order.iter().take(2).collect::<Vec<_>>(), [false, true]);
        drop(flood);
    }
}
