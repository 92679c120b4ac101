//! Chooses free devices. Only drivers, the kernel and operators are believed, and no job.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, Vendor};

use super::gpu_list::usable;
use crate::devices::{Card, Inventory, Partition};

/// A GPU that is busier has a user, whether its driver lists one or not.
const BUSY: f64 = 0.1;
/// What a driver keeps for itself differs a little between like GPUs.
const MEMORY_GRAIN: u64 = 256 << 20;

/// What a caller wants.
pub(crate) struct PickRequest {
    pub count: usize,
    pub vendor: Option<Vendor>,
    pub free_bytes: u64,
}

/// Why a device is passed over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    Held,
    Used,
    Unhealthy,
    Unseen,
    Small,
    Instance,
    Nameless,
    OtherVendor,
}

impl Obstacle {
    fn words(self) -> &'static str {
        match self {
            Self::Held => "held by a job",
            Self::Used => "in use",
            Self::Unhealthy => "not healthy",
            Self::Unseen => "without a current list of processes",
            Self::Small => "not known to have that much memory free",
            Self::Instance => "in MIG, where a process can use only one",
            Self::Nameless => "without a UUID",
            Self::OtherVendor => "of another vendor",
        }
    }
}

impl PickRequest {
    /// The best devices of one vendor, best first. The error says why the others are not free.
    pub fn pick<'a>(
        &self,
        inventory: &'a Inventory,
        reserved: &[&DeviceId],
    ) -> Result<Vec<&'a Card>, String> {
        let (mut free, mut obstacles) = (Vec::new(), BTreeMap::<_, usize>::new());
        for card in usable(inventory) {
            match self.obstacle(card, reserved) {
                Some(obstacle) => *obstacles.entry(obstacle).or_default() += 1,
                None => free.push(card),
            }
        }
        free.sort_by_key(|card| rank(card));
        let of_vendor = |vendor| free.iter().copied().filter(move |card| card.vendor == vendor);
        if let Some(best) = free.iter().find(|card| of_vendor(card.vendor).count() >= self.count) {
            return Ok(of_vendor(best.vendor).take(self.count).collect());
        }
        if inventory.cards.is_empty() {
            return Err("no driver lists a device on this node; `gputally gpus` says why".to_owned());
        }
        let most = Vendor::ALL.map(|vendor| of_vendor(vendor).count()).into_iter().max().unwrap_or(0);
        obstacles.extend((free.len() > most).then(|| (Obstacle::OtherVendor, free.len() - most)));
        let others = obstacles.iter().map(|(obstacle, count)| format!(", {count} {}", obstacle.words()));
        Err(format!("too few devices: {} wanted, {most} free{}", self.count, others.collect::<String>()))
    }

    /// What a visibility variable calls the GPU. CUDA's numbers depend on who counts, but ROCm's are KFD's.
    pub fn name(card: &Card) -> Option<String> {
        let is_own = |uuid: &String| {
            uuid == card.id.as_str() && !matches!(card.partition, Some(Partition::Amd { .. }))
        };
        let index = card.index.filter(|_| card.vendor == Vendor::Amd).map(|index| index.to_string());
        card.uuid.clone().filter(is_own).or(index)
    }

    fn obstacle(&self, card: &Card, reserved: &[&DeviceId]) -> Option<Obstacle> {
        let processes = card.processes.fresh();
        let is_used = processes.is_some_and(|all| all.iter().any(|process| !process.graphics_only));
        let checks = [
            (Obstacle::OtherVendor, self.vendor.is_some_and(|vendor| vendor != card.vendor)),
            (Obstacle::Unhealthy, card.health.state != HealthState::Healthy),
            (Obstacle::Held, reserved.iter().any(|&id| *id == card.id || Some(id) == card.parent.as_ref())),
            (Obstacle::Used, is_used || card.utilization.fresh().is_some_and(|&share| share > BUSY)),
            (Obstacle::Unseen, processes.is_none()),
            (Obstacle::Small, self.free_bytes > free_bytes(card).unwrap_or(0)),
            (Obstacle::Instance, self.count > 1 && card.vendor == Vendor::Nvidia && card.parent.is_some()),
            (Obstacle::Nameless, Self::name(card).is_none()),
        ];
        checks.into_iter().find(|(_, holds)| *holds).map(|(obstacle, _)| obstacle)
    }
}

fn free_bytes(card: &Card) -> Option<u64> {
    Some(card.memory_total_bytes.fresh()?.saturating_sub(*card.memory_used_bytes.fresh()?))
}

/// Whole cards first, then those that drive no display, then by free memory. Ties stay in PCI order.
fn rank(card: &Card) -> impl Ord + use<> {
    let draws = card.processes.fresh().is_some_and(|all| !all.is_empty());
    (card.parent.is_some(), draws, Reverse(free_bytes(card).map(|bytes| bytes.div_ceil(MEMORY_GRAIN))))
}
