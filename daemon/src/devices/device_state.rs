//! One device's readings and health, updated by its samples and by their absence.

use std::time::{Duration, Instant};

use gputally_model::report::{HealthState, Vendor};
use rustix::io::Errno;
use rustix::process::test_kill_process;

use super::driver::{GpuSample, GpuSlot};
use super::energy::EnergyTotal;
use super::health::{Health, UNREAD};
use super::inventory::{Gpu, GpuInfo};
use super::readings::{ReadError, Reading, ReadingStatus, Readings};
use crate::os::Pid;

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
    pub gpu: Gpu,
    pub presence: Presence,
    /// When the last sample began. `None` once the readings say why there is no newer one.
    pub last_seen: Option<Instant>,
    /// An XID that points at the hardware. No reading shows it, so it is kept until a reset.
    pub damage: Option<String>,
    /// Why and when the hardware last throttled itself.
    throttled: Option<(&'static str, Instant)>,
    meter: EnergyTotal,
}

impl DeviceState {
    pub fn new(info: GpuInfo, vendor: Vendor, now: Instant) -> Self {
        let gpu = Gpu {
            info,
            vendor,
            health: Health::new(HealthState::Unknown, UNREAD),
            readings: Readings::default(),
            energy_estimated: false,
            processes: Reading::default(),
            xids: Default::default(),
        };
        let (presence, meter) = (Presence::MissingSince(now), EnergyTotal::default());
        Self { gpu, presence, last_seen: Some(now), damage: None, throttled: None, meter }
    }

    pub fn record(
        &mut self,
        GpuSample { mut sensors, processes, memory_health, .. }: GpuSample,
        at: Instant,
    ) {
        let Self { gpu, meter, .. } = self;
        sensors.energy_joules = meter.read(sensors.energy_joules, &sensors.power_watts, at);
        gpu.energy_estimated = meter.estimated;
        sensors.record_in(&mut gpu.readings, at);
        if let Some(processes) = processes {
            gpu.processes.record(processes, at);
        }
        if let Some(memory_health) = memory_health {
            memory_health.record_in(&mut gpu.readings, at);
        }
        let throttled =
            gpu.readings.throttles.fresh().into_iter().flatten().find_map(|throttle| throttle.fault());
        let recent = self.throttled.filter(|(_, then)| at - *then < THROTTLE_HOLD);
        self.throttled = throttled.map(|why| (why, at)).or(recent);
        self.last_seen = Some(at);
        self.gpu.health = self.diagnose();
    }

    /// The health of a device that has just answered.
    pub fn diagnose(&self) -> Health {
        let readings = &self.gpu.readings;
        let Readings { utilization, memory_used_bytes: memory, power_watts: power, .. } = readings;
        let core = [
            (utilization.status, &utilization.reason),
            (memory.status, &memory.reason),
            (power.status, &power.reason),
        ];
        if let Some((_, reason)) = core.iter().find(|(status, _)| *status == ReadingStatus::Lost) {
            return Health::new(HealthState::Lost, *reason);
        }
        let errors = readings.ecc_uncorrected.value.filter(|&count| count > 0);
        let errors = errors.map(|count| format!("memory errors could not be corrected ({count})"));
        let faults = self
            .damage
            .iter()
            .chain(&errors)
            .chain(readings.defects.value.iter().flatten())
            .map(String::as_str);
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
        listed.retain(|process| {
            Pid(process.pid).for_kernel().is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
        });
        listed.len() < count
    }

    /// Forgets earlier hardware faults when a lease ends, since the GPU may have been reset during it.
    pub fn reset_faults(&mut self) {
        (self.damage, self.throttled) = (None, None);
        self.mark_silent(HealthState::Unknown, UNREAD);
    }

    fn mark(&mut self, fault: &ReadError, replaces: impl Fn(ReadingStatus) -> bool + Copy) {
        self.gpu.readings.mark(fault, replaces);
        self.gpu.processes.mark(fault, replaces);
        self.last_seen = None;
    }
}
