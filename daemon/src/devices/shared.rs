//! The state that the supervisors update and the daemon reads. Its lock is never held across a blocking call.

use std::collections::{BTreeMap, VecDeque};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use gputally_model::report::Vendor;

use super::driver::{PollerMessage, StopReason};
use super::health::{HardwareFaults, XidRecord};
use super::inventory::{Backend, BackendState, Inventory};
use super::tracker::Tracker;
use crate::os::lock;
use crate::os::steady_clock::serial_number;

/// How many XIDs an inventory holds.
const MAX_XIDS: usize = 256;

/// A time in which no poller runs. A lease expires, so that monitoring cannot be left off by mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// Greater for each request, even after a restart.
    pub number: u64,
    pub end: SystemTime,
    /// `end` on the monotonic clock.
    deadline: Instant,
}

/// The pollers' reports, and operators' leases. While a poller has a GPU open, the GPU cannot be reset, its MIG layout
/// cannot change, and its driver cannot be unloaded. No call waits for a poller.
pub struct Drivers {
    state: Mutex<Inner>,
    /// Notified on closing, and when a lease begins or ends.
    changed: Condvar,
}

#[derive(Default)]
struct Inner {
    vendors: BTreeMap<Vendor, VendorState>,
    /// A cache, which is `None` if anything has changed since it was built.
    inventory: Option<Arc<Inventory>>,
    xids: VecDeque<XidRecord>,
    /// The lease in force: the longest of `granted`.
    lease: Option<Lease>,
    granted: Vec<Lease>,
    leases: u64,
    closed: bool,
}

struct VendorState {
    tracker: Tracker,
    logged: Backend,
    poller: Option<UnixStream>,
    /// The current poller has been told to exit, so its remaining messages are ignored.
    stopping: bool,
}

impl VendorState {
    fn stop_poller(&mut self) {
        self.stopping = true;
        if let Some(poller) = self.poller.take() {
            let _ = poller.shutdown(Shutdown::Both);
        }
    }
}

impl Inner {
    /// Stops the pollers for the longest lease that still runs, or lets them start again if none does.
    fn apply_leases(&mut self) {
        let now = Instant::now();
        self.granted.retain(|lease| lease.deadline > now);
        (self.lease, self.inventory) =
            (self.granted.iter().copied().max_by_key(|lease| lease.deadline), None);
        for source in self.vendors.values_mut() {
            let Some(lease) = self.lease else {
                source.tracker.reclaim(now);
                continue;
            };
            source.stop_poller();
            if source.tracker.backend.state != BackendState::Absent {
                let end = humantime::format_rfc3339_seconds(lease.end);
                let reason = format!("an operator has released the driver until {end}");
                source.tracker.apply(PollerMessage::Stopped(StopReason::Released(reason)), now);
                source.logged.state = BackendState::Released;
            }
        }
    }
}

