//! The ways in which vendors' tools spell a GPU.

use gputally_model::DeviceId;
use gputally_model::report::{PciAddress, Vendor};

use super::inventory::{Gpu, Inventory, Partition};

/// Whether a name is `GPU-…` or `MIG-…`.
pub fn is_uuid(name: &str) -> bool {
    name.len() > 4 && (name.starts_with("GPU-") || name.starts_with("MIG-"))
}

/// The GPUs that a name other than a number can mean.
pub fn named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Gpu> {
    match inventory.gpu(&DeviceId::new(name)) {
        Some(gpu) => vec![gpu],
        None => inventory.gpus.iter().filter(|gpu| is_named(gpu, name, inventory) == Some(true)).collect(),
    }
}

/// As [`named`], where a number is the driver's index.
pub fn any_named<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Gpu> {
    match name.parse() {
        Ok(index) => inventory.gpus.iter().filter(|gpu| gpu.index == Some(index)).collect(),
        Err(_) => named(inventory, name),
    }
}

fn is_named(gpu: &Gpu, name: &str, inventory: &Inventory) -> Option<bool> {
    let has_file =
        |vendor, minor: &str| Some(gpu.vendor == vendor && gpu.minor? == minor.parse::<u32>().ok()?);
    let card = || inventory.gpu(gpu.parent.as_ref()?);
    if let Some(name) = name.strip_prefix("nvidia.com/gpu=").or_else(|| name.strip_prefix("amd.com/gpu=")) {
        name.parse::<u32>().map_or_else(|_| is_named(gpu, name, inventory), |index| Some(gpu.index? == index))
    } else if let Some((index, place)) = instance_numbers(name) {
        let Partition::Mig { place: own, .. } = gpu.partition? else { return None };
        Some(card()?.index? == index && own == place && !gpu.is_former_partition())
    } else if let Some(address) = PciAddress::parse(name) {
        Some(gpu.parent.is_none() && gpu.pci? == address)
    } else if let Some(minor) = name.strip_prefix("/dev/nvidia") {
        has_file(Vendor::Nvidia, minor)
    } else if let Some(minor) = name.strip_prefix("/dev/dri/renderD") {
        has_file(Vendor::Amd, minor)
    } else if let Some(digits) = name.strip_prefix("0x") {
        // rocm-smi prints a unique ID so, without its leading zeros.
        Some(gpu.uuid.as_ref()?.eq_ignore_ascii_case(&format!("GPU-{digits:0>16}")))
    } else if let Some((start, ids)) = name.strip_prefix("MIG-").and_then(|rest| rest.split_once('/')) {
        // `MIG-GPU-UUID/GPU-INSTANCE/COMPUTE-INSTANCE`
        let Partition::Mig { gpu_instance, compute_instance, .. } = gpu.partition? else { return None };
        let is_on_card = is_uuid(start) && starts_with(card()?.uuid.as_ref()?, start);
        Some(is_on_card && ids == format!("{gpu_instance}/{compute_instance}") && !gpu.is_former_partition())
    } else if is_uuid(name) {
        Some(starts_with(gpu.uuid.as_ref()?, name))
    } else if let Some(unique_id) = amd_smi_unique_id(name).filter(|_| gpu.vendor == Vendor::Amd) {
        Some(gpu.parent.is_none() && gpu.uuid.as_ref()?.get(4..)?.eq_ignore_ascii_case(&unique_id))
    } else {
        // PyTorch prints a whole UUID without its first word.
        Some(gpu.uuid.as_ref()?.get(4..)?.eq_ignore_ascii_case(name))
    }
}

/// `CARD:PLACE`, as `nvidia-smi -L` and NVIDIA's container runtime number a MIG instance.
pub fn instance_numbers(name: &str) -> Option<(u32, u32)> {
    let (card, place) = name.split_once(':')?;
    card.parse().ok().zip(place.parse().ok())
}

/// amd-smi spreads a unique ID over a UUID: its first byte, its second, and the other six.
fn amd_smi_unique_id(uuid: &str) -> Option<String> {
    let [first, "0000", "1000", second, rest] = Vec::from_iter(uuid.split('-'))[..] else { return None };
    Some([first.get(..2)?, second.strip_prefix("80")?, rest].concat())
}

/// Whether a UUID has this prefix, ignoring case.
pub(super) fn starts_with(uuid: &str, start: &str) -> bool {
    uuid.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start))
}
