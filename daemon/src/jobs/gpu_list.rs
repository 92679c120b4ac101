//! A scheduler's list of a job's devices, and the GPUs that it resolves to.

use std::collections::BTreeSet;

use gputally_model::DeviceId;
use gputally_model::report::Vendor;
use serde::{Deserialize, Serialize};

use super::schedulers::slurm;
use crate::devices::{Gpu, Inventory, Partition};
use crate::settings::Jobs;

/// More devices than any node has.
const MAX_ENTRIES: usize = 256;
const MAX_NAME: usize = 64;
const NVIDIA_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const FIRST_DYNAMIC_MAJOR: u32 = 234;
pub(super) const PARTITIONED: &str = "a number is ambiguous on a node with partitioned cards; give UUIDs";

/// What the numbers in a list follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Numbering {
    /// The numbers may count from the job's own first device, and so say nothing.
    #[default]
    Unknown,
    /// Slurm's numbers, whose order is a setting.
    Slurm,
    /// PCI addresses.
    Pci,
    /// The driver's index.
    Driver,
}

/// Devices as a scheduler names them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GpuList {
    /// UUIDs, their prefixes, and PCI addresses.
    names: BTreeSet<String>,
    numbers: BTreeSet<usize>,
    numbering: Numbering,
}

/// The GPUs that a [`GpuList`] means.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct ResolvedGpus<'a> {
    /// The GPUs that are certain.
    pub gpus: Vec<&'a Gpu>,
    /// The GPUs that the list's numbers may mean, where that is not confirmed.
    pub candidates: Vec<&'a Gpu>,
    /// How many of the candidates are meant, and why they cannot be told.
    pub ambiguity: Option<(usize, &'static str)>,
}

impl<'a> ResolvedGpus<'a> {
    pub(super) fn add(&mut self, gpus: impl IntoIterator<Item = &'a Gpu>) {
        gpus.into_iter().for_each(|gpu| include(&mut self.gpus, gpu));
    }

    pub(super) fn add_candidates(&mut self, gpus: Vec<&'a Gpu>, count: usize, reason: &'static str) {
        gpus.into_iter().for_each(|gpu| include(&mut self.candidates, gpu));
        self.ambiguity = Some((count, reason));
    }
}

impl GpuList {
    /// Parses an environment variable. Entries that name no device, such as `-1`, `all` or `NoDevFiles`, are skipped.
    pub fn of(list: Option<&str>, numbering: Numbering) -> Self {
        let mut gpu_list = Self { numbering, ..Self::default() };
        for entry in list.unwrap_or_default().split(',').map(str::trim).take(MAX_ENTRIES) {
            match entry.parse() {
                Ok(number) if numbering != Numbering::Unknown => _ = gpu_list.numbers.insert(number),
                _ if is_uuid(entry) && entry.len() <= MAX_NAME => _ = gpu_list.names.insert(entry.to_owned()),
                _ => {}
            }
        }
        gpu_list
    }

    /// Reads an operator's list, in which every entry must name a device.
    pub fn checked(entries: &[String], numbering: Numbering, inventory: &Inventory) -> Result<Self, String> {
        let mut gpu_list = Self { numbering, ..Self::default() };
        for entry in entries.iter().map(|entry| entry.trim()) {
            let unknown = |how| {
                let entry: String = entry.chars().take(MAX_NAME).collect();
                format!("{entry:?} names {how} device of this node; `gputally gpus` lists them")
            };
            match (entry.parse::<usize>(), &named(inventory, entry)[..]) {
                (Ok(number), _) if gpu_list.can_mean(number, inventory) => {
                    _ = gpu_list.numbers.insert(number)
                }
                (Err(_), [gpu]) => _ = gpu_list.names.insert(gpu.id.to_string()),
                (Ok(_), _) | (_, []) => return Err(unknown("no")),
                _ => return Err(unknown("more than one")),
            }
        }
        Ok(gpu_list)
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.numbers.is_empty()
    }

    pub fn len(&self) -> usize {
        self.names.len().max(self.numbers.len())
    }

    /// Each step and task may be told of only its own part of a job's devices.
    pub fn add(&mut self, other: Self) {
        if self.numbers.is_empty() && !other.numbers.is_empty() {
            self.numbering = other.numbering;
        }
        self.names.extend(other.names.into_iter().take(MAX_ENTRIES.saturating_sub(self.names.len())));
        if self.numbering == other.numbering {
            self.numbers
                .extend(other.numbers.into_iter().take(MAX_ENTRIES.saturating_sub(self.numbers.len())));
        }
    }

