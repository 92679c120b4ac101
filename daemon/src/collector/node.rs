//! The node's list of devices.

use std::collections::HashMap;
use std::sync::Arc;

use gputally_model::report::IdentityEvidence;

use super::energy::EnergyMeter;
use super::job::Job;
use crate::devices::Inventory;
use crate::snapshot::Device;

/// The most devices that one user's runtimes can add to the list, which every user sees.
const RUNTIME_ONLY_FOR_EACH_USER: usize = 64;

/// The drivers' GPUs, then the other devices that `jobs` have used, by ID.
pub(super) fn devices<'a>(
    inventory: &Inventory,
    meter: &EnergyMeter,
    jobs: impl Iterator<Item = &'a Job>,
) -> Vec<Device> {
    let gpus = inventory.gpus.iter().map(|gpu| Device {
        identity: Arc::new(gpu.identity(IdentityEvidence::Uuid)),
        unattributed_joules: meter.unattributed(&gpu.id),
        jobs: Vec::new(),
    });
    let mut devices: Vec<_> = gpus.collect();
    let mut places: HashMap<_, _> = inventory.gpus.iter().map(|gpu| &gpu.id).zip(0..).collect();
    let mut added_by_user = HashMap::<u32, usize>::new();
    let jobs: Vec<_> = jobs.enumerate().filter(|(_, job)| !job.usage.devices.is_empty()).collect();
    // The newest jobs' devices come first in their user's quota.
    for &(index, job) in jobs.iter().rev() {
        let added = added_by_user.entry(job.uid).or_default();
        for used in &job.usage.devices {
            let device = &*used.device;
            if !places.contains_key(&device.id) && *added < RUNTIME_ONLY_FOR_EACH_USER {
                *added += 1;
                places.insert(&device.id, devices.len());
                devices.push(Device {
                    identity: Arc::clone(&used.device),
                    unattributed_joules: None,
                    jobs: Vec::new(),
                });
            }
            if let Some(&place) = places.get(&device.id).filter(|_| used.now.in_use) {
                devices[place].jobs.insert(0, index);
            }
        }
    }
    devices[inventory.gpus.len()..].sort_by(|one, other| one.id.cmp(&other.id));
    devices
}
