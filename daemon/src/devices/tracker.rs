//! Folds one vendor's reports into its cards, and marks what has gone silent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gputally_model::DeviceId;

use super::driver::{Fault, Identity, Report, Sample, Slot, Stopped, monotonic};
use super::{Backend, BackendState, Card, Reading, ReadingStatus, Vendor};

/// How long a card may be silent, or missing from the driver's list, before its readings say so.
const PATIENCE: Duration = Duration::from_secs(5);

/// Loading a driver takes seconds for each card that no other process has open.
const START_PATIENCE: Duration = Duration::from_secs(15);

/// Partitions come and go with new UUIDs, so lost ones are not listed for ever.
const PARTITION_MEMORY: Duration = Duration::from_secs(600);

pub struct Tracker {
    pub backend: Backend,
    entries: BTreeMap<String, Entry>,
    /// `None` until the running poller has listed them.
    slots: Option<BTreeMap<Slot, SlotState>>,
    created: Instant,
}

struct Entry {
    card: Card,
    place: Place,
    /// When its last sample began. `None` once its readings say why there is no newer one.
    heard: Option<Instant>,
}

#[derive(PartialEq)]
enum Place {
    In(Slot),
    /// Cards move to other slots when one is lost, so a card is not lost the moment its slot goes.
    MissingSince(Instant),
    LostSince(Instant),
}

struct SlotState {
    heard: Instant,
    had_a_round: bool,
    fault: Option<Fault>,
}

impl Tracker {
    pub fn new(vendor: Vendor, now: Instant) -> Self {
        let backend = Backend { vendor, state: BackendState::Starting, reason: String::new() };
        Self { backend, entries: BTreeMap::new(), slots: None, created: now }
    }

    pub fn cards(&self) -> impl Iterator<Item = &Card> {
        self.entries.values().map(|entry| &entry.card)
    }

    pub fn apply(&mut self, report: Report, now: Instant) {
        match report {
            Report::Slots(listed) => {
                let slots = self.slots.get_or_insert_default();
                slots.retain(|slot, _| listed.contains(slot));
                for slot in &listed {
                    slots.entry(slot.clone()).or_insert(SlotState {
                        heard: now,
                        had_a_round: false,
                        fault: None,
                    });
                }
                self.vacate(|slot| !listed.contains(slot), now);
            }
            Report::Devices(slot, found) => {
                self.update_slot(&slot, |state| state.fault = found.as_ref().err().cloned());
                match found {
                    Ok(identities) => {
                        self.vacate(|other| *other == slot, now);
                        identities.into_iter().for_each(|identity| self.admit(identity, &slot, now));
                    }
                    Err(fault) => {
                        let place = Place::In(slot);
                        self.entries
                            .values_mut()
                            .filter(|entry| entry.place == place)
                            .for_each(|entry| entry.fail(&fault));
                    }
                }
            }
            Report::Sample(sample) => {
                if let Some(entry) = self.entries.get_mut(&sample.id) {
                    let began = now.checked_sub(monotonic().saturating_sub(sample.began)).unwrap_or(now);
                    entry.record(*sample, began);
                }
            }
            Report::Done(slot) => {
                self.update_slot(&slot, |state| (state.heard, state.had_a_round) = (now, true))
            }
            Report::Stopped(why) => {
                let (state, reason) = match why {
                    Stopped::Absent(reason) => (BackendState::Absent, reason),
                    Stopped::Failed(reason) => (BackendState::Failed, reason),
                };
                let fault =
                    if state == BackendState::Absent { Fault::lost(&reason) } else { Fault::stale(&reason) };
                self.entries.values_mut().for_each(|entry| entry.silence(&fault));
                self.slots = None;
                self.set_state(state, reason);
            }
        }
    }

    /// Brings the statuses up to `now`, and says whether any changed.
    pub fn age(&mut self, now: Instant) -> bool {
        let overdue = |since: Instant, limit| now.saturating_duration_since(since) > limit;
        let (before, count) = (self.backend.clone(), self.entries.len());
        let mut changed = false;
        for entry in self.entries.values_mut() {
            if matches!(entry.place, Place::MissingSince(since) if overdue(since, PATIENCE)) {
                entry.silence(&Fault::lost("the driver no longer lists the device"));
                entry.place = Place::LostSince(now);
                changed = true;
            } else if entry.heard.is_some_and(|heard| overdue(heard, PATIENCE)) {
                entry.silence(&Fault::stale("the driver does not answer for this card"));
                changed = true;
            }
        }
        self.entries.retain(|_, entry| {
            entry.card.parent.is_none()
                || !matches!(entry.place, Place::LostSince(since) if overdue(since, PARTITION_MEMORY))
        });

        match &self.slots {
            Some(slots) if slots.values().all(|slot| slot.had_a_round || overdue(slot.heard, PATIENCE)) => {
                let trouble = |(slot, state): (&Slot, &SlotState)| match &state.fault {
                    _ if overdue(state.heard, PATIENCE) => Some(format!("GPU {} does not answer", slot.0)),
                    fault => fault.as_ref().map(|fault| format!("GPU {}: {}", slot.0, fault.reason)),
                };
                let mut troubles: Vec<_> = slots.iter().filter_map(trouble).collect();
                let lost = self
                    .cards()
                    .filter(|card| card.parent.is_none() && card.utilization.status == ReadingStatus::Lost);
                troubles.extend(lost.map(|card| format!("{} is lost", card.id)));
                let state = if troubles.is_empty() { BackendState::Active } else { BackendState::Degraded };
                self.set_state(state, troubles.join("; "));
            }
            None if before.state == BackendState::Starting && overdue(self.created, START_PATIENCE) => {
                self.set_state(
                    BackendState::Degraded,
                    "the driver has not answered since the start".to_owned(),
                );
            }
            _ => {}
        }
        changed || self.backend != before || self.entries.len() != count
    }

