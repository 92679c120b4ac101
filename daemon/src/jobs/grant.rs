//! A scheduler's list of a job's devices, and the cards that it means.

use std::collections::BTreeSet;

use gputally_model::DeviceId;
use gputally_model::report::Vendor;
use serde::{Deserialize, Serialize};

use crate::devices::{Card, Inventory, Partition};
use crate::settings::SlurmGpuOrder;

/// More devices than any node has.
const MOST_ENTRIES: usize = 256;
const LONGEST_NAME: usize = 64;
const NVIDIA_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const FIRST_DYNAMIC_MAJOR: u32 = 234;

/// What the numbers in a list follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Numbering {
    /// They may count from the job's own first device, and so say nothing.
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
pub(crate) struct Grant {
    /// UUIDs, their prefixes, and PCI addresses.
    names: BTreeSet<String>,
    numbers: BTreeSet<usize>,
    numbering: Numbering,
}

/// The cards that a [`Grant`] means.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Meaning<'a> {
    /// Those that it means for certain.
    pub cards: Vec<&'a Card>,
    /// Those that its numbers may mean, where that is not confirmed.
    pub candidates: Vec<&'a Card>,
    /// How many of the candidates it means, and why they cannot be told.
    pub doubt: Option<(usize, Doubt)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Doubt {
    Order,
    Partitions,
}

impl Doubt {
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

impl Grant {
    /// Reads a variable. Entries that name no device, such as `-1`, `all` or `NoDevFiles`, are passed over.
    pub fn of(list: Option<&str>, numbering: Numbering) -> Self {
        let mut grant = Self { numbering, ..Self::default() };
        for entry in list.unwrap_or_default().split(',').map(str::trim).take(MOST_ENTRIES) {
            match entry.parse() {
                Ok(number) if numbering != Numbering::Unknown => _ = grant.numbers.insert(number),
                _ if is_uuid(entry) && entry.len() <= LONGEST_NAME => {
                    _ = grant.names.insert(entry.to_owned())
                }
                _ => {}
            }
        }
        grant
    }

    /// Reads an operator's list, in which every entry must name a device.
    pub fn checked(entries: &[String], numbering: Numbering, inventory: &Inventory) -> Result<Self, String> {
        let mut grant = Self { numbering, ..Self::default() };
        for entry in entries.iter().map(|entry| entry.trim()) {
            let unknown = |how| {
                let entry: String = entry.chars().take(LONGEST_NAME).collect();
                format!("{entry:?} names {how} device of this node; `gputally gpus` lists them")
            };
            match (entry.parse::<usize>(), &named(inventory, entry)[..]) {
                (Ok(number), _) if grant.can_mean(number, inventory) => _ = grant.numbers.insert(number),
                (Err(_), [card]) => _ = grant.names.insert(card.id.to_string()),
                (Ok(_), _) | (_, []) => return Err(unknown("no")),
                _ => return Err(unknown("more than one")),
            }
        }
        Ok(grant)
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
        self.names.extend(other.names.into_iter().take(MOST_ENTRIES.saturating_sub(self.names.len())));
        if self.numbering == other.numbering {
            self.numbers
                .extend(other.numbers.into_iter().take(MOST_ENTRIES.saturating_sub(self.numbers.len())));
        }
    }

