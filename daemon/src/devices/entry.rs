//! One device's readings and health, as its samples and silences leave them.

use std::time::{Duration, Instant};

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, Vendor};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::driver::{Fault, Identity, Sample};
use super::energy::Meter;
use super::health::UNREAD;
use super::{Card, Detail, Health, Reading, ReadingStatus};

/// Hardware slows itself in bursts. This long after the last, the device is healthy again.
const SLOWDOWN_MEMORY: Duration = Duration::from_secs(10);

pub struct Entry {
    pub card: Card,
    /// When its last sample began. `None` once its readings say why there is no newer one.
    pub heard: Option<Instant>,
    /// An XID that points at the hardware. No reading shows it, so it is kept until a reset.
    pub damage: Option<String>,
    /// What the driver last said is wrong with its memory.
    defects: Vec<String>,
    /// Why and when its hardware last slowed itself.
    slowed: Option<(&'static str, Instant)>,
    meter: Meter,
}

impl Entry {
    pub fn new(id: &str, vendor: Vendor, now: Instant) -> Self {
        let card = Card {
            id: DeviceId::new(id),
            vendor,
            name: String::new(),
            uuid: None,
            pci: None,
            parent: None,
            partition: None,
            index: None,
            minor: None,
            health: Health::new(HealthState::Unknown, UNREAD),
            utilization: Reading::unread(),
            memory_used_bytes: Reading::unread(),
            memory_total_bytes: Reading::unread(),
            power_watts: Reading::unread(),
            power_limit_watts: Reading::unread(),
            energy_joules: Reading::unread(),
            energy_estimated: false,
            temperature_celsius: Reading::unread(),
            processes: Reading::unread(),
            detail: Detail {
                sm_activity: Reading::unread(),
                sm_occupancy: Reading::unread(),
                tensor_activity: Reading::unread(),
                memory_activity: Reading::unread(),
                sm_clock_hertz: Reading::unread(),
                memory_clock_hertz: Reading::unread(),
                throttles: Reading::unread(),
                ecc_corrected: Reading::unread(),
                ecc_uncorrected: Reading::unread(),
                xid_watch: Reading::unread(),
            },
            xids: Default::default(),
        };
        Self {
            card,
            heard: Some(now),
            damage: None,
            defects: Vec::new(),
            slowed: None,
            meter: Meter::default(),
        }
    }

    pub fn identify(&mut self, identity: Identity) {
        let Self { card, .. } = self;
        (card.name, card.uuid, card.pci) = (identity.name, identity.uuid, identity.pci);
        (card.parent, card.partition) = (identity.parent.map(DeviceId::new), identity.partition);
        (card.index, card.minor) = (identity.index, identity.minor);
    }

    pub fn record(&mut self, Sample { sensors, processes, wear, .. }: Sample, at: Instant) {
        let Self { card, meter, .. } = self;
        card.energy_joules.record(meter.read(sensors.energy, &sensors.power, at), at);
        card.energy_estimated = meter.estimated;
        card.utilization.record(sensors.utilization, at);
        card.memory_used_bytes.record(sensors.memory_used, at);
        card.memory_total_bytes.record(sensors.memory_total, at);
        card.power_watts.record(sensors.power, at);
        card.power_limit_watts.record(sensors.power_limit, at);
        card.temperature_celsius.record(sensors.temperature, at);
        let detail = &mut card.detail;
        detail.sm_activity.record(sensors.sm_activity, at);
        detail.sm_occupancy.record(sensors.sm_occupancy, at);
        detail.tensor_activity.record(sensors.tensor_activity, at);
        detail.memory_activity.record(sensors.memory_activity, at);
        detail.sm_clock_hertz.record(sensors.sm_clock, at);
        detail.memory_clock_hertz.record(sensors.memory_clock, at);
        detail.throttles.record(sensors.throttles, at);
        detail.xid_watch.record(sensors.xid_watch, at);
        if let Some(processes) = processes {
            card.processes.record(processes, at);
        }
        if let Some(wear) = wear {
            detail.ecc_corrected.record(wear.ecc_corrected, at);
            detail.ecc_uncorrected.record(wear.ecc_uncorrected, at);
            self.defects = wear.defects;
        }
        let slowed = detail.throttles.fresh().into_iter().flatten().find_map(|throttle| throttle.fault());
        let lately = self.slowed.filter(|(_, then)| at - *then < SLOWDOWN_MEMORY);
        self.slowed = slowed.map(|why| (why, at)).or(lately);
        self.heard = Some(at);
        self.card.health = self.diagnose();
    }

