//! Applies one vendor's poller messages to its GPUs, and marks those that have gone silent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, Vendor};

use super::device_state::{DeviceState, Presence};
use super::driver::{GpuSlot, PollerMessage, SILENCE_TIMEOUT, StopReason, XidEvent};
use super::health::{Health, XidCause, XidCount, XidRecord, explain_xid};
use super::inventory::{Backend, BackendState, Gpu, GpuInfo, Partition};
use super::readings::ReadError;
use crate::os::monotonic;

/// Loading a driver takes seconds for each GPU that no other process has open.
const START_TIMEOUT: Duration = Duration::from_secs(15);

/// Partitions come and go with new UUIDs, so lost ones are not listed for ever.
const LOST_PARTITION_RETENTION: Duration = Duration::from_secs(600);

pub struct Tracker {
    pub backend: Backend,
    /// Hardware faults that an earlier daemon recorded. Each is given to its GPU when that is first listed.
    pub inherited: super::health::HardwareFaults,
    entries: BTreeMap<DeviceId, DeviceState>,
    /// `None` until the running poller has listed them.
    slots: Option<BTreeMap<GpuSlot, SlotState>>,
    /// When tracking began, or the last lease ended.
    began: Instant,
}

struct SlotState {
    last_seen: Instant,
    had_a_round: bool,
    fault: Option<ReadError>,
}

impl Tracker {
    pub fn new(vendor: Vendor, now: Instant) -> Self {
        let backend = Backend {
            vendor,
            state: BackendState::Starting,
            reason: String::new(),
            driver_version: None,
            holds_driver: false,
        };
        Self { backend, inherited: Default::default(), entries: BTreeMap::new(), slots: None, began: now }
    }

    pub fn gpus(&self) -> impl Iterator<Item = Gpu> {
        self.entries.values().map(|DeviceState { gpu, .. }| {
            let card = gpu.parent.as_ref().and_then(|parent| self.entries.get(parent));
            let mut gpu = gpu.clone();
            if let Some(Health { state, reason }) = card.map(|card| &card.gpu.health)
                && gpu.health.state == HealthState::Healthy
                && *state != HealthState::Healthy
            {
                gpu.health = Health::new(*state, format!("on its card, {reason}"));
            }
            gpu
        })
    }

    /// Starts over when a lease ends.
    pub fn reclaim(&mut self, now: Instant) {
        if self.backend.state == BackendState::Released {
            self.entries.values_mut().for_each(DeviceState::reset_faults);
            self.inherited.clear();
            self.set_state(BackendState::Starting, String::new());
            self.began = now;
        }
    }

    /// Gives the record of an XID, whose sequence number is left to the caller.
    pub fn apply(&mut self, message: PollerMessage, now: Instant) -> Option<XidRecord> {
        match message {
            PollerMessage::Loaded(version) => self.backend.driver_version = version,
            PollerMessage::Xid(xid) => return self.record_xid(&xid),
            PollerMessage::Slots(listed) => {
                let slots = self.slots.get_or_insert_default();
                slots.retain(|slot, _| listed.contains(slot));
                for slot in &listed {
                    let new = SlotState { last_seen: now, had_a_round: false, fault: None };
                    slots.entry(slot.clone()).or_insert(new);
                }
                self.mark_missing(|slot| !listed.contains(slot), now);
            }
            PollerMessage::Devices(slot, found) => {
                self.update_slot(&slot, |state| state.fault = found.as_ref().err().cloned());
                match found {
                    Ok(infos) => {
                        self.mark_missing(|other| *other == slot, now);
                        infos.into_iter().for_each(|info| self.add_device(info, &slot, now));
                    }
                    Err(fault) => {
                        let presence = Presence::In(slot);
                        let in_slot = self.entries.values_mut().filter(|entry| entry.presence == presence);
                        in_slot.for_each(|entry| entry.mark_failed(&fault));
                    }
                }
            }
            PollerMessage::Sample(sample) => {
                if let Some(entry) = self.entries.get_mut(&sample.id) {
                    let began = now.checked_sub(monotonic().since(sample.began)).unwrap_or(now);
                    entry.record(*sample, began);
                }
            }
            PollerMessage::Done(slot) => {
                self.update_slot(&slot, |state| (state.last_seen, state.had_a_round) = (now, true))
            }
            PollerMessage::Stopped(why) => {
                let (state, health, reason) = match why {
                    StopReason::Absent(reason) => (BackendState::Absent, HealthState::Lost, reason),
                    StopReason::Failed(reason) => (BackendState::Failed, HealthState::Unknown, reason),
                    StopReason::Released(reason) => (BackendState::Released, HealthState::Released, reason),
                };
                self.entries.values_mut().for_each(|entry| entry.mark_silent(health, &reason));
                self.slots = None;
                self.set_state(state, reason);
            }
        }
        None
    }

