//! One device's readings and health, updated by its samples and by their absence.

use std::time::{Duration, Instant};

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, Vendor};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::driver::{GpuInfo, GpuSample, GpuSlot, ReadError, Result};
use super::energy::EnergyMeter;
use super::health::{Health, UNREAD};
use super::inventory::{Card, Detail, Reading, ReadingStatus};

/// Hardware throttles in bursts, so a device counts as degraded for this long after the last one.
const THROTTLE_HOLD: Duration = Duration::from_secs(10);

/// Whether the driver lists a device.
#[derive(PartialEq)]
pub enum Presence {
    In(GpuSlot),
    /// GPUs move to other slots when one is lost, so a GPU is not lost as soon as its slot goes.
    MissingSince(Instant),
    LostSince(Instant),
}

pub struct DeviceState {
    pub gpu: Card,
    pub presence: Presence,
    /// When the last sample began. `None` once the readings say why there is no newer one.
    pub last_seen: Option<Instant>,
    /// An XID that points at the hardware. No reading shows it, so it is kept until a reset.
    pub damage: Option<String>,
    /// The memory defects that the driver last reported.
    defects: Vec<String>,
    /// Why and when the hardware last throttled itself.
    throttled: Option<(&'static str, Instant)>,
    meter: EnergyMeter,
}

impl DeviceState {
    pub fn new(id: &str, vendor: Vendor, now: Instant) -> Self {
        let gpu = Card {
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
            utilization: Reading::default(),
            memory_used_bytes: Reading::default(),
            memory_total_bytes: Reading::default(),
            power_watts: Reading::default(),
            power_limit_watts: Reading::default(),
            energy_joules: Reading::default(),
            energy_estimated: false,
            temperature_celsius: Reading::default(),
            processes: Reading::default(),
            detail: Detail::default(),
            xids: Default::default(),
        };
        Self {
            gpu,
            presence: Presence::MissingSince(now),
            last_seen: Some(now),
            damage: None,
            defects: Vec::new(),
            throttled: None,
            meter: EnergyMeter::default(),
        }
    }

    pub fn identify(&mut self, identity: GpuInfo) {
        let Self { gpu, .. } = self;
        (gpu.name, gpu.uuid, gpu.pci) = (identity.name, identity.uuid, identity.pci);
        (gpu.parent, gpu.partition) = (identity.parent.map(DeviceId::new), identity.partition);
        (gpu.index, gpu.minor) = (identity.index, identity.minor);
    }

    pub fn record(&mut self, GpuSample { sensors, processes, memory_health, .. }: GpuSample, at: Instant) {
        let Self { gpu, meter, .. } = self;
        gpu.energy_joules.record(meter.read(sensors.energy, &sensors.power, at), at);
        gpu.energy_estimated = meter.estimated;
        gpu.utilization.record(sensors.utilization, at);
        gpu.memory_used_bytes.record(sensors.memory_used, at);
        gpu.memory_total_bytes.record(sensors.memory_total, at);
        gpu.power_watts.record(sensors.power, at);
        gpu.power_limit_watts.record(sensors.power_limit, at);
        gpu.temperature_celsius.record(sensors.temperature, at);
        let detail = &mut gpu.detail;
        detail.sm_activity.record(sensors.sm_activity, at);
        detail.sm_occupancy.record(sensors.sm_occupancy, at);
        detail.tensor_activity.record(sensors.tensor_activity, at);
        detail.memory_activity.record(sensors.memory_activity, at);
        detail.sm_clock_hertz.record(sensors.sm_clock, at);
        detail.memory_clock_hertz.record(sensors.memory_clock, at);
        detail.throttles.record(sensors.throttles, at);
        detail.xid_watch.record(sensors.xid_watch, at);
        if let Some(processes) = processes {
            gpu.processes.record(processes, at);
        }
        if let Some(memory_health) = memory_health {
            detail.ecc_corrected.record(memory_health.ecc_corrected, at);
            detail.ecc_uncorrected.record(memory_health.ecc_uncorrected, at);
            self.defects = memory_health.defects;
        }
        let throttled = detail.throttles.fresh().into_iter().flatten().find_map(|throttle| throttle.fault());
        let recent = self.throttled.filter(|(_, then)| at - *then < THROTTLE_HOLD);
        self.throttled = throttled.map(|why| (why, at)).or(recent);
        self.last_seen = Some(at);
        self.gpu.health = self.diagnose();
    }

