//! The devices of one job.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::{AllocationEvidence, DeviceIdentity, JobDevice};
use gputally_model::{DeviceIndex, Ledger, Samples};
use serde::{Deserialize, Serialize};

use super::regions::Regions;
use crate::devices::{Gpu, Inventory};

/// The most devices for one job that no driver lists.
const RUNTIME_ONLY: usize = 128;

/// A job's ledgers, and which device each of their indices stands for.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Usage {
    pub ledger: Ledger,
    pub regions: Regions,
    pub devices: Vec<UsedDevice>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct UsedDevice {
    pub device: Arc<DeviceIdentity>,
    /// A process of the job has been on the device.
    pub used: bool,
    /// How the job is known to hold the device, or to have held it.
    pub allocated: Option<AllocationEvidence>,
    /// The time in which the job held the device unused, and the driver would not have shown a use.
    pub unwatched: Duration,
    /// A process that has ended used the device without tracing it.
    pub was_untraced: bool,
    /// What the running processes do with the device, gathered anew in each poll.
    #[serde(skip)]
    pub now: CurrentUse,
    peak_memory_bytes: Option<u64>,
}

#[derive(Default)]
pub(super) struct CurrentUse {
    pub in_use: bool,
    pub untraced: bool,
    pub memory_bytes: Option<u64>,
}

impl Usage {
    /// The device's index, which is new if the job has not used it before. `None` past the limit.
    pub fn index(&mut self, device: &Arc<DeviceIdentity>, inventory: &Inventory) -> Option<DeviceIndex> {
        let has_room = self.devices.len() < RUNTIME_ONLY || inventory.gpu(&device.id).is_some();
        let index = self.find(device).or_else(|| has_room.then(|| self.add(device)))?;
        self.devices[index.0].used = true;
        Some(index)
    }

    /// Counts a GPU among the job's devices, whether it uses it or not.
    pub fn hold(&mut self, gpu: &Arc<DeviceIdentity>, evidence: AllocationEvidence) {
        let index = self.find(gpu).unwrap_or_else(|| self.add(gpu));
        self.devices[index.0].allocated = Some(evidence);
    }

    fn find(&self, device: &DeviceIdentity) -> Option<DeviceIndex> {
        self.devices.iter().position(|used| used.device.id == device.id).map(DeviceIndex)
    }

    fn add(&mut self, device: &Arc<DeviceIdentity>) -> DeviceIndex {
        self.devices.push(UsedDevice {
            device: Arc::clone(device),
            used: false,
            allocated: None,
            unwatched: Duration::ZERO,
            was_untraced: false,
            now: CurrentUse::default(),
            peak_memory_bytes: None,
        });
        self.ledger.add_device()
    }

    /// Takes the drivers' readings as holding for the `period` that has just passed.
    pub fn sample(&mut self, inventory: &Inventory, period: Duration) {
        for (index, used) in self.devices.iter_mut().enumerate().filter(|(_, used)| used.now.in_use) {
            used.peak_memory_bytes = used.peak_memory_bytes.max(used.now.memory_bytes);
            if let Some(more) = inventory.gpu(&used.device.id).and_then(|gpu| utilization(gpu, period)) {
                self.ledger.sample(DeviceIndex(index), more);
            }
        }
    }
}

impl UsedDevice {
    pub fn view(&self) -> JobDevice {
        JobDevice {
            device: Arc::clone(&self.device),
            used: self.used,
            allocated: self.allocated.is_some(),
            evidence: self.allocated,
            peak_memory_bytes: self.peak_memory_bytes,
        }
    }
}

/// The driver's utilisation of a GPU, taken to hold for `time`.
pub(super) fn utilization(gpu: &Gpu, time: Duration) -> Option<Samples> {
    let share = gpu.readings.utilization.fresh().filter(|share| (0.0..=1.0).contains(*share))?;
    Some(Samples { time, busy: time.mul_f64(*share), energy_microjoules: None })
}
