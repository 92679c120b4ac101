//! What the drivers say of processes, for which they need no shim.

use std::collections::HashMap;
use std::sync::Arc;

use gputally_abi::codes::Runtime;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, Process, ProcessDevice, Vendor};
use gputally_model::{Additive, DeviceId, DeviceIndex, Interval, Nanos, Work};
use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::devices::{Inventory, VisibleDevices};
use crate::os::{Environment, Pid};

/// One entry of a driver's list of the processes on a GPU.
pub(super) struct Listing {
    device: Arc<DeviceIdentity>,
    memory_bytes: Option<u64>,
}

/// The drivers' process lists, by process. A stale list still says which processes were there.
pub(super) fn listings(inventory: &Inventory) -> HashMap<Pid, Vec<Listing>> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for gpu in &inventory.gpus {
        let device = Arc::new(gpu.identity(IdentityEvidence::DriverProcess));
        for process in gpu.processes.value.iter().flatten().filter(|process| process.computes()) {
            let memory_bytes = process.memory_bytes.filter(|_| gpu.processes.fresh().is_some());
            let listing = Listing { device: Arc::clone(&device), memory_bytes };
            all.entry(Pid(process.pid)).or_default().push(listing);
        }
    }
    all
}

/// A GPU on which a driver has listed the process, and of which its segment says nothing.
#[derive(Serialize, Deserialize)]
struct DriverUse {
    device: Arc<DeviceIdentity>,
    index: DeviceIndex,
    seen: Interval,
    present: bool,
}

/// One process's use of devices that only a driver tells of.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DriverUses {
    #[serde(rename = "cards")]
    gpus: Vec<DriverUse>,
    /// The devices by their ordinals in the runtime, once the environment has been read.
    #[serde(skip)]
    ordinals: Option<(Runtime, VisibleDevices)>,
}

impl DriverUses {
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty()
    }

    /// Takes the present listings of a running process. Those on GPUs that its segment `covers` add
    /// only their memory.
    pub fn update(
        &mut self,
        listed: &[Listing],
        covers: impl Fn(&DeviceId) -> bool,
        now: Nanos,
        inventory: &Inventory,
        usage: &mut Usage,
    ) {
        self.gpus.retain(|gpu| !covers(&gpu.device.id));
        self.gpus.iter_mut().for_each(|gpu| gpu.present = false);
        for Listing { device, .. } in listed.iter().filter(|listing| !covers(&listing.device.id)) {
            if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.device.id == device.id) {
                (gpu.seen.end, gpu.present) = (now, true);
            } else if let Some(index) = usage.index(device, inventory) {
                let seen = Interval { start: now, end: now };
                self.gpus.push(DriverUse { device: Arc::clone(device), index, seen, present: true });
                self.ordinals = None;
            }
        }
        self.expect_more(usage);
        for listing in listed {
            if let Some(used) = usage.devices.iter_mut().find(|used| used.device.id == listing.device.id) {
                used.now.memory_bytes = used.now.memory_bytes.plus(listing.memory_bytes);
            }
        }
    }

    /// Tells the job that this running process's work on these GPUs is not traced.
    pub fn expect_more(&self, usage: &mut Usage) {
        for gpu in &self.gpus {
            usage.ledger.expect_from(gpu.index, gpu.seen.start);
            let present = &mut usage.devices[gpu.index.0].now;
            present.in_use |= gpu.present;
            present.untraced = true;
        }
    }

    /// Works out the process's ordinals for its GPUs from its environment, once for each new GPU.
    /// Gives the process's rank and the number of ranks whenever it has done so.
    pub fn find_ordinals(&mut self, pid: Pid, inventory: &Inventory) -> Option<(Option<u32>, Option<u32>)> {
        let vendor = self.gpus.first().filter(|_| self.ordinals.is_none())?.device.vendor?;
        let environment = match pid.read("environ") {
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => return None,
            bytes => bytes.ok().filter(|bytes| !bytes.is_empty() && !Environment(bytes).is_overwritten()),
        };
        let runtime = if vendor == Vendor::Nvidia { Runtime::Cuda } else { Runtime::Hip };
        let unread = VisibleDevices {
            devices: Vec::new(),
            unknown_reason: Some("the daemon cannot read the process's variables"),
        };
        let visible = environment.as_ref().map_or(unread, |bytes| inventory.visible(runtime, pid.0, bytes));
        self.ordinals = Some((runtime, visible));
        environment.map(|bytes| Environment(&bytes).rank())
    }

    /// Whatever the process ran on these GPUs stays unknown.
    pub fn close(&self, usage: &mut Usage) {
        for gpu in &self.gpus {
            usage.ledger.record(gpu.index, Work::Unknown, gpu.seen);
            usage.devices[gpu.index.0].was_untraced = true;
        }
    }

    /// Adds the driver's GPUs and memory figures to the devices that the process's segment gave.
    pub fn complete(&self, process: &mut Process, listed: &[Listing]) {
        let ordinals = self.ordinals.as_ref();
        process.unmapped_reason = ordinals
            .and_then(|(_, visible)| visible.unknown_reason)
            .filter(|_| !self.is_empty())
            .map(Arc::from);
        let map = &mut process.devices;
        let named = ordinals.into_iter().flat_map(|(runtime, visible)| {
            (0..).map(|ordinal| Some((*runtime, ordinal))).zip(&visible.devices)
        });
        for (local, device) in named.chain(self.gpus.iter().map(|gpu| (None, &gpu.device))) {
            let is_same = |entry: &ProcessDevice| {
                entry.device.id == device.id || local.is_some() && entry.local == local
            };
            if !map.iter().any(is_same) {
                let used = self.gpus.iter().any(|gpu| gpu.device.id == device.id);
                let device = Arc::clone(device);
                map.push(ProcessDevice {
                    local,
                    device,
                    used,
                    counts: None,
                    in_flight: None,
                    memory_bytes: None,
                });
            }
        }
        for entry in map {
            let listing = listed.iter().find(|listing| listing.device.id == entry.device.id);
            entry.memory_bytes = listing.and_then(|listing| listing.memory_bytes);
        }
    }
}