impl Drivers {
    pub fn new(damage: &HardwareFaults) -> Self {
        let vendors = Vendor::ALL.map(|vendor| {
            let mut tracker = Tracker::new(vendor, Instant::now());
            tracker.inherited.clone_from(damage);
            (vendor, VendorState { logged: tracker.backend.clone(), tracker, poller: None, stopping: false })
        });
        let state = Inner { vendors: vendors.into(), ..Inner::default() };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, Inner> {
        let mut state = lock(&self.state);
        if state.lease.is_some_and(|lease| lease.deadline <= Instant::now()) {
            state.apply_leases();
        }
        state
    }

    /// Applies a poller's message, and logs the back end's state if it changed.
    pub fn apply_message(&self, vendor: Vendor, message: PollerMessage) {
        let mut guard = self.state();
        let state = &mut *guard;
        let Some(source) = state.vendors.get_mut(&vendor).filter(|source| !source.stopping) else { return };
        let (tracker, now) = (&mut source.tracker, Instant::now());
        if let Some(record) = tracker.apply(message, now) {
            let sequence = state.xids.back().map_or(0, |last| last.sequence) + 1;
            state.xids.push_back(XidRecord { sequence, ..record });
            state.xids.drain(..state.xids.len().saturating_sub(MAX_XIDS));
        }
        tracker.age(now);
        state.inventory = None;
        let backend = tracker.backend.clone();
        let before = std::mem::replace(&mut source.logged, backend.clone());
        drop(guard);
        log_change(&before, &backend);
    }

    /// The newest inventory, with overdue readings marked stale.
    pub fn latest(&self) -> Arc<Inventory> {
        let mut guard = self.state();
        let Inner { vendors, inventory, xids, lease, leases, .. } = &mut *guard;
        let now = Instant::now();
        for source in vendors.values_mut() {
            if source.tracker.age(now) {
                *inventory = None;
            }
        }
        let build = || {
            let mut gpus: Vec<_> = vendors.values().flat_map(|source| source.tracker.gpus()).collect();
            gpus.sort_by_key(|gpu| (gpu.pci, gpu.parent.is_some()));
            Arc::new(Inventory {
                gpus,
                backends: vendors.values().map(|source| source.tracker.backend.clone()).collect(),
                xids: xids.iter().cloned().collect(),
                released: lease.is_some(),
                leases: *leases,
            })
        };
        inventory.get_or_insert_with(build).clone()
    }

    /// Sleeps for `pause`, or until a running lease ends. Returns false if the daemon is stopping.
    pub fn wait_to_restart(&self, vendor: Vendor, pause: Duration) -> bool {
        let due = Instant::now() + pause;
        loop {
            let mut guard = self.state();
            let Inner { vendors, lease, closed, .. } = &mut *guard;
            let Some(source) = vendors.get_mut(&vendor).filter(|_| !*closed) else { return false };
            let left = lease.map_or(due, |lease| lease.deadline).saturating_duration_since(Instant::now());
            if lease.is_none() && (source.stopping || left.is_zero()) {
                source.stopping = false;
                return true;
            }
            drop(self.changed.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Keeps a new poller's socket, so that it can be stopped, or with `None` records that the poller has exited and
    /// so has closed the driver's files. Returns false if a new poller must not load the driver.
    pub fn set_poller(&self, vendor: Vendor, poller: Option<UnixStream>) -> bool {
        let mut state = self.state();
        state.inventory = None;
        let source = state.vendors.get_mut(&vendor).filter(|it| poller.is_none() || !it.stopping);
        let Some(source) = source else { return false };
        (source.tracker.backend.holds_driver, source.poller) = (poller.is_some(), poller);
        true
    }

    /// Tells the pollers and their supervisors to exit.
    pub fn close(&self) {
        let mut state = self.state();
        state.closed = true;
        state.vendors.values_mut().for_each(VendorState::stop_poller);
        self.changed.notify_all();
    }

    /// Stops the pollers, and starts none for `length`. The result has the end of the longest lease.
    /// [`Backend::holds_driver`] tells when the pollers have exited.
    pub fn release(&self, length: Duration) -> Lease {
        let (end, deadline) = (SystemTime::now() + length, Instant::now() + length);
        let mut state = self.state();
        let own = Lease { number: serial_number(state.leases, SystemTime::now()), end, deadline };
        state.leases = own.number;
        state.granted.push(own);
        state.apply_leases();
        self.changed.notify_all();
        Lease { number: own.number, ..state.lease.unwrap_or(own) }
    }

    /// Ends the lease with this number, or all of them. Returns whether any was running.
    pub fn reclaim(&self, number: Option<u64>) -> bool {
        let mut state = self.state();
        let was_released = state.lease.is_some();
        state.granted.retain(|lease| number.is_some_and(|it| it != lease.number));
        state.apply_leases();
        self.changed.notify_all();
        was_released
    }
}

fn log_change(before: &Backend, Backend { vendor, state, reason, driver_version, .. }: &Backend) {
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
