//! A scheduler's list of a job's devices, and the GPUs that it resolves to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::devices::{Gpu, Inventory, instance_numbers, is_uuid, named};

/// More devices than any node has.
const MAX_ENTRIES: usize = 256;
const MAX_NAME: usize = 64;
pub(super) const PARTITIONED: &str = "a number is ambiguous on a node with partitioned cards; give UUIDs";
const OVERWRITTEN: &str =
    "its processes have overwritten their environment, so it may hold any device or none";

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
    /// Any names but plain numbers.
    pub(super) names: BTreeSet<String>,
    pub(super) numbers: BTreeSet<usize>,
    pub(super) numbering: Numbering,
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
    /// For a list that could not be read, and so may name any GPU.
    pub fn unreadable(inventory: &'a Inventory) -> Self {
        let candidates = usable(inventory);
        let ambiguity = (!candidates.is_empty()).then_some((candidates.len(), OVERWRITTEN));
        Self { gpus: Vec::new(), candidates, ambiguity }
    }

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
        let is_name = |entry: &str| {
            is_uuid(entry)
                || numbering == Numbering::Driver
                    && (instance_numbers(entry).is_some()
                        || entry.contains(".com/gpu=") && !entry.ends_with("=all"))
        };
        for entry in list.unwrap_or_default().split(',').map(str::trim).take(MAX_ENTRIES) {
            match entry.parse() {
                Ok(number) if numbering != Numbering::Unknown => _ = gpu_list.numbers.insert(number),
                Err(_) if is_name(entry) && entry.len() <= MAX_NAME => {
                    _ = gpu_list.names.insert(entry.to_owned())
                }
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

    pub(super) fn can_mean(&self, number: usize, inventory: &Inventory) -> bool {
        if self.numbering == Numbering::Driver {
            inventory.gpus.iter().filter(|gpu| gpu.index.is_some_and(|it| it as usize == number)).count() == 1
        } else {
            number < usable(inventory).len()
        }
    }
}

/// The devices that a job can be given, in PCI order: partitions, and GPUs that have none. A lost GPU
/// keeps its place in a scheduler's count.
pub(super) fn usable(inventory: &Inventory) -> Vec<&Gpu> {
    let is_usable = |gpu: &&Gpu| inventory.partitions(&gpu.id).next().is_none() && !gpu.is_former_partition();
    inventory.gpus.iter().filter(is_usable).collect()
}

fn include<'a>(gpus: &mut Vec<&'a Gpu>, gpu: &'a Gpu) {
    if gpus.iter().all(|known| known.id != gpu.id) {
        gpus.push(gpu);
    }
}
