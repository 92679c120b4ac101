//! AMD's cards, through the `amdgpu` driver's sysfs files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::driver::{self, Driver, Fault, Identity, Sensors, Slot, Stopped, Task};
use super::resolve::amd_uuid;
use super::sysfs::{entries, number, text};
use super::{CardProcess, PciAddress, ReadingStatus, Vendor, kfd};

/// Each sensor read restarts the kernel's five-second wait before it suspends an idle card.
const REST: Duration = Duration::from_secs(10);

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
    /// KFD's names for the card: one, or one for each partition.
    gpu_ids: Vec<u64>,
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
        let nodes: Vec<_> = kfd::nodes(&self.sysfs).into_iter().filter(|node| owner(node) == pci).collect();
        let render = entries(&folder.join("drm"), "renderD").unwrap_or_default();
        let identity = Identity {
            id: uuid.clone().filter(|_| unique).unwrap_or_else(|| pci.to_string()),
            name: name(folder),
            uuid,
            pci: Some(pci),
            parent: None,
            partition: None,
            index: nodes.first().map(|node| node.index),
            minor: render.first().map(|(minor, _)| *minor),
        };
        let gpu_ids = nodes.iter().map(|node| node.gpu_id).collect();
        Ok(vec![(identity, Handle { pci, folder: folder.clone(), gpu_ids })])
    }

    fn processes(&self, card: &Handle) -> Result<Vec<CardProcess>, Fault> {
        kfd::processes(&self.sysfs, &card.gpu_ids)
    }

    fn sensors(&self, card: &Handle) -> Sensors {
        let awake = self.may_ask(card);
        let hwmon = entries(&card.folder.join("hwmon"), "hwmon").unwrap_or_default();
        let hwmon = hwmon.into_iter().next().map_or_else(|| card.folder.join("hwmon"), |(_, folder)| folder);
        let sensor = |first: &str, second: &str| match awake.clone().and_then(|()| number(&hwmon.join(first)))
        {
            Err(fault) if fault.status == ReadingStatus::Unsupported => number(&hwmon.join(second)),
            other => other,
        };
        let busy = awake.clone().and_then(|()| number(&card.folder.join("gpu_busy_percent")));
        let sensors = Sensors {
            utilization: busy.and_then(driver::fraction),
            // These two are the kernel's own counts, and leave a card asleep.
            memory_used: number(&card.folder.join("mem_info_vram_used")).and_then(driver::bytes),
            memory_total: number(&card.folder.join("mem_info_vram_total")).and_then(driver::bytes),
            power: sensor("power1_average", "power1_input").and_then(|raw| driver::watts(raw, 1e6)),
            // The edge sensor, or the junction on a card that has none.
            temperature: sensor("temp1_input", "temp2_input").and_then(|raw| driver::celsius(raw, 1e3)),
            ..Sensors::default()
        };
        if awake.is_ok() {
            let may_sleep = text(&card.folder.join("power/control")).is_ok_and(|control| control == "auto");
            let resting = (may_sleep && sensors.utilization == Ok(0.0)).then(Instant::now);
            self.known().entry(card.pci).and_modify(|known| known.resting = resting);
        }
        sensors
    }
}

impl Amd {
    fn known(&self) -> MutexGuard<'_, BTreeMap<PciAddress, Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses where reading a sensor would wake the card, or keep it from going to sleep.
    fn may_ask(&self, card: &Handle) -> Result<(), Fault> {
        if text(&card.folder.join("power/runtime_status")).is_ok_and(|status| status.starts_with("suspend")) {
            return Err(Fault::stale("the card is suspended to save power, and a reading would wake it"));
        }
        let resting = self.known().get(&card.pci).and_then(|known| known.resting);
        let unused = || self.processes(card).unwrap_or_default().is_empty();
        if resting.is_some_and(|since| since.elapsed() < REST) && unused() {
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
