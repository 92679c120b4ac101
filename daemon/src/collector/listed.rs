//! What the drivers say of processes, for which they need no shim.

use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;

use gputally_abi::codes::Runtime;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, Process, ProcessDevice, Vendor};
use gputally_model::{Additive, DeviceId, DeviceIndex, Interval, Nanos, Work};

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
    for card in &inventory.cards {
        let device = Arc::new(card.identity(IdentityEvidence::DriverProcess));
        for process in card.processes.value.iter().flatten().filter(|process| !process.graphics_only) {
            let memory_bytes = process.memory_bytes.filter(|_| card.processes.fresh().is_some());
            all.entry(Pid(process.pid))
                .or_default()
                .push(Listing { device: Arc::clone(&device), memory_bytes });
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

#[derive(Default)]
enum Ordinals {
    #[default]
    Unasked,

    /// The ordinals that can be told, and why the rest cannot.
    Known(Vec<((Runtime, u32), Arc<DeviceIdentity>)>, Option<&'static str>),
}

/// One process's use of devices that only a driver tells of.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DriverUses {
    cards: Vec<DriverUse>,
    #[serde(skip)]
    ordinals: Ordinals,
}

impl DriverUses {
    pub fn is_empty(&self) -> bool {
        self.cards.is_empty()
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
        self.cards.retain(|card| !covers(&card.device.id));
        self.cards.iter_mut().for_each(|card| card.present = false);
        for Listing { device, .. } in listed.iter().filter(|listing| !covers(&listing.device.id)) {
            if let Some(card) = self.cards.iter_mut().find(|card| card.device.id == device.id) {
                (card.seen.end, card.present) = (now, true);
            } else if let Some(index) = usage.index(device, inventory) {
                let seen = Interval { start: now, end: now };
                self.cards.push(DriverUse { device: Arc::clone(device), index, seen, present: true });
                self.ordinals = Ordinals::Unasked;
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
        for card in &self.cards {
            usage.ledger.expect_from(card.index, card.seen.start);
            let present = &mut usage.devices[card.index.0].now;
            present.in_use |= card.present;
            present.untraced = true;
        }
    }

    /// Works out the process's ordinals for its GPUs from its environment, once for each new GPU.
    /// Gives the process's rank and the number of ranks whenever it has done so.
    pub fn find_ordinals(&mut self, pid: Pid, inventory: &Inventory) -> Option<(Option<u32>, Option<u32>)> {
        let vendor =
            self.cards.first().filter(|_| matches!(self.ordinals, Ordinals::Unasked))?.device.vendor?;
        let environment = match pid.read("environ") {
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => return None,
            bytes => bytes.ok().filter(|bytes| !bytes.is_empty()),
        };
        let runtime = if vendor == Vendor::Nvidia { Runtime::Cuda } else { Runtime::Hip };
        let unread = VisibleDevices {
            devices: Vec::new(),
            doubt: Some("the daemon cannot read the process's variables"),
        };
        let VisibleDevices { devices, doubt } =
            environment.as_ref().map_or(unread, |bytes| inventory.visible(runtime, pid.0, bytes));
        let ordinals = (0..).zip(devices).map(|(ordinal, device)| ((runtime, ordinal), Arc::new(device)));
        self.ordinals = Ordinals::Known(ordinals.collect(), doubt);
        environment.map(|bytes| Environment(&bytes).rank())
    }

    /// Whatever the process ran on these GPUs stays unknown.
    pub fn close(&self, usage: &mut Usage) {
        for card in &self.cards {
            usage.ledger.record(card.index, Work::Unknown, card.seen);
            usage.devices[card.index.0].was_untraced = true;
        }
    }

    /// Adds the driver's GPUs and memory figures to the devices that the process's segment gave.
    pub fn complete(&self, process: &mut Process, listed: &[Listing]) {
        let (known, doubt) = match &self.ordinals {
            Ordinals::Known(known, doubt) if !self.cards.is_empty() => (&known[..], *doubt),
            Ordinals::Known(known, _) => (&known[..], None),
            _ => (&[][..], None),
        };
        process.unmapped_reason = doubt.map(Arc::from);
        let map = &mut process.devices;
        let named = known.iter().map(|(local, device)| (Some(*local), device));
        for (local, device) in named.chain(self.cards.iter().map(|card| (None, &card.device))) {
            if !map
                .iter()
                .any(|entry| entry.device.id == device.id || local.is_some() && entry.local == local)
            {
                let used = self.cards.iter().any(|card| card.device.id == device.id);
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
