//! Folds one vendor's reports into its cards, and marks what has gone silent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use gputally_model::report::{HealthState, Vendor};

use super::driver::{Alarm, Fault, Identity, Report, Slot, Stopped, monotonic};
use super::entry::Entry;
use super::{Backend, BackendState, Blame, Card, Health, Incident, Partition, XidCount, explain_xid};

/// How long a card may be silent, or missing from the driver's list, before its readings say so.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// Loading a driver takes seconds for each card that no other process has open.
const START_PATIENCE: Duration = Duration::from_secs(15);

/// Partitions come and go with new UUIDs, so lost ones are not listed for ever.
const PARTITION_MEMORY: Duration = Duration::from_secs(600);

pub struct Tracker {
    pub backend: Backend,
    /// It goes to each card when that is first listed.
    pub inherited: super::Damage,
    entries: BTreeMap<String, Entry>,
    /// With the same keys.
    places: BTreeMap<String, Place>,
    /// `None` until the running poller has listed them.
    slots: Option<BTreeMap<Slot, SlotState>>,
    /// When it was made, or the operator gave the driver back.
    began: Instant,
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
        let backend = Backend {
            vendor,
            state: BackendState::Starting,
            reason: String::new(),
            driver_version: None,
            holds_driver: false,
        };
        Self {
            backend,
            inherited: Default::default(),
            entries: BTreeMap::new(),
            places: BTreeMap::new(),
            slots: None,
            began: now,
        }
    }

    pub fn cards(&self) -> impl Iterator<Item = Card> {
        self.entries.values().map(|Entry { card, .. }| {
            let whole = card.parent.as_ref().and_then(|parent| self.entries.get(parent.as_str()));
            let health = match whole.map(|whole| &whole.card.health) {
                Some(Health { state, reason })
                    if card.health.state == HealthState::Healthy && *state != HealthState::Healthy =>
                {
                    Health::new(*state, format!("on its card, {reason}"))
                }
                _ => card.health.clone(),
            };
            Card { health, ..card.clone() }
        })
    }

    /// A lease has ended.
    pub fn reclaim(&mut self, now: Instant) {
        if self.backend.state == BackendState::Released {
            self.entries.values_mut().for_each(Entry::start_over);
            self.inherited.clear();
            self.set_state(BackendState::Starting, String::new());
            self.began = now;
        }
    }

    pub fn apply(&mut self, report: Report, now: Instant) {
        match report {
            Report::Loaded(version) => self.backend.driver_version = version,
            Report::Alarm(alarm) => drop(self.raise(&alarm)),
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
                        let placed = self.entries.values_mut().zip(self.places.values());
                        placed.filter(|(_, own)| **own == place).for_each(|(entry, _)| entry.fail(&fault));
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
                let (state, health, reason) = match why {
                    Stopped::Absent(reason) => (BackendState::Absent, HealthState::Lost, reason),
                    Stopped::Failed(reason) => (BackendState::Failed, HealthState::Unknown, reason),
                    Stopped::Released(reason) => (BackendState::Released, HealthState::Released, reason),
                };
                self.entries.values_mut().for_each(|entry| entry.silence(health, &reason));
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
        for (entry, place) in self.entries.values_mut().zip(self.places.values_mut()) {
            changed |= entry.forget_the_dead();
            if matches!(*place, Place::MissingSince(since) if overdue(since, PATIENCE)) {
                entry.silence(HealthState::Lost, "the driver no longer lists the device");
                *place = Place::LostSince(now);
                changed = true;
            } else if entry.heard.is_some_and(|heard| overdue(heard, PATIENCE)) {
                // A device that has left the list is silent too, and is about to be called lost.
                let listed = matches!(place, Place::In(_));
                let state = if listed { HealthState::Unresponsive } else { HealthState::Unknown };
                entry.silence(state, "the driver does not answer for this card");
                changed = true;
            }
        }
        self.entries.retain(|id, entry| {
            entry.card.parent.is_none()
                || !matches!(self.places[id], Place::LostSince(since) if overdue(since, PARTITION_MEMORY))
        });
        self.places.retain(|id, _| self.entries.contains_key(id));

        match &self.slots {
            Some(slots) if slots.values().all(|slot| slot.had_a_round || overdue(slot.heard, PATIENCE)) => {
                let trouble = |(slot, state): (&Slot, &SlotState)| match &state.fault {
                    _ if overdue(state.heard, PATIENCE) => Some(format!("GPU {} does not answer", slot.0)),
                    fault => fault.as_ref().map(|fault| format!("GPU {}: {}", slot.0, fault.reason)),
                };
                let mut troubles: Vec<_> = slots.iter().filter_map(trouble).collect();
                let cards = self.entries.values().map(|entry| &entry.card);
                let lost =
                    cards.filter(|card| card.parent.is_none() && card.health.state == HealthState::Lost);
                troubles.extend(lost.map(|card| format!("{} is lost", card.id)));
                let state = if troubles.is_empty() { BackendState::Active } else { BackendState::Degraded };
                self.set_state(state, troubles.join("; "));
            }
            None if before.state == BackendState::Starting && overdue(self.began, START_PATIENCE) => {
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
        for place in self.places.values_mut() {
            if matches!(place, Place::In(slot) if emptied(slot)) {
                *place = Place::MissingSince(now);
            }
        }
    }

    fn admit(&mut self, identity: Identity, slot: &Slot, now: Instant) {
        let (vendor, id) = (self.backend.vendor, identity.id.clone());
        let entry = self.entries.entry(id.clone()).or_insert_with(|| Entry::new(&id, vendor, now));
        // It may hang in the first round after a silence, which is then no longer the reason.
        if [HealthState::Released, HealthState::Unknown].contains(&entry.card.health.state) {
            entry.heard.get_or_insert(now);
        }
        entry.damage = entry.damage.take().or_else(|| self.inherited.remove(&entry.card.id));
        entry.identify(identity);
        self.places.insert(id, Place::In(slot.clone()));
    }

    /// Counts an XID against its device. The incident's sequence number is left to the caller.
    pub fn raise(&mut self, alarm: &Alarm) -> Option<Incident> {
        let (meaning, blame) = explain_xid(alarm.code);
        let whole = self.entries.get_mut(&alarm.card)?;
        if blame == Blame::Hardware {
            whole.damage.get_or_insert_with(|| format!("XID {}, {meaning}", alarm.code));
            if [HealthState::Healthy, HealthState::Degraded].contains(&whole.card.health.state) {
                whole.card.health = whole.diagnose();
            }
        }
        let whole = whole.card.id.clone();
        let is_hit = |card: &&Card| match card.partition {
            Some(Partition::Mig { gpu_instance, compute_instance, .. }) => {
                alarm.gpu_instance.is_none_or(|id| id == gpu_instance)
                    && alarm.compute_instance.is_none_or(|id| id == compute_instance)
            }
            _ => true,
        };
        let family = self.entries.values().map(|entry| &entry.card);
        let family = family.filter(|card| *card.parent.as_ref().unwrap_or(&card.id) == whole);
        let hit: Vec<_> = family.filter(|card| !card.is_former_partition()).filter(is_hit).collect();
        let listed = hit.iter().flat_map(|card| card.processes.value.iter().flatten());
        let pids = listed.map(|process| process.pid).collect();
        let instances: Vec<_> = hit.iter().filter(|card| card.parent.is_some()).collect();
        let device = match instances[..] {
            [instance] if alarm.gpu_instance.is_some() => instance.id.clone(),
            _ => whole,
        };

        let time = SystemTime::now();
        let xids = &mut self.entries.get_mut(device.as_str())?.card.xids;
        let count = xids.get(&alarm.code).map_or(0, |before| before.count) + 1;
        xids.insert(alarm.code, XidCount { count, latest: time });
        Some(Incident { sequence: 0, device, code: alarm.code, count, time, meaning, blame, pids })
    }
}
