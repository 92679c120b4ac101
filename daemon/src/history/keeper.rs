//! The history's thread: it opens the database, writes, answers, and gets over failures.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::calendar::Reading;
use super::{Evicted, Failure, Restored, Shared, Store, lock};
use crate::os::steady_clock::uptime;
use crate::settings;

/// The pause before something that failed is tried again.
const RETRY: Duration = Duration::from_secs(2);
/// The most time between two looks for what has grown too old.
const SWEEP: Duration = Duration::from_secs(600);

type Task = Box<dyn FnOnce(&Store) -> Result<(), Failure> + Send>;

pub(super) enum Request {
    Write,
    /// Dropping the sender says that it has run, and that the status tells of any failure.
    Query(Task, oneshot::Sender<()>),
    /// Dropping the sender says that it is done.
    Close(mpsc::Sender<()>),
}

pub(super) struct Keeper {
    directory: PathBuf,
    settings: settings::History,
    shared: Arc<Mutex<Shared>>,
    store: Option<Store>,
    /// When opening or writing last failed, unless it has worked since.
    failed: Option<Instant>,
    set_aside: Option<String>,
    unreadable: usize,
}

impl Keeper {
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
            if closing || self.failed.is_none_or(|when| when.elapsed() >= RETRY) {
                self.write().unwrap_or_else(|failure| self.fail(&failure));
            }
            match request {
                Some(Request::Query(task, _done)) => {
                    if let Some(Err(failure)) = self.store.as_ref().map(task) {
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
            let pause = if self.failed.is_some() { RETRY } else { SWEEP.min(self.settings.keep_for) };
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
        let (jobs, events) = lock(&shared).backlog.peek();
        let store = self.open()?;
        let Some(clock) = lock(&shared).clock else { return Ok(()) };
        store.write(&jobs, &events, Reading { clock, uptime: uptime() }, settings.keep_for)?;
        lock(&shared).backlog.written(&jobs, &events);
        store.delete_old(settings.keep_for)?;
        let mut evicted = Evicted::default();
        let outcome = store.make_room(settings.max_size, &mut evicted);
        if evicted.jobs + evicted.events > 0 {
            let untold = &mut lock(&shared).evicted;
            let Evicted { jobs, events, .. } = untold.unwrap_or_default();
            *untold = Some(Evicted { jobs: jobs + evicted.jobs, events: events + evicted.events, ..evicted });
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
                    let said = format!(
                        "The history {path} was damaged ({cause}). It is kept as {aside}, and a new one was begun."
                    );
                    self.set_aside = Some(said);
                    self.report_losses();
                    match self.open() {
                        Ok(_) => return,
                        Err(failure) => cause = failure.to_string(),
                    }
                }
                Err(error) => cause = format!("{cause}, and it cannot be renamed: {error}"),
            }
        }
        let said = format!("The history {} cannot be used: {cause}. Live figures go on.", path.display());
        if lock(&self.shared).status.failure.replace(said.clone()).as_ref() != Some(&said) {
            tracing::error!("{said}");
        }
        self.failed = Some(Instant::now());
    }

    fn report_losses(&mut self) {
        self.unreadable = self.unreadable.max(self.store.as_ref().map_or(0, Store::unreadable));
        let mut shared = lock(&self.shared);
        let (dropped, unreadable) = (shared.backlog.dropped, self.unreadable);
        let losses = [
            self.set_aside.clone(),
            (dropped > 0).then(|| {
                format!("Jobs and events that waited too long to be written, and are lost: {dropped}.")
            }),
            (unreadable > 0)
                .then(|| format!("Damaged records in the history, which lists leave out: {unreadable}.")),
        ];
        let losses: Vec<_> = losses.into_iter().flatten().collect();
        let loss = (!losses.is_empty()).then(|| losses.join(" "));
        let news = loss.clone().filter(|_| shared.status.loss != loss);
        shared.status.loss = loss;
        drop(shared);
        news.inspect(|said| tracing::error!("{said}"));
    }
}