    /// The health of a device that has just answered.
    pub fn diagnose(&self) -> Health {
        let Card { utilization, memory_used_bytes: memory, power_watts, detail, .. } = &self.card;
        let core = [utilization.state(), memory.state(), power_watts.state()];
        if let Some((_, reason)) = core.iter().find(|(status, _)| *status == ReadingStatus::Lost) {
            return Health::new(HealthState::Lost, *reason);
        }
        let errors = detail.ecc_uncorrected.value.filter(|&count| count > 0);
        let errors = errors.map(|count| format!("memory errors could not be corrected ({count})"));
        let faults = self.damage.iter().chain(&errors).chain(&self.defects).map(String::as_str);
        let faults: Vec<_> = faults.chain(self.slowed.map(|(why, _)| why)).collect();
        if !faults.is_empty() {
            Health::new(HealthState::Degraded, faults.join("; "))
        } else if memory.status == ReadingStatus::Stale && utilization.status != ReadingStatus::Ok {
            Health::new(HealthState::Unknown, &memory.reason)
        } else {
            Health::new(HealthState::Healthy, "")
        }
    }

    /// The driver says why the card as a whole cannot be read.
    pub fn fail(&mut self, fault: &Fault) {
        let lost = fault.status == ReadingStatus::Lost;
        self.mark(fault, |status| status != ReadingStatus::Unsupported || lost);
        let state = if lost { HealthState::Lost } else { HealthState::Unknown };
        self.card.health = Health::new(state, &fault.reason);
    }

    /// Nothing is heard of the card. That explains less than a loss which the driver has named.
    pub fn silence(&mut self, state: HealthState, reason: &str) {
        let lost = state == HealthState::Lost;
        self.mark(&if lost { Fault::lost(reason) } else { Fault::stale(reason) }, |status| match status {
            ReadingStatus::Ok | ReadingStatus::Stale => true,
            ReadingStatus::Unsupported => lost,
            ReadingStatus::Lost => false,
        });
        if self.card.health.state != HealthState::Lost {
            self.card.health = Health::new(state, reason);
        }
    }

    /// Takes the processes that have died out of a stale list, and says whether there were any. Else their
    /// jobs would run until the driver is back, and a new process could inherit a place on the card.
    pub fn forget_the_dead(&mut self) -> bool {
        let Reading { value: Some(listed), status: ReadingStatus::Stale, .. } = &mut self.card.processes
        else {
            return false;
        };
        let count = listed.len();
        let exists = |pid| test_kill_process(pid) != Err(Errno::SRCH);
        listed.retain(|process| i32::try_from(process.pid).ok().and_then(Pid::from_raw).is_some_and(exists));
        listed.len() < count
    }

    /// A lease has ended. It may have been taken for a reset, so faults from before it no longer count.
    pub fn start_over(&mut self) {
        (self.damage, self.slowed) = (None, None);
        self.silence(HealthState::Unknown, UNREAD);
    }

    fn mark(&mut self, fault: &Fault, replaces: impl Fn(ReadingStatus) -> bool + Copy) {
        let Self { card, .. } = self;
        let detail = &mut card.detail;
        for reading in [
            &mut card.utilization,
            &mut card.power_watts,
            &mut card.power_limit_watts,
            &mut card.energy_joules,
            &mut card.temperature_celsius,
            &mut detail.sm_activity,
            &mut detail.sm_occupancy,
            &mut detail.tensor_activity,
            &mut detail.memory_activity,
            &mut detail.sm_clock_hertz,
            &mut detail.memory_clock_hertz,
        ] {
            reading.mark(fault, replaces);
        }
        for reading in [
            &mut card.memory_used_bytes,
            &mut card.memory_total_bytes,
            &mut detail.ecc_corrected,
            &mut detail.ecc_uncorrected,
        ] {
            reading.mark(fault, replaces);
        }
        detail.throttles.mark(fault, replaces);
        detail.xid_watch.mark(fault, replaces);
        card.processes.mark(fault, replaces);
        self.heard = None;
    }
}

impl<T> Reading<T> {
    fn unread() -> Self {
        Self { value: None, status: ReadingStatus::Stale, reason: UNREAD.to_owned(), at: None }
    }

    fn state(&self) -> (ReadingStatus, &str) {
        (self.status, &self.reason)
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