    /// Brings the statuses up to `now`. Returns whether any changed.
    pub fn age(&mut self, now: Instant) -> bool {
        let overdue = |since: Instant, limit| now.saturating_duration_since(since) > limit;
        let (before, count) = (self.backend.clone(), self.entries.len());
        let is_silent = |since| overdue(since, SILENCE_TIMEOUT);
        let mut changed = false;
        for entry in self.entries.values_mut() {
            changed |= entry.remove_dead_processes();
            if matches!(entry.presence, Presence::MissingSince(since) if is_silent(since)) {
                entry.mark_silent(HealthState::Lost, "the driver no longer lists the device");
                entry.presence = Presence::LostSince(now);
                changed = true;
            } else if entry.last_seen.is_some_and(is_silent) {
                // A device that has left the list is silent too, and is about to be called lost.
                let listed = matches!(entry.presence, Presence::In(_));
                let state = if listed { HealthState::Unresponsive } else { HealthState::Unknown };
                entry.mark_silent(state, "the driver does not answer for this GPU");
                changed = true;
            }
        }
        self.entries.retain(|_, entry| {
            entry.gpu.parent.is_none()
                || !matches!(entry.presence, Presence::LostSince(since) if overdue(since, LOST_PARTITION_RETENTION))
        });

        match &self.slots {
            Some(slots) if slots.values().all(|slot| slot.had_a_round || is_silent(slot.last_seen)) => {
                let problem = |(slot, state): (&GpuSlot, &SlotState)| match &state.fault {
                    _ if is_silent(state.last_seen) => Some(format!("GPU {} does not answer", slot.0)),
                    fault => fault.as_ref().map(|fault| format!("GPU {}: {}", slot.0, fault.reason)),
                };
                let mut problems: Vec<_> = slots.iter().filter_map(problem).collect();
                let gpus = self.entries.values().map(|entry| &entry.gpu);
                let lost = gpus.filter(|gpu| gpu.parent.is_none() && gpu.health.state == HealthState::Lost);
                problems.extend(lost.map(|gpu| format!("{} is lost", gpu.id)));
                let state = if problems.is_empty() { BackendState::Active } else { BackendState::Degraded };
                self.set_state(state, problems.join("; "));
            }
            None if before.state == BackendState::Starting && overdue(self.began, START_TIMEOUT) => {
                let reason = "the driver has not answered since the start";
                self.set_state(BackendState::Degraded, reason.to_owned());
            }
            _ => {}
        }
        changed || self.backend != before || self.entries.len() != count
    }

    fn set_state(&mut self, state: BackendState, reason: String) {
        (self.backend.state, self.backend.reason) = (state, reason);
    }

    fn update_slot(&mut self, slot: &GpuSlot, update: impl FnOnce(&mut SlotState)) {
        self.slots.as_mut().and_then(|slots| slots.get_mut(slot)).map(update);
    }

    fn mark_missing(&mut self, emptied: impl Fn(&GpuSlot) -> bool, now: Instant) {
        for entry in self.entries.values_mut() {
            if matches!(&entry.presence, Presence::In(slot) if emptied(slot)) {
                entry.presence = Presence::MissingSince(now);
            }
        }
    }

    fn add_device(&mut self, info: GpuInfo, slot: &GpuSlot, now: Instant) {
        let new = || DeviceState::new(info.clone(), self.backend.vendor, now);
        let entry = self.entries.entry(info.id.clone()).or_insert_with(new);
        // If the GPU hangs in its first round after a gap, the reason must be the hang and no longer the gap.
        if [HealthState::Released, HealthState::Unknown].contains(&entry.gpu.health.state) {
            entry.last_seen.get_or_insert(now);
        }
        entry.damage = entry.damage.take().or_else(|| self.inherited.remove(&entry.gpu.id));
        (entry.gpu.info, entry.presence) = (info, Presence::In(slot.clone()));
    }

    /// Counts an XID against its device.
    fn record_xid(&mut self, xid: &XidEvent) -> Option<XidRecord> {
        let (meaning, cause) = explain_xid(xid.code);
        let card = self.entries.get_mut(&xid.card)?;
        if cause == XidCause::Hardware {
            card.damage.get_or_insert_with(|| format!("XID {}, {meaning}", xid.code));
            if [HealthState::Healthy, HealthState::Degraded].contains(&card.gpu.health.state) {
                card.gpu.health = card.diagnose();
            }
        }
        let is_hit = |gpu: &&Gpu| match gpu.partition {
            Some(Partition::Mig { gpu_instance, compute_instance, .. }) => {
                xid.gpu_instance.is_none_or(|id| id == gpu_instance)
                    && xid.compute_instance.is_none_or(|id| id == compute_instance)
            }
            _ => true,
        };
        let related = self.entries.values().map(|entry| &entry.gpu);
        let related = related.filter(|gpu| *gpu.parent.as_ref().unwrap_or(&gpu.id) == xid.card);
        let hit: Vec<_> = related.filter(|gpu| !gpu.is_former_partition()).filter(is_hit).collect();
        let listed = hit.iter().flat_map(|gpu| gpu.processes.value.iter().flatten());
        let pids = listed.map(|process| process.pid).collect();
        let instances: Vec<_> = hit.iter().filter(|gpu| gpu.parent.is_some()).collect();
        let device = match instances[..] {
            [instance] if xid.gpu_instance.is_some() => instance.id.clone(),
            _ => xid.card.clone(),
        };

        let xids = &mut self.entries.get_mut(&device)?.gpu.xids;
        let count = xids.get(&xid.code).map_or(0, |before| before.count) + 1;
        xids.insert(xid.code, XidCount { count, latest: SystemTime::now() });
        Some(XidRecord { sequence: 0, device, code: xid.code, count, pids })
    }
}