    /// The health of a device that has just answered.
    pub fn diagnose(&self) -> Health {
        let Card { utilization, memory_used_bytes: memory, power_watts, detail, .. } = &self.gpu;
        let core = [utilization.state(), memory.state(), power_watts.state()];
        if let Some((_, reason)) = core.iter().find(|(status, _)| *status == ReadingStatus::Lost) {
            return Health::new(HealthState::Lost, *reason);
        }
        let errors = detail.ecc_uncorrected.value.filter(|&count| count > 0);
        let errors = errors.map(|count| format!("memory errors could not be corrected ({count})"));
        let faults = self.damage.iter().chain(&errors).chain(&self.defects).map(String::as_str);
        let faults: Vec<_> = faults.chain(self.throttled.map(|(why, _)| why)).collect();
        if !faults.is_empty() {
            Health::new(HealthState::Degraded, faults.join("; "))
        } else if memory.status == ReadingStatus::Stale && utilization.status != ReadingStatus::Ok {
            Health::new(HealthState::Unknown, &memory.reason)
        } else {
            Health::new(HealthState::Healthy, "")
        }
    }

    /// Records the driver's reason why the whole GPU cannot be read.
    pub fn mark_failed(&mut self, fault: &ReadError) {
        let lost = fault.status == ReadingStatus::Lost;
        self.mark(fault, |status| status != ReadingStatus::Unsupported || lost);
        let state = if lost { HealthState::Lost } else { HealthState::Unknown };
        self.gpu.health = Health::new(state, &fault.reason);
    }

    /// Records that no samples arrive. A loss that the driver has reported says more, so it is kept.
    pub fn mark_silent(&mut self, state: HealthState, reason: &str) {
        let lost = state == HealthState::Lost;
        let fault = if lost { ReadError::lost(reason) } else { ReadError::stale(reason) };
        self.mark(&fault, |status| match status {
            ReadingStatus::Ok | ReadingStatus::Stale => true,
            ReadingStatus::Unsupported => lost,
            ReadingStatus::Lost => false,
        });
        if self.gpu.health.state != HealthState::Lost {
            self.gpu.health = Health::new(state, reason);
        }
    }

    /// Removes dead processes from a stale list, and returns whether there were any. Otherwise their jobs would run
    /// until the driver is back, and a new process with the same PID would seem to use the GPU.
    pub fn remove_dead_processes(&mut self) -> bool {
        let Reading { value: Some(listed), status: ReadingStatus::Stale, .. } = &mut self.gpu.processes
        else {
            return false;
        };
        let count = listed.len();
        let exists = |pid| test_kill_process(pid) != Err(Errno::SRCH);
        listed.retain(|process| i32::try_from(process.pid).ok().and_then(Pid::from_raw).is_some_and(exists));
        listed.len() < count
    }

    /// Forgets earlier hardware faults when a lease ends, since the GPU may have been reset during it.
    pub fn reset_faults(&mut self) {
        (self.damage, self.throttled) = (None, None);
        self.mark_silent(HealthState::Unknown, UNREAD);
    }

    fn mark(&mut self, fault: &ReadError, replaces: impl Fn(ReadingStatus) -> bool + Copy) {
        // A macro, because the readings have different types.
        macro_rules! mark {
            ($owner:expr, $($reading:ident),*) => { $($owner.$reading.mark(fault, replaces);)* };
        }
        mark!(self.gpu, utilization, memory_used_bytes, memory_total_bytes, temperature_celsius, processes);
        mark!(self.gpu, power_watts, power_limit_watts, energy_joules);
        mark!(self.gpu.detail, sm_activity, sm_occupancy, tensor_activity, memory_activity, throttles);
        mark!(self.gpu.detail, sm_clock_hertz, memory_clock_hertz, ecc_corrected, ecc_uncorrected, xid_watch);
        self.last_seen = None;
    }
}

impl<T> Reading<T> {
    fn state(&self) -> (ReadingStatus, &str) {
        (self.status, &self.reason)
    }

    fn record(&mut self, result: Result<T>, at: Instant) {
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

    fn mark(&mut self, fault: &ReadError, replaces: impl Fn(ReadingStatus) -> bool) {
        if replaces(self.status) {
            self.value.take_if(|_| fault.status != ReadingStatus::Stale);
            (self.status, self.reason) = (fault.status, fault.reason.clone());
        }
    }
}