    /// The devices that the job has `used` can settle what its numbers mean.
    pub fn resolve<'a>(
        &self,
        inventory: &'a Inventory,
        settings: &Jobs,
        used: &[DeviceId],
    ) -> ResolvedGpus<'a> {
        let mut resolved = ResolvedGpus::default();
        resolved
            .add(self.names.iter().map(|name| named(inventory, name)).filter(|it| it.len() == 1).flatten());
        let numbers: Vec<_> =
            self.numbers.iter().copied().filter(|&it| self.can_mean(it, inventory)).collect();
        let all = usable(inventory);
        match self.numbering {
            _ if numbers.is_empty() => {}
            Numbering::Driver => {
                let has = |gpu: &&Gpu| gpu.index.is_some_and(|index| numbers.contains(&(index as usize)));
                resolved.add(inventory.gpus.iter().filter(has));
            }
            Numbering::Slurm => {
                let used = all.iter().copied().filter(|gpu| used.contains(&gpu.id)).collect();
                slurm::resolve_numbers(&mut resolved, &numbers, all, used, settings.slurm_gpu_order);
            }
            _ if all.iter().any(|gpu| gpu.parent.is_some()) => {
                resolved.add_candidates(all, numbers.len(), PARTITIONED)
            }
            _ => resolved.add(numbers.iter().map(|&number| all[number])),
        }
        resolved
    }

    fn can_mean(&self, number: usize, inventory: &Inventory) -> bool {
        if self.numbering == Numbering::Driver {
            inventory.gpus.iter().filter(|gpu| gpu.index.is_some_and(|it| it as usize == number)).count() == 1
        } else {
            number < usable(inventory).len()
        }
    }
}

/// The devices among a device cgroup's character devices, as major and minor numbers.
pub(crate) fn permitted_gpus<'a>(inventory: &'a Inventory, files: &[(u32, u32)]) -> Vec<&'a Gpu> {
    let has_file = |gpu: &Gpu| {
        let major = if gpu.vendor == Vendor::Nvidia { NVIDIA_MAJOR } else { DRM_MAJOR };
        gpu.minor.is_some_and(|minor| files.contains(&(major, minor)))
    };
    let is_permitted = |gpu: &&Gpu| match gpu.partition {
        // An instance takes its parent's file and two of `nvidia-caps`, whose major number is not fixed.
        Some(Partition::Mig { capability_minors, .. }) => {
            let has_both = |[one, other]: [u32; 2]| {
                let mut majors = files.iter().filter(|file| file.1 == one && file.0 >= FIRST_DYNAMIC_MAJOR);
                majors.any(|&(major, _)| files.contains(&(major, other)))
            };
            let parent = gpu.parent.as_ref().and_then(|parent| inventory.gpu(parent));
            parent.is_some_and(has_file) && capability_minors.is_some_and(has_both)
        }
        _ => has_file(gpu),
    };
    usable(inventory).into_iter().filter(is_permitted).collect()
}

/// The devices that a job can be given, in PCI order: partitions, and GPUs that have none. A lost GPU
/// keeps its place in a scheduler's count.
pub(super) fn usable(inventory: &Inventory) -> Vec<&Gpu> {
    let is_usable = |gpu: &&Gpu| inventory.partitions(&gpu.id).next().is_none() && !gpu.is_former_partition();
    inventory.gpus.iter().filter(is_usable).collect()
}

fn is_uuid(entry: &str) -> bool {
    entry.len() > 4 && (entry.starts_with("GPU-") || entry.starts_with("MIG-"))
}

/// The GPUs that have this ID, else this PCI address or start of a UUID.
fn named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Gpu> {
    if let Some(gpu) = inventory.gpu(&DeviceId::new(name)) {
        return vec![gpu];
    }
    let starts = |uuid: &str| uuid.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let fits = |gpu: &&Gpu| match is_uuid(name) {
        true => gpu.uuid.as_deref().is_some_and(starts),
        false => {
            gpu.parent.is_none() && gpu.pci.is_some_and(|pci| pci.to_string().eq_ignore_ascii_case(name))
        }
    };
    inventory.gpus.iter().filter(fits).collect()
}

fn include<'a>(gpus: &mut Vec<&'a Gpu>, gpu: &'a Gpu) {
    if gpus.iter().all(|known| known.id != gpu.id) {
        gpus.push(gpu);
    }
}
