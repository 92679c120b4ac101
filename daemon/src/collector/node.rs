//! The node's list of devices.

use std::collections::HashMap;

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
    let cards = inventory.cards.iter().map(|card| Device {
        id: card.id.clone(),
        name: card.name.clone(),
        vendor: Some(card.vendor),
        pci: card.pci,
        unattributed_joules: meter.unattributed(&card.id),
        jobs: Vec::new(),
    });
    let mut devices: Vec<_> = cards.collect();
    let mut places: HashMap<_, _> = inventory.cards.iter().map(|card| &card.id).zip(0..).collect();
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
                let (id, name) = (device.id.clone(), device.name.clone());
                devices.push(Device {
                    id,
                    name,
                    vendor: device.vendor,
                    pci: device.pci,
                    unattributed_joules: None,
                    jobs: Vec::new(),
                });
            }
            if let Some(&place) = places.get(&device.id).filter(|_| used.now.in_use) {
                devices[place].jobs.insert(0, index);
            }
        }
    }
    devices[inventory.cards.len()..].sort_by(|one, other| one.id.cmp(&other.id));
    devices
}