    /// The devices that the job has `used` can settle what its numbers mean.
    pub fn meaning<'a>(
        &self,
        inventory: &'a Inventory,
        order: SlurmGpuOrder,
        used: &[DeviceId],
    ) -> Meaning<'a> {
        let mut cards = Vec::new();
        for name in &self.names {
            if let [card] = named(inventory, name)[..] {
                include(&mut cards, card);
            }
        }
        let numbers: Vec<_> =
            self.numbers.iter().copied().filter(|&it| self.can_mean(it, inventory)).collect();
        // Slurm can name one set of devices both ways.
        if numbers.is_empty() || self.numbering == Numbering::Slurm && cards.len() >= numbers.len() {
            return Meaning { cards, ..Meaning::default() };
        }
        let all = usable(inventory);
        let seen: Vec<_> = all.iter().copied().filter(|card| used.contains(&card.id)).collect();
        let (mut readings, doubt) = if self.numbering == Numbering::Driver {
            let has = |card: &&Card| card.index.is_some_and(|index| numbers.contains(&(index as usize)));
            (vec![inventory.cards.iter().filter(has).collect()], Doubt::Order)
        } else if all.iter().any(|card| card.parent.is_some()) {
            let settled = self.numbering == Numbering::Slurm && seen.len() == numbers.len();
            (if settled { vec![seen.clone()] } else { vec![all, Vec::new()] }, Doubt::Partitions)
        } else {
            (self.readings(&numbers, &all, order), Doubt::Order)
        };
        let fits = |reading: &Vec<&Card>| seen.iter().all(|card| reading.iter().any(|it| it.id == card.id));
        if doubt == Doubt::Order && readings.iter().any(fits) {
            readings.retain(fits);
        }
        if let [reading] = &readings[..] {
            reading.iter().for_each(|card| include(&mut cards, card));
            return Meaning { cards, ..Meaning::default() };
        }
        let mut candidates = Vec::new();
        readings.into_iter().flatten().for_each(|card| include(&mut candidates, card));
        let count = numbers.len() - if self.numbering == Numbering::Slurm { cards.len() } else { 0 };
        Meaning { cards, candidates, doubt: Some((count, doubt)) }
    }

    fn can_mean(&self, number: usize, inventory: &Inventory) -> bool {
        if self.numbering == Numbering::Driver {
            inventory.cards.iter().filter(|card| card.index.is_some_and(|it| it as usize == number)).count()
                == 1
        } else {
            number < usable(inventory).len()
        }
    }

    /// The different sets of `cards`, which are in PCI order, that the numbers can stand for.
    fn readings<'a>(
        &self,
        numbers: &[usize],
        cards: &[&'a Card],
        order: SlurmGpuOrder,
    ) -> Vec<Vec<&'a Card>> {
        let mut by_minor = cards.to_vec();
        by_minor.sort_by_key(|card| card.minor);
        let orders = match (self.numbering, order) {
            (Numbering::Slurm, SlurmGpuOrder::Unknown) => vec![cards, &by_minor],
            (Numbering::Slurm, SlurmGpuOrder::Minor) => vec![&by_minor[..]],
            _ => vec![cards],
        };
        let read = |order: &[&Card]| {
            let is_meant = |card: &&Card| numbers.iter().any(|&number| order[number].id == card.id);
            cards.iter().copied().filter(is_meant).collect()
        };
        let mut readings: Vec<_> = orders.into_iter().map(read).collect();
        readings.dedup();
        readings
    }
}

/// The devices among a device cgroup's character devices, as major and minor numbers.
pub(crate) fn permitted_cards<'a>(inventory: &'a Inventory, files: &[(u32, u32)]) -> Vec<&'a Card> {
    let has_file = |card: &Card| {
        let major = if card.vendor == Vendor::Nvidia { NVIDIA_MAJOR } else { DRM_MAJOR };
        card.minor.is_some_and(|minor| files.contains(&(major, minor)))
    };
    let is_permitted = |card: &&Card| match card.partition {
        // An instance takes its parent's file and two of `nvidia-caps`, whose major number is not fixed.
        Some(Partition::Mig { capability_minors, .. }) => {
            let has_both = |[one, other]: [u32; 2]| {
                let mut majors = files.iter().filter(|file| file.1 == one && file.0 >= FIRST_DYNAMIC_MAJOR);
                majors.any(|&(major, _)| files.contains(&(major, other)))
            };
            let parent = card.parent.as_ref().and_then(|parent| inventory.card(parent));
            parent.is_some_and(has_file) && capability_minors.is_some_and(has_both)
        }
        _ => has_file(card),
    };
    usable(inventory).into_iter().filter(is_permitted).collect()
}

/// The devices that a job can be given, in PCI order: partitions, and cards that have none. A lost card
/// keeps its place in a scheduler's count.
pub(super) fn usable(inventory: &Inventory) -> Vec<&Card> {
    let is_usable =
        |card: &&Card| inventory.partitions(&card.id).next().is_none() && !card.is_former_partition();
    inventory.cards.iter().filter(is_usable).collect()
}

fn is_uuid(entry: &str) -> bool {
    entry.len() > 4 && (entry.starts_with("GPU-") || entry.starts_with("MIG-"))
}

/// The cards that have this ID, else this PCI address or start of a UUID.
fn named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Card> {
    if let Some(card) = inventory.card(&DeviceId::new(name)) {
        return vec![card];
    }
    let starts = |uuid: &str| uuid.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let fits = |card: &&Card| match is_uuid(name) {
        true => card.uuid.as_deref().is_some_and(starts),
        false => {
            card.parent.is_none() && card.pci.is_some_and(|pci| pci.to_string().eq_ignore_ascii_case(name))
        }
    };
    inventory.cards.iter().filter(fits).collect()
}

fn include<'a>(cards: &mut Vec<&'a Card>, card: &'a Card) {
    if cards.iter().all(|known| known.id != card.id) {
        cards.push(card);
    }
}
