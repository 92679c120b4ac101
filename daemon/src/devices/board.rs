//! Where the supervisors post reports and the daemon picks up inventories. Its lock is never held
//! across a call that can block.

use std::collections::{BTreeMap, VecDeque};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use gputally_model::report::Vendor;

use super::driver::{Report, Stopped, locked};
use super::tracker::Tracker;
use super::{Backend, BackendState, Damage, Incident, Inventory, Lease};

/// How many incidents an inventory holds.
const INCIDENTS: usize = 256;

pub struct Board {
    state: Mutex<State>,
    /// It has been closed, or a lease has begun or ended.
    news: Condvar,
}

struct State {
    desks: BTreeMap<Vendor, Desk>,
    /// `None` when a report has come in since it was built.
    inventory: Option<Arc<Inventory>>,
    incidents: VecDeque<Incident>,
    /// The longest of `granted`.
    lease: Option<Lease>,
    granted: Vec<Lease>,
    leases: u64,
    closed: bool,
}

/// One vendor's part.
struct Desk {
    tracker: Tracker,
    logged: Backend,
    poller: Option<UnixStream>,
    /// The present poller has been told to end, so what it still says is passed over.
    dismissed: bool,
}

impl Desk {
    fn dismiss(&mut self) {
        self.dismissed = true;
        if let Some(poller) = self.poller.take() {
            let _ = poller.shutdown(Shutdown::Both);
        }
    }
}

impl State {
    fn keep_lease(&mut self, lease: Lease) {
        let end = humantime::format_rfc3339_seconds(lease.end);
        let reason = format!("an operator has released the driver until {end}");
        for desk in self.desks.values_mut() {
            desk.dismiss();
            if desk.tracker.backend.state != BackendState::Absent {
                desk.tracker.apply(Report::Stopped(Stopped::Released(reason.clone())), Instant::now());
                desk.logged.state = BackendState::Released;
            }
        }
        (self.lease, self.inventory) = (Some(lease), None);
    }

    fn end_lease(&mut self) -> bool {
        let ended = self.lease.take().is_some();
        if ended {
            self.desks.values_mut().for_each(|desk| desk.tracker.reclaim(Instant::now()));
            self.inventory = None;
        }
        ended
    }
}

impl Board {
    pub fn new(damage: &Damage) -> Self {
        let desks = Vendor::ALL.map(|vendor| {
            let mut tracker = Tracker::new(vendor, Instant::now());
            tracker.inherited.clone_from(damage);
            (vendor, Desk { logged: tracker.backend.clone(), tracker, poller: None, dismissed: false })
        });
        let state = State {
            desks: desks.into(),
            inventory: None,
            incidents: VecDeque::new(),
            lease: None,
            granted: Vec::new(),
            leases: 0,
            closed: false,
        };
        Self { state: Mutex::new(state), news: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = locked(&self.state);
        if state.lease.is_some_and(|lease| lease.deadline <= Instant::now()) {
            state.end_lease();
        }
        state
    }

    /// Takes in a report, and logs the back end's state if that is news.
    pub fn post(&self, vendor: Vendor, report: Report) {
        let mut guard = self.state();
        let state = &mut *guard;
        let Some(desk) = state.desks.get_mut(&vendor).filter(|desk| !desk.dismissed) else { return };
        let (tracker, now) = (&mut desk.tracker, Instant::now());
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
        let before = std::mem::replace(&mut desk.logged, backend.clone());
        drop(guard);
        log(&before, &backend);
    }

    pub fn latest(&self) -> Arc<Inventory> {
        let mut guard = self.state();
        let State { desks, inventory, incidents, lease, leases, .. } = &mut *guard;
        let now = Instant::now();
        for desk in desks.values_mut() {
            if desk.tracker.age(now) {
                *inventory = None;
            }
        }
        let build = || {
            let mut cards: Vec<_> = desks.values().flat_map(|desk| desk.tracker.cards()).collect();
            cards.sort_by_key(|card| (card.pci, card.parent.is_some()));
            Arc::new(Inventory {
                cards,
                backends: desks.values().map(|desk| desk.tracker.backend.clone()).collect(),
                incidents: incidents.iter().cloned().collect(),
                released: lease.is_some(),
                leases: *leases,
            })
        };
        inventory.get_or_insert_with(build).clone()
    }

    /// Sleeps for `pause`, or through a lease in its place. Then the vendor may start a poller, unless
    /// the board is closed.
    pub fn turn_after(&self, vendor: Vendor, pause: Duration) -> bool {
        let due = Instant::now() + pause;
        loop {
            let mut guard = self.state();
            let State { desks, lease, closed, .. } = &mut *guard;
            let Some(desk) = desks.get_mut(&vendor).filter(|_| !*closed) else { return false };
            let left = lease.map_or(due, |lease| lease.deadline).saturating_duration_since(Instant::now());
            if lease.is_none() && (desk.dismissed || left.is_zero()) {
                desk.dismissed = false;
                return true;
            }
            drop(self.news.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Takes a way to hang up on a new poller, and says whether that may load the driver.
    pub fn enlist(&self, vendor: Vendor, poller: UnixStream) -> bool {
        let mut state = self.state();
        state.inventory = None;
        let desk = state.desks.get_mut(&vendor).filter(|desk| !desk.dismissed);
        desk.map(|desk| (desk.poller, desk.tracker.backend.holds_driver) = (Some(poller), true)).is_some()
    }

    /// The vendor's poller is gone, and its files are closed.
    pub fn discharge(&self, vendor: Vendor) {
        let mut state = self.state();
        state.inventory = None;
        if let Some(desk) = state.desks.get_mut(&vendor) {
            (desk.poller, desk.tracker.backend.holds_driver) = (None, false);
        }
    }

    pub fn release(&self, end: SystemTime, deadline: Instant) -> Lease {
        let mut state = self.state();
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let number = u64::try_from(micros).unwrap_or(0).max(state.leases + 1);
        state.leases = number;
        state.granted.retain(|lease| lease.deadline > Instant::now());
        state.granted.push(Lease { number, end, deadline });
        let longer = state.lease.filter(|earlier| earlier.deadline > deadline);
        let (end, deadline) = longer.map_or((end, deadline), |earlier| (earlier.end, earlier.deadline));
        let lease = Lease { number, end, deadline };
        state.keep_lease(lease);
        self.news.notify_all();
        lease
    }

    pub fn reclaim(&self, number: Option<u64>) -> bool {
        let mut state = self.state();
        let was_released = state.lease.is_some();
        state
            .granted
            .retain(|lease| number.is_some_and(|it| it != lease.number) && lease.deadline > Instant::now());
        match state.granted.iter().max_by_key(|lease| lease.deadline) {
            Some(&longest) => state.keep_lease(longest),
            None => _ = state.end_lease(),
        }
        self.news.notify_all();
        was_released
    }

    /// Tells the pollers and their supervisors to end.
    pub fn close(&self) {
        let mut state = self.state();
        state.closed = true;
        state.desks.values_mut().for_each(Desk::dismiss);
        self.news.notify_all();
    }
}

fn log(before: &Backend, Backend { vendor, state, reason, driver_version, .. }: &Backend) {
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
        BackendState::Active => tracing::info!("{vendor} devices answer"),
        BackendState::Starting => {}
    }
}
