//! A scheduler's list of a job's devices, and the GPUs that it resolves to.

use std::collections::BTreeSet;

use gputally_model::DeviceId;
use gputally_model::report::Vendor;
use serde::{Deserialize, Serialize};

use crate::devices::{Card, Inventory, Partition};
use crate::settings::{Jobs, SlurmGpuOrder};

/// More devices than any node has.
const MAX_ENTRIES: usize = 256;
const MAX_NAME: usize = 64;
const NVIDIA_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const FIRST_DYNAMIC_MAJOR: u32 = 234;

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
    pub cards: Vec<&'a Card>,
    /// The GPUs that the list's numbers may mean, where that is not confirmed.
    pub candidates: Vec<&'a Card>,
    /// How many of the candidates are meant, and why they cannot be told.
    pub ambiguity: Option<(usize, Ambiguity)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ambiguity {
    Order,
    Partitions,
}

impl Ambiguity {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Order => {
                "Slurm's numbers follow either PCI addresses or device files, which differ on this node; \
                 set jobs.slurm_gpu_order"
            }
            Self::Partitions => "a number is ambiguous on a node with partitioned cards; give UUIDs",
        }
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
        let mut cards = Vec::new();
        for name in &self.names {
            if let [gpu] = named(inventory, name)[..] {
                include(&mut cards, gpu);
            }
        }
        let numbers: Vec<_> =
            self.numbers.iter().copied().filter(|&it| self.can_mean(it, inventory)).collect();
        // Slurm can name one set of devices both ways.
        if numbers.is_empty() || self.numbering == Numbering::Slurm && cards.len() >= numbers.len() {
            return ResolvedGpus { cards, ..ResolvedGpus::default() };
        }
        let all = usable(inventory);
        let seen: Vec<_> = all.iter().copied().filter(|gpu| used.contains(&gpu.id)).collect();
        let (mut interpretations, ambiguity) = if self.numbering == Numbering::Driver {
            let has = |gpu: &&Card| gpu.index.is_some_and(|index| numbers.contains(&(index as usize)));
            (vec![inventory.cards.iter().filter(has).collect()], Ambiguity::Order)
        } else if all.iter().any(|gpu| gpu.parent.is_some()) {
            let settled = self.numbering == Numbering::Slurm && seen.len() == numbers.len();
            (if settled { vec![seen.clone()] } else { vec![all, Vec::new()] }, Ambiguity::Partitions)
        } else {
            (self.interpretations(&numbers, &all, settings.slurm_gpu_order), Ambiguity::Order)
        };
        let fits = |interpretation: &Vec<&Card>| {
            seen.iter().all(|gpu| interpretation.iter().any(|it| it.id == gpu.id))
        };
        if ambiguity == Ambiguity::Order && interpretations.iter().any(fits) {
            interpretations.retain(fits);
        }
        if let [interpretation] = &interpretations[..] {
            interpretation.iter().for_each(|gpu| include(&mut cards, gpu));
            return ResolvedGpus { cards, ..ResolvedGpus::default() };
        }
        let mut candidates = Vec::new();
        interpretations.into_iter().flatten().for_each(|gpu| include(&mut candidates, gpu));
        let count = numbers.len() - if self.numbering == Numbering::Slurm { cards.len() } else { 0 };
        ResolvedGpus { cards, candidates, ambiguity: Some((count, ambiguity)) }
    }

    fn can_mean(&self, number: usize, inventory: &Inventory) -> bool {
        if self.numbering == Numbering::Driver {
            inventory.cards.iter().filter(|gpu| gpu.index.is_some_and(|it| it as usize == number)).count()
                == 1
        } else {
            number < usable(inventory).len()
        }
    }

    /// The different sets of `cards`, which are in PCI order, that the numbers can stand for.
    fn interpretations<'a>(
        &self,
        numbers: &[usize],
        cards: &[&'a Card],
        order: SlurmGpuOrder,
    ) -> Vec<Vec<&'a Card>> {
        let mut by_minor = cards.to_vec();
        by_minor.sort_by_key(|gpu| gpu.minor);
        let orders = match (self.numbering, order) {
            (Numbering::Slurm, SlurmGpuOrder::Unknown) => vec![cards, &by_minor],
            (Numbering::Slurm, SlurmGpuOrder::Minor) => vec![&by_minor[..]],
            _ => vec![cards],
        };
        let read = |order: &[&Card]| {
            let is_meant = |gpu: &&Card| numbers.iter().any(|&number| order[number].id == gpu.id);
            cards.iter().copied().filter(is_meant).collect()
        };
        let mut interpretations: Vec<_> = orders.into_iter().map(read).collect();
        interpretations.dedup();
        interpretations
    }
}

/// The devices among a device cgroup's character devices, as major and minor numbers.
pub(crate) fn permitted_gpus<'a>(inventory: &'a Inventory, files: &[(u32, u32)]) -> Vec<&'a Card> {
    let has_file = |gpu: &Card| {
        let major = if gpu.vendor == Vendor::Nvidia { NVIDIA_MAJOR } else { DRM_MAJOR };
        gpu.minor.is_some_and(|minor| files.contains(&(major, minor)))
    };
    let is_permitted = |gpu: &&Card| match gpu.partition {
        // An instance takes its parent's file and two of `nvidia-caps`, whose major number is not fixed.
        Some(Partition::Mig { capability_minors, .. }) => {
            let has_both = |[one, other]: [u32; 2]| {
                let mut majors = files.iter().filter(|file| file.1 == one && file.0 >= FIRST_DYNAMIC_MAJOR);
                majors.any(|&(major, _)| files.contains(&(major, other)))
            };
            let parent = gpu.parent.as_ref().and_then(|parent| inventory.card(parent));
            parent.is_some_and(has_file) && capability_minors.is_some_and(has_both)
        }
        _ => has_file(gpu),
    };
    usable(inventory).into_iter().filter(is_permitted).collect()
}

/// The devices that a job can be given, in PCI order: partitions, and GPUs that have none. A lost GPU
/// keeps its place in a scheduler's count.
pub(super) fn usable(inventory: &Inventory) -> Vec<&Card> {
    let is_usable =
        |gpu: &&Card| inventory.partitions(&gpu.id).next().is_none() && !gpu.is_former_partition();
    inventory.cards.iter().filter(is_usable).collect()
}

fn is_uuid(entry: &str) -> bool {
    entry.len() > 4 && (entry.starts_with("GPU-") || entry.starts_with("MIG-"))
}

/// The GPUs that have this ID, else this PCI address or start of a UUID.
fn named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Card> {
    if let Some(gpu) = inventory.card(&DeviceId::new(name)) {
        return vec![gpu];
    }
    let starts = |uuid: &str| uuid.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let fits = |gpu: &&Card| match is_uuid(name) {
        true => gpu.uuid.as_deref().is_some_and(starts),
        false => {
            gpu.parent.is_none() && gpu.pci.is_some_and(|pci| pci.to_string().eq_ignore_ascii_case(name))
        }
    };
    inventory.cards.iter().filter(fits).collect()
}

fn include<'a>(cards: &mut Vec<&'a Card>, gpu: &'a Card) {
    if cards.iter().all(|known| known.id != gpu.id) {
        cards.push(gpu);
    }
}
