//! Divides each GPU's energy among the jobs on it, using only what the driver reports.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gputally_model::DeviceId;

use crate::devices::{Gpu, GpuProcess, Inventory};
use crate::os::Pid;

/// The processes that are on a GPU now say nothing of a longer stretch than this.
const MAX_STEP: Duration = Duration::from_secs(10);

struct Account {
    read_at: Instant,
    /// Both are in microjoules.
    counter: u64,
    charged: u64,
}

#[derive(Default)]
pub(super) struct EnergyMeter {
    gpus: HashMap<DeviceId, Account>,
}

impl EnergyMeter {
    /// Shares out what the GPUs have used since the last call. `charge` gets a process, its device and its
    /// microjoules, and says whether a job took them.
    pub fn read(&mut self, inventory: &Inventory, mut charge: impl FnMut(Pid, &DeviceId, u64) -> bool) {
        for gpu in &inventory.gpus {
            let (Some(&joules), Some(read_at)) =
                (gpu.readings.energy_joules.fresh(), gpu.readings.energy_joules.at)
            else {
                continue;
            };
            let counter = whole(joules * 1e6);
            let account = self.gpus.entry(gpu.id.clone()).or_insert(Account { read_at, counter, charged: 0 });
            let used = counter.saturating_sub(account.counter);
            if used > 0 && read_at.duration_since(account.read_at) <= MAX_STEP {
                for (device, part) in parts(inventory, gpu) {
                    for (pid, share) in shares(device.processes.fresh().map_or(&[], Vec::as_slice)) {
                        let amount = whole(used as f64 * part * share);
                        account.charged += if charge(pid, &device.id, amount) { amount } else { 0 };
                    }
                }
            }
            (account.counter, account.read_at) = (counter.max(account.counter), read_at);
        }
    }

    /// The joules of a GPU that went to no job.
    pub fn unattributed(&self, gpu: &DeviceId) -> Option<f64> {
        self.gpus.get(gpu).map(|account| account.counter.saturating_sub(account.charged) as f64 / 1e6)
    }
}

/// The card itself, or its partitions, each with its part of the card by memory. Two dies share by utilisation.
fn parts<'a>(inventory: &'a Inventory, gpu: &'a Gpu) -> Vec<(&'a Gpu, f64)> {
    if let Some(dies) = inventory.twin(gpu).map(|twin| [gpu, twin]) {
        let uses = dies.iter().map(|die| die.readings.utilization.fresh().copied());
        return dies.into_iter().zip(normalised(uses)).collect();
    }
    let partitions: Vec<_> = inventory.partitions(&gpu.id).collect();
    let sizes = partitions
        .iter()
        .map(|partition| partition.readings.memory_total_bytes.value.map(|bytes| bytes as f64));
    let parts: Vec<_> = partitions.iter().copied().zip(normalised(sizes)).collect();
    if parts.is_empty() { vec![(gpu, 1.0)] } else { parts }
}

fn shares(processes: &[GpuProcess]) -> impl Iterator<Item = (Pid, f64)> {
    let users = Vec::from_iter(processes.iter().filter(|process| !process.is_mps_server));
    let uses = Vec::from_iter(users.iter().map(|process| process.utilization.or(process.occupancy)));
    users.into_iter().map(|process| Pid(process.pid)).zip(normalised(uses.into_iter()))
}

/// Shares that add up to 1. They are equal if a weight is unknown, or all are zero.
fn normalised(weights: impl ExactSizeIterator<Item = Option<f64>> + Clone) -> impl Iterator<Item = f64> {
    let (total, count) = (weights.clone().sum::<Option<f64>>().filter(|&total| total > 0.0), weights.len());
    weights.map(move |weight| weight.zip(total).map_or(1.0 / count as f64, |(weight, total)| weight / total))
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn whole(amount: f64) -> u64 {
    amount as u64
}
