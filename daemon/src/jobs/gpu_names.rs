//! The ways in which vendors' tools spell a GPU.

use gputally_model::DeviceId;
use gputally_model::report::{PciAddress, Vendor};

use crate::devices::{Gpu, Inventory, Partition};

pub(super) fn is_uuid(name: &str) -> bool {
    name.len() > 4 && (name.starts_with("GPU-") || name.starts_with("MIG-"))
}

/// The GPUs that a name other than a number can mean.
pub(super) fn named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Gpu> {
    match inventory.gpu(&DeviceId::new(name)) {
        Some(gpu) => vec![gpu],
        None => inventory.gpus.iter().filter(|gpu| is_named(gpu, name, inventory) == Some(true)).collect(),
    }
}

fn is_named(gpu: &Gpu, name: &str, inventory: &Inventory) -> Option<bool> {
    let has_file =
        |vendor, minor: &str| Some(gpu.vendor == vendor && gpu.minor? == minor.parse::<u32>().ok()?);
    if let Some(address) = PciAddress::parse(name) {
        Some(gpu.parent.is_none() && gpu.pci? == address)
    } else if let Some(minor) = name.strip_prefix("/dev/nvidia") {
        has_file(Vendor::Nvidia, minor)
    } else if let Some(minor) = name.strip_prefix("/dev/dri/renderD") {
        has_file(Vendor::Amd, minor)
    } else if let Some(digits) = name.strip_prefix("0x") {
        // rocm-smi prints a unique ID so, without its leading zeros.
        Some(gpu.uuid.as_ref()?.eq_ignore_ascii_case(&format!("GPU-{digits:0>16}")))
    } else if let Some((card, ids)) = name.strip_prefix("MIG-").and_then(|rest| rest.split_once('/')) {
        // `MIG-GPU-UUID/GPU-INSTANCE/COMPUTE-INSTANCE`
        let Partition::Mig { gpu_instance, compute_instance, .. } = gpu.partition? else { return None };
        let is_on_card =
            is_uuid(card) && starts_with(inventory.gpu(gpu.parent.as_ref()?)?.uuid.as_ref()?, card);
        Some(is_on_card && ids == format!("{gpu_instance}/{compute_instance}") && !gpu.is_former_partition())
    } else if is_uuid(name) {
        Some(starts_with(gpu.uuid.as_ref()?, name))
    } else {
        // PyTorch prints a whole UUID without its first word.
        Some(gpu.uuid.as_ref()?.get(4..)?.eq_ignore_ascii_case(name))
    }
}

fn starts_with(uuid: &str, start: &str) -> bool {
    uuid.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start))
}
