//! The history's thread, which opens the database, writes, runs queries and recovers from failures.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::backlog::Backlog;
use super::read::Restored;
use super::retention::Evicted;
use super::store::{Failure, Store};
use crate::os::lock;
use crate::os::steady_clock::SteadyClock;
use crate::settings;

const RETRY_BACKOFF: Duration = Duration::from_secs(2);
/// The longest time between two deletions of expired rows.
const MAX_CLEANUP_INTERVAL: Duration = Duration::from_secs(600);

type QueryFn = Box<dyn FnOnce(&Store) -> Result<(), Failure> + Send>;

/// Whether the history works, and what it has lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Why the database cannot be opened or written now.
    pub failure: Option<String>,
    /// The data that has been lost or set aside since the start.
    pub loss: Option<String>,
}

impl Status {
    /// The failure and the loss as sentences; empty if there is neither.
    pub fn problem(&self) -> String {
        self.failure.iter().chain(&self.loss).cloned().collect::<Vec<_>>().join(" ")
    }
}

#[derive(Default)]
pub(super) struct Shared {
    pub backlog: Backlog,
    pub status: Status,
    /// The clock by which the collector stamps what it saves.
    pub clock: Option<SteadyClock>,
    /// The deletions that no event has reported yet.
    pub evicted: Option<Evicted>,
}

pub(super) enum Request {
    Write,
    /// The sender is dropped once the query has run and any failure is in the status.
    Query(QueryFn, oneshot::Sender<()>),
    /// The sender is dropped once the database is closed.
    Close(mpsc::Sender<()>),
}

pub(super) struct Writer {
    directory: PathBuf,
    settings: settings::History,
    shared: Arc<Mutex<Shared>>,
    store: Option<Store>,
    /// When opening or writing last failed, unless it has worked since.
    failed: Option<Instant>,
    set_aside: Option<String>,
    unreadable: usize,
}

impl Writer {
    pub fn new(directory: PathBuf, settings: settings::History, shared: Arc<Mutex<Shared>>) -> Self {
        Self { directory, settings, shared, store: None, failed: None, set_aside: None, unreadable: 0 }
    }

    pub fn run(mut self, found: &mpsc::Sender<Restored>, requests: &mpsc::Receiver<Request>) {
        let keep_for = self.settings.keep_for;
        let restored = self.open().and_then(|store| store.restore(keep_for));
        if let Ok(Restored { clock: Some(clock), .. }) = restored {
            lock(&self.shared).clock.get_or_insert(clock);
        }
        let _ = found.send(restored.map_err(|failure| self.fail(&failure)).unwrap_or_default());
        let mut request = None;
        loop {
            let closing = matches!(request, Some(Request::Close(_)));
            if closing || self.failed.is_none_or(|when| when.elapsed() >= RETRY_BACKOFF) {
                self.write().unwrap_or_else(|failure| self.fail(&failure));
            }
            match request {
                Some(Request::Query(query, _done)) => {
                    if let Some(Err(failure)) = self.store.as_ref().map(query) {
                        self.fail(&failure);
                    }
                    self.report_losses();
                }
                Some(Request::Close(done)) => {
                    self.store = None;
                    return drop(done);
                }
                Some(Request::Write) | None => self.report_losses(),
            }
            let pause = self.failed.map_or(MAX_CLEANUP_INTERVAL.min(keep_for), |_| RETRY_BACKOFF);
            request = match requests.recv_timeout(pause) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
        }
    }

    fn open(&mut self) -> Result<&mut Store, Failure> {
        if self.store.take_if(|store| store.has_moved(&self.directory)).is_some() {
            let path = Store::path(&self.directory);
            self.set_aside =
                Some(format!("The history {} was deleted or replaced while in use.", path.display()));
        }
        let store = self.store.take().map_or_else(|| Store::open(&self.directory), Ok)?;
        Ok(self.store.insert(store))
    }

    fn write(&mut self) -> Result<(), Failure> {
        let (shared, settings) = (Arc::clone(&self.shared), self.settings.clone());
        let mut records = lock(&shared).backlog.records();
        let store = loop {
            let (jobs, events) = lock(&shared).backlog.peek(&mut records);
            let store = self.open()?;
            let Some(clock) = lock(&shared).clock else { return Ok(()) };
            store.write(&jobs, &events, clock, settings.keep_for)?;
            lock(&shared).backlog.written(&jobs, &events);
            if records.is_empty() {
                break store;
            }
        };
        store.delete_old(settings.keep_for)?;
        let mut evicted = Evicted::default();
        let outcome = store.make_room(settings.max_size, &mut evicted);
        if evicted.jobs + evicted.events > 0 {
            let mut shared = lock(&shared);
            let sum = shared.evicted.get_or_insert_default();
            *sum = Evicted { jobs: sum.jobs + evicted.jobs, events: sum.events + evicted.events, ..evicted };
        }
        outcome?;
        if self.failed.take().is_some() {
            tracing::info!("the history works again");
            lock(&shared).status.failure = None;
        }
        Ok(())
    }

    fn fail(&mut self, failure: &Failure) {
        let path = Store::path(&self.directory);
        let mut cause = failure.to_string();
        if failure.is_damage() {
            self.store = None;
            match Store::set_aside(&self.directory) {
                Ok(aside) => {
                    let (path, aside) = (path.display(), aside.display());
                    let message = format!(
                        "The history {path} was damaged ({cause}). It is kept as {aside}, and a new one was begun."
                    );
                    self.set_aside = Some(message);
                    self.report_losses();
                    match self.open() {
                        Ok(_) => return,
                        Err(failure) => cause = failure.to_string(),
                    }
                }
                Err(error) => cause = format!("{cause}, and it cannot be renamed: {error}"),
            }
        }
        let message = format!("The history {} cannot be used: {cause}. Live metrics go on.", path.display());
        if lock(&self.shared).status.failure.replace(message.clone()).as_ref() != Some(&message) {
            tracing::error!("{message}");
        }
        self.failed = Some(Instant::now());
    }

    fn report_losses(&mut self) {
        self.unreadable = self.unreadable.max(self.store.as_ref().map_or(0, |it| it.damaged.borrow().len()));
        let mut shared = lock(&self.shared);
        let (dropped, unreadable) = (shared.backlog.dropped, self.unreadable);
        let mut losses = Vec::from_iter(self.set_aside.clone());
        if dropped > 0 {
            losses.push(format!(
                "Jobs and events that waited too long to be written, and are lost: {dropped}."
            ));
        }
        if unreadable > 0 {
            losses.push(format!("Damaged records in the history, which lists leave out: {unreadable}."));
        }
        let loss = (!losses.is_empty()).then(|| losses.join(" "));
        let changed = loss.clone().filter(|_| shared.status.loss != loss);
        shared.status.loss = loss;
        drop(shared);
        changed.inspect(|message| tracing::error!("{message}"));
    }
}
