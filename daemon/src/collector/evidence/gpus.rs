//! What the drivers' readings say of a device, if they are current.

use std::time::Duration;

use gputally_model::DeviceId;
use gputally_model::verdict::PowerDraw;

use crate::devices::{Inventory, Reading, ReadingStatus};

/// An older reading is stale whatever its status, as after the daemon was stopped.
const MAX_AGE: Duration = Duration::from_secs(5);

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
    let readings = &inventory.gpu(id).filter(|gpu| gpu.parent.is_none())?.readings;
    Some(PowerDraw {
        utilization: utilization(inventory, id).ok(),
        watts: current(&readings.power_watts)?,
        limit_watts: current(&readings.power_limit_watts).filter(|&limit| limit > 0.0)?,
    })
}
