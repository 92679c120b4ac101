//! AMD's cards and their partitions, through the `amdgpu` driver's sysfs files.

mod metrics;
mod sensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gputally_model::DeviceId;
use gputally_model::report::{PciAddress, Vendor};
use itertools::Itertools;

use super::driver::{Driver, GpuSlot, PollerConfig, StopReason, XidSink};
use super::inventory::{GpuInfo, GpuProcess, Partition};
use super::kfd;
use super::readings::{MemoryHealth, ReadError, ReadingStatus, Result, Sensors};
use super::resolve::amd_uuid;
use super::sysfs::{entries, text};
use crate::os::lock;

/// How long an idle card is not read: each read restarts the kernel's five-second wait before it suspends.
const IDLE_BACKOFF: Duration = Duration::from_secs(10);

/// The backoff begins after this time, so that all reads of one polling round go through.
const ROUND_TIME: Duration = Duration::from_millis(500);

const WHOLE_CARD_ONLY: &str = "the driver measures it for the card, and not for a partition";

/// Whether there is an AMD GPU. Reads only files that the kernel answers without waking the GPU.
pub fn present(sysfs: &Path) -> bool {
    !cards(sysfs).is_empty()
}

/// Each card's sysfs directory, by PCI address.
fn cards(sysfs: &Path) -> BTreeMap<PciAddress, PathBuf> {
    let card = |node: PathBuf| {
        let dir = node.join("device").canonicalize().ok()?;
        let pci = PciAddress::parse(dir.file_name()?.to_str()?)?;
        let vendor =
            u64::from_str_radix(text(&dir.join("vendor")).ok()?.trim_start_matches("0x"), 16).ok()?;
        (Vendor::from_pci(vendor) == Some(Vendor::Amd)).then_some((pci, dir))
    };
    let nodes =
        ["card", "renderD"].map(|prefix| entries(&sysfs.join("class/drm"), prefix).unwrap_or_default());
    nodes.into_iter().flatten().filter_map(|(_, node)| card(node)).collect()
}

pub struct Amd {
    sysfs: PathBuf,
    known: Mutex<BTreeMap<PciAddress, CardState>>,
}

#[derive(Clone)]
struct CardState {
    dir: PathBuf,
    /// Cached, because the file cannot be read during a reset. Zero if the card has no unique ID.
    unique_id: Result<u64>,
    /// When the card was last found idle, which starts [`IDLE_BACKOFF`].
    idle_since: Option<Instant>,
    earlier: sensors::CardHistory,
    is_die: bool,
    is_second_die: bool,
}

pub struct Handle {
    pci: PciAddress,
    dir: PathBuf,
    /// The card's KFD node, or one for each partition.
    nodes: Vec<kfd::Node>,
}

impl Driver for Amd {
    type Handle = Handle;

    fn open(config: &PollerConfig, _: XidSink) -> Result<Self, StopReason> {
        Ok(Self { sysfs: config.sysfs.clone().into(), known: Mutex::default() })
    }

    fn slots(&self) -> Result<Vec<GpuSlot>, StopReason> {
        let cards = cards(&self.sysfs);
        let mut known = lock(&self.known);
        known.retain(|pci, card| cards.contains_key(pci) && card.unique_id.is_ok());
        for (pci, dir) in cards {
            let new = || CardState {
                unique_id: unique_id(&dir),
                idle_since: None,
                earlier: sensors::CardHistory::default(),
                is_die: sensors::is_die(&dir),
                is_second_die: sensors::is_second_die(&dir),
                dir,
            };
            known.entry(pci).or_insert_with(new);
        }
        Ok(known.keys().map(|pci| GpuSlot(pci.to_string())).collect())
    }

    fn devices(&self, slot: &GpuSlot) -> Result<Vec<(GpuInfo, Handle)>> {
        let known = lock(&self.known).clone();
        let card = PciAddress::parse(&slot.0).and_then(|pci| known.get_key_value(&pci));
        let (&pci, CardState { dir, unique_id, .. }) =
            card.ok_or_else(|| ReadError::lost("it is gone from sysfs"))?;
        let uuid = amd_uuid(unique_id.clone()?);
        let unique = known.values().filter(|other| other.unique_id == *unique_id).count() == 1;

        // A partition's node has its number in place of the PCI function.
        let owner = |node: &kfd::Node| {
            if known.contains_key(&node.pci) { node.pci } else { node.pci.first_function() }
        };
        let all = kfd::nodes(&self.sysfs);
        let nodes: Vec<_> = all.iter().filter(|node| owner(node) == pci).cloned().collect();
        let parts = if nodes.len() > 1 { &nodes[..] } else { &[] };
        let render = entries(&dir.join("drm"), "renderD").unwrap_or_default();
        let card = GpuInfo {
            id: DeviceId::new(uuid.clone().filter(|_| unique).unwrap_or_else(|| pci.to_string())),
            name: name(dir),
            uuid,
            pci: Some(pci),
            index: nodes.first().filter(|_| parts.is_empty()).map(|node| node.index),
            minor: render.first().filter(|_| parts.is_empty()).map(|(minor, _)| *minor),
            twin: twin(&known, pci),
            ..GpuInfo::default()
        };

        let handle = |nodes: &[kfd::Node]| Handle { pci, dir: dir.clone(), nodes: nodes.to_vec() };
        let partitions = (0..).zip(parts).map(|(number, node)| {
            let is_unique = all.iter().filter(|other| other.unique_id == node.unique_id).count() == 1;
            let uuid = amd_uuid(node.unique_id).filter(|uuid| is_unique && Some(uuid) != card.uuid.as_ref());
            let identity = GpuInfo {
                id: DeviceId::new(uuid.clone().unwrap_or_else(|| format!("{}-p{number}", card.id))),
                name: format!("{} partition {number}", card.name),
                uuid,
                pci: Some(pci),
                parent: Some(card.id.clone()),
                partition: Some(Partition::Amd { number }),
                index: Some(node.index),
                minor: node.render_minor,
                twin: None,
            };
            (identity, handle(std::slice::from_ref(node)))
        });
        Ok(std::iter::once((card.clone(), handle(&nodes))).chain(partitions).collect())
    }

