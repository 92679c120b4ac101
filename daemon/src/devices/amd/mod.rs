//! AMD's cards and their partitions, through the `amdgpu` driver's sysfs files.

mod sensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gputally_model::report::{PciAddress, Vendor};

use super::driver::{self, Driver, Fault, Identity, Sensors, Slot, Stopped, Task, Wear};
use super::resolve::amd_uuid;
use super::sysfs::{entries, text};
use super::{CardProcess, Partition, ReadingStatus, kfd};

/// Each sensor read restarts the kernel's five-second wait before it suspends an idle card.
const REST: Duration = Duration::from_secs(10);

/// The reads of one round go together, and the rest begins after them.
const ROUND: Duration = Duration::from_millis(500);

const ONLY_THE_CARD: &str = "the driver measures it for the card, and not for a partition";

/// Whether there is an AMD card. It reads only what the kernel knows without asking the card.
pub fn present(sysfs: &Path) -> bool {
    !cards(sysfs).is_empty()
}

/// Each card's folder, by its address.
fn cards(sysfs: &Path) -> BTreeMap<PciAddress, PathBuf> {
    let card = |node: PathBuf| {
        let folder = node.join("device").canonicalize().ok()?;
        let pci = PciAddress::parse(folder.file_name()?.to_str()?)?;
        let vendor =
            u64::from_str_radix(text(&folder.join("vendor")).ok()?.trim_start_matches("0x"), 16).ok()?;
        (Vendor::from_pci(vendor) == Some(Vendor::Amd)).then_some((pci, folder))
    };
    let nodes =
        ["card", "renderD"].map(|prefix| entries(&sysfs.join("class/drm"), prefix).unwrap_or_default());
    nodes.into_iter().flatten().filter_map(|(_, node)| card(node)).collect()
}

pub struct Amd {
    sysfs: PathBuf,
    known: Mutex<BTreeMap<PciAddress, Known>>,
}

#[derive(Clone)]
struct Known {
    folder: PathBuf,
    /// Kept once read, because it cannot be read during a reset. Zero if the card has none.
    unique_id: Result<u64, Fault>,
    /// Since when the sensors have been left alone.
    resting: Option<Instant>,
}

pub struct Handle {
    pci: PciAddress,
    folder: PathBuf,
    /// A card has one, or one for each partition.
    nodes: Vec<kfd::Node>,
    is_partition: bool,
}

impl Driver for Amd {
    type Handle<'a> = Handle;

    fn open(task: &Task) -> Result<Self, Stopped> {
        Ok(Self { sysfs: task.sysfs.clone().into(), known: Mutex::default() })
    }

    fn slots(&self) -> Result<Vec<Slot>, Fault> {
        let cards = cards(&self.sysfs);
        let mut known = self.known();
        known.retain(|pci, card| cards.contains_key(pci) && card.unique_id.is_ok());
        for (pci, folder) in cards {
            known.entry(pci).or_insert_with(|| Known {
                unique_id: unique_id(&folder),
                folder,
                resting: None,
            });
        }
        Ok(known.keys().map(|pci| Slot(pci.to_string())).collect())
    }

    fn devices(&self, slot: &Slot) -> Result<Vec<(Identity, Handle)>, Fault> {
        let known = self.known().clone();
        let card = PciAddress::parse(&slot.0).and_then(|pci| known.get_key_value(&pci));
        let (&pci, Known { folder, unique_id, .. }) =
            card.ok_or_else(|| Fault::lost("it is gone from sysfs"))?;
        let uuid = amd_uuid(unique_id.clone()?);
        let unique = known.values().filter(|other| other.unique_id == *unique_id).count() == 1;

        // A partition's node has its number in place of the PCI function.
        let owner = |node: &kfd::Node| {
            if known.contains_key(&node.pci) { node.pci } else { node.pci.first_function() }
        };
        let all = kfd::nodes(&self.sysfs);
        let nodes: Vec<_> = all.iter().filter(|node| owner(node) == pci).cloned().collect();
        let parts = if nodes.len() > 1 { &nodes[..] } else { &[] };
        let render = entries(&folder.join("drm"), "renderD").unwrap_or_default();
        let card = Identity {
            id: uuid.clone().filter(|_| unique).unwrap_or_else(|| pci.to_string()),
            name: name(folder),
            uuid,
            pci: Some(pci),
            index: nodes.first().filter(|_| parts.is_empty()).map(|node| node.index),
            minor: render.first().filter(|_| parts.is_empty()).map(|(minor, _)| *minor),
            ..Identity::default()
        };

        let handle = |nodes: &[kfd::Node], is_partition| Handle {
            pci,
            folder: folder.clone(),
            nodes: nodes.to_vec(),
            is_partition,
        };
        let partitions = (0..).zip(parts).map(|(number, node)| {
            let is_own = all.iter().filter(|other| other.unique_id == node.unique_id).count() == 1;
            let uuid = amd_uuid(node.unique_id).filter(|uuid| is_own && Some(uuid) != card.uuid.as_ref());
            let identity = Identity {
                id: uuid.clone().unwrap_or_else(|| format!("{}-p{number}", card.id)),
                name: format!("{} partition {number}", card.name),
                uuid,
                pci: Some(pci),
                parent: Some(card.id.clone()),
                partition: Some(Partition::Amd { number }),
                index: Some(node.index),
                minor: node.render_minor,
            };
            (identity, handle(std::slice::from_ref(node), true))
        });
        Ok(std::iter::once((card.clone(), handle(&nodes, false))).chain(partitions).collect())
    }

