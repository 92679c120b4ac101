//! What the drivers' readings say of a device, if they are current.

use std::time::Duration;

use gputally_model::DeviceId;
use gputally_model::verdict::PowerDraw;

use crate::devices::{Gpu, Inventory, Reading, ReadingStatus};

/// An older reading is stale whatever its status, as after the daemon was stopped.
const OLDEST: Duration = Duration::from_secs(5);

fn current(reading: &Reading<f64>) -> Option<f64> {
    reading
        .fresh()
        .copied()
        .filter(|value| *value >= 0.0 && reading.at.is_some_and(|at| at.elapsed() <= OLDEST))
}

/// The reading, or a clause that says why there is none.
fn read(
    inventory: &Inventory,
    id: &DeviceId,
    name: &str,
    of: fn(&Gpu) -> &Reading<f64>,
) -> Result<f64, String> {
    let reading = of(inventory.gpu(id).ok_or_else(|| format!("no driver gives the {name} of {id}"))?);
    current(reading).ok_or_else(|| match reading.status {
        ReadingStatus::Unsupported => format!("the {name} of {id} is unsupported"),
        ReadingStatus::Lost => format!("{id} is lost"),
        ReadingStatus::Ok | ReadingStatus::Stale => format!("the {name} of {id} is stale"),
    })
}

pub(super) fn utilization(inventory: &Inventory, id: &DeviceId) -> Result<f64, String> {
    read(inventory, id, "utilisation", |card| &card.readings.utilization).map(|share| share.min(1.0))
}

pub(super) fn draw(inventory: &Inventory, id: &DeviceId) -> Result<PowerDraw, String> {
    // A small partition at full load adds little to its card's power.
    if inventory.gpu(id).is_some_and(|card| card.parent.is_some()) {
        return Err(format!("{id} is a partition, which has no power of its own"));
    }
    let watts = read(inventory, id, "power", |card| &card.readings.power_watts)?;
    let limit_watts = read(inventory, id, "power limit", |card| &card.readings.power_limit_watts)?;
    if limit_watts == 0.0 {
        return Err(format!("the power limit of {id} is unsupported"));
    }
    Ok(PowerDraw { utilization: utilization(inventory, id).ok(), watts, limit_watts })
}
