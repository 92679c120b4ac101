//! Chooses free devices. What a job says can only keep a device from being offered.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, Vendor};

use super::gpu_list::usable;
use crate::devices::{Gpu, GpuProcess, Inventory, Partition};

/// A GPU that is busier has a user, whether its driver lists one or not.
const BUSY: f64 = 0.1;
/// What a driver keeps for itself differs a little between like GPUs.
const MEMORY_GRAIN: u64 = 256 << 20;

pub(crate) struct PickRequest {
    pub count: usize,
    pub vendor: Option<Vendor>,
    pub free_bytes: u64,
}

/// Why a device is passed over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
enum Obstacle {
    #[display("held by a job")]
    Held,
    #[display("in use")]
    Used,
    #[display("not healthy")]
    Unhealthy,
    #[display("without a current list of processes")]
    NoProcessList,
    #[display("not known to have that much memory free")]
    TooLittleMemory,
    #[display("in MIG, where a process can use only one")]
    MigInstance,
    #[display("without a UUID")]
    NoUuid,
    #[display("of another vendor")]
    OtherVendor,
}

impl PickRequest {
    /// The best devices of one vendor, best first. The error says why the others are not free.
    pub fn pick<'a>(&self, inventory: &'a Inventory, reserved: &[&DeviceId]) -> Result<Vec<&'a Gpu>, String> {
        let (mut free, mut obstacles) = (Vec::new(), BTreeMap::<_, usize>::new());
        for gpu in usable(inventory) {
            match self.obstacle(gpu, reserved) {
                Some(obstacle) => *obstacles.entry(obstacle).or_default() += 1,
                None => free.push(gpu),
            }
        }
        free.sort_by_key(|gpu| rank(gpu));
        let of_vendor = |vendor| free.iter().copied().filter(move |gpu| gpu.vendor == vendor);
        if let Some(best) = free.iter().find(|gpu| of_vendor(gpu.vendor).count() >= self.count) {
            return Ok(of_vendor(best.vendor).take(self.count).collect());
        }
        if inventory.gpus.is_empty() {
            return Err("no driver lists a device on this node; `gputally gpus` says why".to_owned());
        }
        let most = Vendor::ALL.map(|vendor| of_vendor(vendor).count()).into_iter().max().unwrap_or(0);
        obstacles.extend((free.len() > most).then(|| (Obstacle::OtherVendor, free.len() - most)));
        let others = obstacles.iter().map(|(obstacle, count)| format!(", {count} {obstacle}"));
        Err(format!("too few devices: {} wanted, {most} free{}", self.count, others.collect::<String>()))
    }

    /// What a visibility variable calls the GPU. CUDA's numbers depend on who counts, but ROCm's are KFD's.
    pub fn name(gpu: &Gpu) -> Option<String> {
        let is_own =
            |uuid: &String| uuid == gpu.id.as_str() && !matches!(gpu.partition, Some(Partition::Amd { .. }));
        let index = gpu.index.filter(|_| gpu.vendor == Vendor::Amd).map(|index| index.to_string());
        gpu.uuid.clone().filter(is_own).or(index)
    }

    fn obstacle(&self, gpu: &Gpu, reserved: &[&DeviceId]) -> Option<Obstacle> {
        let processes = gpu.processes.fresh();
        let is_used = processes.is_some_and(|all| all.iter().any(GpuProcess::computes));
        let checks = [
            (Obstacle::OtherVendor, self.vendor.is_some_and(|vendor| vendor != gpu.vendor)),
            (Obstacle::Unhealthy, gpu.health.state != HealthState::Healthy),
            (Obstacle::Held, reserved.iter().any(|&id| *id == gpu.id || Some(id) == gpu.parent.as_ref())),
            (Obstacle::Used, is_used || gpu.readings.utilization.fresh().is_some_and(|&share| share > BUSY)),
            (Obstacle::NoProcessList, processes.is_none()),
            (Obstacle::TooLittleMemory, self.free_bytes > free_bytes(gpu).unwrap_or(0)),
            (Obstacle::MigInstance, self.count > 1 && gpu.vendor == Vendor::Nvidia && gpu.parent.is_some()),
            (Obstacle::NoUuid, Self::name(gpu).is_none()),
        ];
        checks.into_iter().find(|(_, holds)| *holds).map(|(obstacle, _)| obstacle)
    }
}

fn free_bytes(gpu: &Gpu) -> Option<u64> {
    Some(gpu.readings.memory_total_bytes.fresh()?.saturating_sub(*gpu.readings.memory_used_bytes.fresh()?))
}

/// Whole cards first, then those that drive no display, then by free memory. Ties stay in PCI order.
fn rank(gpu: &Gpu) -> impl Ord + use<> {
    let draws = gpu.processes.fresh().is_some_and(|all| !all.is_empty());
    (gpu.parent.is_some(), draws, Reverse(free_bytes(gpu).map(|bytes| bytes.div_ceil(MEMORY_GRAIN))))
}