    fn processes(&self, device: &Handle) -> Result<Vec<CardProcess>, Fault> {
        match &device.nodes[..] {
            [] => Err(Fault::unsupported("KFD, which lists the processes, does not show this card")),
            [node] => kfd::processes(&self.sysfs, node),
            _ => Err(Fault::unsupported("the card is partitioned; see its partitions")),
        }
    }

    fn sensors(&self, device: &Handle) -> Sensors {
        if let ([node], true) = (&device.nodes[..], device.is_partition) {
            return Sensors {
                memory_total: node.memory_bytes(),
                ..Sensors::none(&Fault::unsupported(ONLY_THE_CARD))
            };
        }
        let awake = self.may_ask(device);
        let sensors = sensors::sensors(&device.folder, &awake);
        if awake.is_ok() {
            let may_sleep = text(&device.folder.join("power/control")).is_ok_and(|control| control == "auto");
            let resting = (may_sleep && sensors.utilization == Ok(0.0)).then(Instant::now);
            self.known().entry(device.pci).and_modify(|known| known.resting = resting);
        }
        sensors
    }

    fn wear(&self, device: &Handle) -> Wear {
        let allowed =
            if device.is_partition { Err(Fault::unsupported(ONLY_THE_CARD)) } else { self.may_ask(device) };
        allowed.map_or_else(|fault| Wear::none(&fault), |()| sensors::wear(&device.folder))
    }

    /// Only a module that was built apart from the kernel has one.
    fn version(&self) -> Option<String> {
        text(&self.sysfs.join("module/amdgpu/version")).ok()
    }
}

impl Amd {
    fn known(&self) -> MutexGuard<'_, BTreeMap<PciAddress, Known>> {
        driver::locked(&self.known)
    }

    /// Refuses where reading a sensor would wake the card, or keep it from going to sleep.
    fn may_ask(&self, card: &Handle) -> Result<(), Fault> {
        if text(&card.folder.join("power/runtime_status")).is_ok_and(|status| status.starts_with("suspend")) {
            return Err(Fault::stale("the card is suspended to save power, and a reading would wake it"));
        }
        let resting = self.known().get(&card.pci).and_then(|known| known.resting);
        let unused =
            || card.nodes.iter().all(|node| kfd::processes(&self.sysfs, node).unwrap_or_default().is_empty());
        if resting.is_some_and(|since| (ROUND..REST).contains(&since.elapsed())) && unused() {
            return Err(Fault::stale("the card was idle, and is left alone so that it can suspend"));
        }
        Ok(())
    }
}

fn unique_id(folder: &Path) -> Result<u64, Fault> {
    match text(&folder.join("unique_id")) {
        Ok(digits) => Ok(u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap_or(0)),
        Err(fault) if fault.status == ReadingStatus::Unsupported => Ok(0),
        Err(fault) => Err(fault),
    }
}

/// Only server cards know their product's name.
fn name(folder: &Path) -> String {
    let read = |file| text(&folder.join(file)).ok().filter(|value| !value.is_empty());
    read("product_name")
        .or(read("device").map(|id| format!("AMD GPU {id}")))
        .unwrap_or_else(|| "AMD GPU".to_owned())
}