    fn set_state(&mut self, state: BackendState, reason: String) {
        (self.backend.state, self.backend.reason) = (state, reason);
    }

    fn update_slot(&mut self, slot: &Slot, update: impl FnOnce(&mut SlotState)) {
        self.slots.as_mut().and_then(|slots| slots.get_mut(slot)).map(update);
    }

    fn vacate(&mut self, emptied: impl Fn(&Slot) -> bool, now: Instant) {
        for entry in self.entries.values_mut() {
            if matches!(&entry.place, Place::In(slot) if emptied(slot)) {
                entry.place = Place::MissingSince(now);
            }
        }
    }

    fn admit(&mut self, identity: Identity, slot: &Slot, now: Instant) {
        let Identity { id, name, uuid, pci, parent, index, minor } = identity;
        let mut card = Card {
            id: DeviceId::new(id.as_str()),
            vendor: self.backend.vendor,
            name,
            uuid,
            pci,
            parent: parent.map(DeviceId::new),
            index,
            minor,
            utilization: Reading::unread(),
            memory_used_bytes: Reading::unread(),
            memory_total_bytes: Reading::unread(),
            power_watts: Reading::unread(),
            temperature_celsius: Reading::unread(),
            processes: Reading::unread(),
        };
        let mut heard = Some(now);
        if let Some(old) = self.entries.remove(&id) {
            let Card { id, name, uuid, pci, parent, .. } = card;
            (card, heard) = (Card { id, name, uuid, pci, parent, index, minor, ..old.card }, old.heard);
        }
        self.entries.insert(id, Entry { card, place: Place::In(slot.clone()), heard });
    }
}

impl Entry {
    fn record(&mut self, sample: Sample, at: Instant) {
        let Self { card, .. } = self;
        card.utilization.record(sample.sensors.utilization, at);
        card.memory_used_bytes.record(sample.sensors.memory_used, at);
        card.memory_total_bytes.record(sample.sensors.memory_total, at);
        card.power_watts.record(sample.sensors.power, at);
        card.temperature_celsius.record(sample.sensors.temperature, at);
        if let Some(processes) = sample.processes {
            card.processes.record(processes, at);
        }
        self.heard = Some(at);
    }

    /// The driver says why the card as a whole cannot be read.
    fn fail(&mut self, fault: &Fault) {
        self.mark(fault, |status| {
            status != ReadingStatus::Unsupported || fault.status == ReadingStatus::Lost
        });
    }

    /// Nothing is heard of the card. That explains less than a loss which the driver has named.
    fn silence(&mut self, fault: &Fault) {
        let lost = fault.status == ReadingStatus::Lost;
        self.mark(fault, |status| match status {
            ReadingStatus::Ok | ReadingStatus::Stale => true,
            ReadingStatus::Unsupported => lost,
            ReadingStatus::Lost => false,
        });
    }

    fn mark(&mut self, fault: &Fault, replaces: impl Fn(ReadingStatus) -> bool + Copy) {
        let Self { card, .. } = self;
        for reading in [&mut card.utilization, &mut card.power_watts, &mut card.temperature_celsius] {
            reading.mark(fault, replaces);
        }
        card.memory_used_bytes.mark(fault, replaces);
        card.memory_total_bytes.mark(fault, replaces);
        card.processes.mark(fault, replaces);
        self.heard = None;
    }
}

impl<T> Reading<T> {
    fn unread() -> Self {
        Self { value: None, status: ReadingStatus::Stale, reason: "not read yet".to_owned(), at: None }
    }

    fn record(&mut self, result: Result<T, Fault>, at: Instant) {
        match result {
            Ok(value) => {
                *self = Self {
                    value: Some(value),
                    status: ReadingStatus::Ok,
                    reason: String::new(),
                    at: Some(at),
                }
            }
            Err(fault) => self.mark(&fault, |_| true),
        }
    }

    fn mark(&mut self, fault: &Fault, replaces: impl Fn(ReadingStatus) -> bool) {
        if replaces(self.status) {
            self.value.take_if(|_| fault.status != ReadingStatus::Stale);
            (self.status, self.reason) = (fault.status, fault.reason.clone());
        }
    }
}