    fn processes(&self, device: &Handle) -> Result<Vec<GpuProcess>> {
        match &device.nodes[..] {
            [] => Err(ReadError::unsupported("KFD, which lists the processes, does not show this GPU")),
            [node] => kfd::processes(&self.sysfs, node),
            _ => Err(ReadError::unsupported("the card is partitioned; see its partitions")),
        }
    }

    fn sensors(&self, info: &GpuInfo, device: &Handle) -> Sensors {
        if let ([node], Some(_)) = (&device.nodes[..], &info.parent) {
            return Sensors {
                memory_total_bytes: node.memory_bytes(),
                ..Sensors::none(&ReadError::unsupported(WHOLE_CARD_ONLY))
            };
        }
        let awake = self.check_awake(device);
        let (mut earlier, is_second_die) =
            lock(&self.known).get(&device.pci).map(|it| (it.earlier, it.is_second_die)).unwrap_or_default();
        let mut sensors = sensors::sensors(&device.dir, &awake, &mut earlier);
        if is_second_die {
            let shared = || Err(ReadError::unsupported("the card's first die measures it for both"));
            (sensors.power_watts, sensors.power_limit_watts, sensors.energy_joules) =
                (shared(), shared(), shared());
        }
        if awake.is_ok() {
            let may_sleep = text(&device.dir.join("power/control")).is_ok_and(|control| control == "auto");
            let idle_since = (may_sleep && sensors.utilization == Ok(0.0)).then(Instant::now);
            lock(&self.known)
                .entry(device.pci)
                .and_modify(|known| (known.idle_since, known.earlier) = (idle_since, earlier));
        }
        sensors
    }

    fn memory_health(&self, info: &GpuInfo, device: &Handle) -> MemoryHealth {
        let allowed = if info.parent.is_some() {
            Err(ReadError::unsupported(WHOLE_CARD_ONLY))
        } else {
            self.check_awake(device)
        };
        allowed.map_or_else(|fault| MemoryHealth::none(&fault), |()| sensors::memory_health(&device.dir))
    }

    /// Only a module that was built outside the kernel's tree has a version.
    fn version(&self) -> Option<String> {
        text(&self.sysfs.join("module/amdgpu/version")).ok()
    }
}

impl Amd {
    #[cfg(feature = "rocm-smi")]
    pub fn is_apu(&self, card: &Handle) -> bool {
        lock(&self.known).get(&card.pci).is_some_and(|known| known.earlier.is_apu)
    }

    /// Fails if reading a sensor would wake the card, or keep it from suspending.
    fn check_awake(&self, card: &Handle) -> Result<()> {
        if text(&card.dir.join("power/runtime_status")).is_ok_and(|status| status.starts_with("suspend")) {
            return Err(ReadError::stale("the GPU is suspended to save power, and a reading would wake it"));
        }
        let idle_since = lock(&self.known).get(&card.pci).and_then(|known| known.idle_since);
        let unused =
            || card.nodes.iter().all(|node| kfd::processes(&self.sysfs, node).unwrap_or_default().is_empty());
        if idle_since.is_some_and(|since| (ROUND_TIME..IDLE_BACKOFF).contains(&since.elapsed())) && unused() {
            return Err(ReadError::stale("the GPU was idle, and is left alone so that it can suspend"));
        }
        Ok(())
    }
}

/// The other die of a card that has two. The first comes just before the second in PCI order.
fn twin(known: &BTreeMap<PciAddress, CardState>, pci: PciAddress) -> Option<PciAddress> {
    let dies = known.iter().filter(|(_, card)| card.is_die);
    let mut pairs =
        dies.tuple_windows().filter(|((_, first), (_, second))| !first.is_second_die && second.is_second_die);
    pairs.find_map(|((&first, _), (&second, _))| {
        (first == pci).then_some(second).or((second == pci).then_some(first))
    })
}

fn unique_id(dir: &Path) -> Result<u64> {
    match text(&dir.join("unique_id")) {
        Ok(digits) => Ok(u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap_or(0)),
        Err(fault) if fault.status == ReadingStatus::Unsupported => Ok(0),
        Err(fault) => Err(fault),
    }
}

/// Only server cards know their product's name.
fn name(dir: &Path) -> String {
    let read = |file| text(&dir.join(file)).ok().filter(|value| !value.is_empty());
    read("product_name")
        .or(read("device").map(|id| format!("AMD GPU {id}")))
        .unwrap_or_else(|| "AMD GPU".to_owned())
}
