//! Where the supervisors post reports and the daemon picks up inventories. Its lock is never held
//! across a call that can block.

use std::collections::{BTreeMap, VecDeque};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::driver::Report;
use super::tracker::Tracker;
use super::{Backend, BackendState, Incident, Inventory, Vendor};

/// How many incidents an inventory holds.
const INCIDENTS: usize = 256;

pub struct Board {
    state: Mutex<State>,
    closing: Condvar,
}

struct State {
    trackers: BTreeMap<Vendor, Tracker>,
    /// `None` when a report has come in since it was built.
    inventory: Option<Arc<Inventory>>,
    logged: BTreeMap<Vendor, Backend>,
    incidents: VecDeque<Incident>,
    pollers: BTreeMap<Vendor, UnixStream>,
    closed: bool,
}

impl Board {
    pub fn new() -> Self {
        let trackers = Vendor::ALL.map(|vendor| (vendor, Tracker::new(vendor, Instant::now())));
        let logged = trackers.iter().map(|(vendor, tracker)| (*vendor, tracker.backend.clone())).collect();
        let state = State {
            trackers: trackers.into(),
            inventory: None,
            logged,
            incidents: VecDeque::new(),
            pollers: BTreeMap::new(),
            closed: false,
        };
        Self { state: Mutex::new(state), closing: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in a report, and logs the back end's state if that is news.
    pub fn post(&self, vendor: Vendor, report: Report) {
        let mut guard = self.state();
        let state = &mut *guard;
        let Some(tracker) = state.trackers.get_mut(&vendor).filter(|_| !state.closed) else { return };
        let now = Instant::now();
        if let Report::Alarm(alarm) = &report {
            let sequence = state.incidents.back().map_or(0, |last| last.sequence) + 1;
            state.incidents.extend(tracker.raise(alarm).map(|incident| Incident { sequence, ..incident }));
            state.incidents.drain(..state.incidents.len().saturating_sub(INCIDENTS));
        } else {
            tracker.apply(report, now);
        }
        tracker.age(now);
        state.inventory = None;
        let backend = tracker.backend.clone();
        let before = state.logged.insert(vendor, backend.clone());
        drop(guard);
        if let Some(before) = before.filter(|before| *before != backend) {
            log(&before, &backend);
        }
    }

    pub fn latest(&self) -> Arc<Inventory> {
        let mut guard = self.state();
        let State { trackers, inventory, incidents, .. } = &mut *guard;
        let now = Instant::now();
        for tracker in trackers.values_mut() {
            if tracker.age(now) {
                *inventory = None;
            }
        }
        let build = || {
            let mut cards: Vec<_> = trackers.values().flat_map(Tracker::cards).collect();
            cards.sort_by_key(|card| (card.pci, card.parent.is_some()));
            Arc::new(Inventory {
                cards,
                backends: trackers.values().map(|tracker| tracker.backend.clone()).collect(),
                incidents: incidents.iter().cloned().collect(),
            })
        };
        inventory.get_or_insert_with(build).clone()
    }

    /// Sleeps for `pause`, unless the board is closed first.
    pub fn open_after(&self, pause: Duration) -> bool {
        let woken = self.closing.wait_timeout_while(self.state(), pause, |state| !state.closed);
        !woken.unwrap_or_else(PoisonError::into_inner).0.closed
    }

    pub fn hang_up_on_close(&self, vendor: Vendor, poller: UnixStream) {
        let mut state = self.state();
        if state.closed {
            let _ = poller.shutdown(Shutdown::Both);
        }
        state.pollers.insert(vendor, poller);
    }

    /// Tells the pollers and their supervisors to end.
    pub fn close(&self) {
        let mut state = self.state();
        state.closed = true;
        for poller in state.pollers.values() {
            let _ = poller.shutdown(Shutdown::Both);
        }
        self.closing.notify_all();
    }
}

fn log(before: &Backend, Backend { vendor, state, reason, driver_version }: &Backend) {
    if let (Some(old), Some(new)) = (&before.driver_version, driver_version)
        && old != new
    {
        tracing::info!("the {vendor} driver has changed from {old} to {new}");
    }
    if (before.state, &before.reason) == (*state, reason) {
        return;
    }
    match state {
        BackendState::Failed | BackendState::Degraded => tracing::warn!("{vendor} devices: {reason}"),
        BackendState::Absent if before.state == BackendState::Starting => tracing::debug!("{reason}"),
        BackendState::Absent | BackendState::Released => tracing::info!("{vendor} devices: {reason}"),
        BackendState::Active | BackendState::Starting => tracing::info!("{vendor} devices answer"),
    }
}
