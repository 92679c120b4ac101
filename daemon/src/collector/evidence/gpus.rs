//! What the drivers' readings say of a device, if they are current.

use std::time::{Duration, SystemTime};

use gputally_model::DeviceId;
use gputally_model::verdict::{PowerDraw, Spin};

use super::input::Subject;
use crate::devices::{Inventory, Reading, ReadingStatus};
use crate::settings::Verdicts;

/// An older reading is stale whatever its status, as after the daemon was stopped.
const MAX_AGE: Duration = Duration::from_secs(5);
/// A kernel that spins runs without a break, and polls only a few words of memory.
const SPINS_FROM: f64 = 0.9;
const MEMORY_RESTS_BELOW: f64 = 0.005;

fn current(reading: &Reading<f64>) -> Option<f64> {
    reading
        .fresh()
        .copied()
        .filter(|value| *value >= 0.0 && reading.at.is_some_and(|at| at.elapsed() <= MAX_AGE))
}

/// The device's utilisation, or a clause that says why there is none.
pub(super) fn utilization(inventory: &Inventory, id: &DeviceId) -> Result<f64, String> {
    let gpu = inventory.gpu(id).ok_or_else(|| format!("no driver gives the utilisation of {id}"))?;
    let reading = &gpu.readings.utilization;
    current(reading).map(|share| share.min(1.0)).ok_or_else(|| match reading.status {
        ReadingStatus::Unsupported => format!("the utilisation of {id} is unsupported"),
        ReadingStatus::Lost => format!("{id} is lost"),
        ReadingStatus::Ok | ReadingStatus::Stale => format!("the utilisation of {id} is stale"),
    })
}

pub(super) fn draw(inventory: &Inventory, id: &DeviceId) -> Option<PowerDraw> {
    // A small partition at full load adds little to its GPU's power.
    let gpu = inventory.gpu(id).filter(|gpu| gpu.parent.is_none())?;
    // Of two dies, one measures both. A busy neighbour can then only hide a hang.
    let readings =
        &inventory.twin(gpu).filter(|twin| twin.readings.power_watts.value.is_some()).unwrap_or(gpu).readings;
    Some(PowerDraw {
        utilization: utilization(inventory, id).ok(),
        watts: current(&readings.power_watts)?,
        limit_watts: current(&readings.power_limit_watts).filter(|&limit| limit > 0.0)?,
    })
}

pub(super) fn is_memory_at_rest(inventory: &Inventory, id: &DeviceId) -> Option<bool> {
    current(&inventory.gpu(id)?.readings.memory_activity).map(|share| share < MEMORY_RESTS_BELOW)
}

/// Whether the device only spins, as a collective's kernel does while it waits. A kernel that computes in its
/// registers needs no memory either, but draws power.
pub(super) fn spin(inventory: &Inventory, id: &DeviceId, settings: &Verdicts) -> Spin {
    let is_busy = utilization(inventory, id).ok().map(|share| share >= SPINS_FROM);
    let has_low_power = draw(inventory, id).map(|it| it.share() < settings.high_power);
    match (is_busy, is_memory_at_rest(inventory, id), has_low_power) {
        (Some(false), ..) | (_, Some(false), _) => Spin::DoesNotSpin,
        (Some(true), Some(true), Some(true)) => Spin::Spins,
        _ => Spin::Unknown,
    }
}

/// Whether the driver lists no process that computes on the device, but those that are `own`.
pub(super) fn has_only(inventory: &Inventory, id: &DeviceId, own: impl Fn(u32) -> bool) -> bool {
    let listed = inventory.gpu(id).and_then(|gpu| gpu.processes.fresh());
    listed.is_some_and(|all| all.iter().all(|process| !process.computes() || own(process.pid)))
}

pub(super) fn is_alone(inventory: &Inventory, id: &DeviceId, job: &Subject) -> bool {
    has_only(inventory, id, |pid| job.listed.values().any(|process| process.pid == pid))
}

/// The latest XID that the device has had `since` some time.
pub(super) fn xid(inventory: &Inventory, id: &DeviceId, since: SystemTime) -> Option<u32> {
    let recent = inventory.gpu(id)?.xids.iter().filter(|(_, seen)| seen.latest >= since);
    recent.max_by_key(|(_, seen)| seen.latest).map(|(&code, _)| code)
}
