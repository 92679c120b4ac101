//! A card's MIG instances.

use std::fs;
use std::sync::LazyLock;

use gputally_model::DeviceId;
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::error::optional;
use super::raw;
use crate::devices::inventory::{GpuInfo, Partition};
use crate::devices::readings::{ReadError, Result};

/// The driver's fixed table of capability files, with lines such as `gpu0/gi1/ci0/access 13`.
static MINORS: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default());

/// `None` if MIG is off.
pub fn instances<'a>(device: &Device<'a>, card: &GpuInfo) -> Result<Option<Vec<(GpuInfo, Device<'a>)>>> {
    if optional(device.mig_mode())?.is_none_or(|mode| mode.current == 0) {
        return Ok(None);
    }
    let describe = |(place, instance): (u32, Result<Device<'a>, NvmlError>)| {
        let instance = instance.map_err(explain)?;
        let uuid = instance.uuid()?;
        let partition = raw::instance_ids(&instance).ok().map(|(gpu_instance, compute_instance)| {
            let capability_minors =
                card.minor.and_then(|card| minors(&MINORS, card, gpu_instance, compute_instance));
            Partition::Mig { gpu_instance, compute_instance, place, capability_minors }
        });
        let identity = GpuInfo {
            id: DeviceId::new(uuid.clone()),
            name: instance.name().unwrap_or_else(|_| format!("{} MIG", card.name)),
            uuid: Some(uuid),
            pci: card.pci,
            parent: Some(card.id.clone()),
            partition,
            ..GpuInfo::default()
        };
        Ok((identity, instance))
    };
    // NVML counts the slots for instances, and any of them may be empty.
    let count = optional(device.mig_device_count())?.unwrap_or(0);
    let slots = (0..count).map(|index| (index, device.mig_device_by_index(index)));
    slots
        .filter(|(_, slot)| !matches!(slot, Err(NvmlError::NotFound)))
        .map(describe)
        .collect::<Result<_>>()
        .map(Some)
}

/// Says what to do where the driver refuses a partitioned card's data.
pub fn explain(error: NvmlError) -> ReadError {
    match error {
        NvmlError::NoPermission => ReadError::unsupported(
            "the daemon may not monitor MIG; as root, run \
             `nvidia-modprobe -f /proc/driver/nvidia/capabilities/mig/monitor`",
        ),
        other => other.into(),
    }
}

pub fn gpu_instance(identity: &GpuInfo) -> Option<u32> {
    match identity.partition {
        Some(Partition::Mig { gpu_instance, .. }) => Some(gpu_instance),
        _ => None,
    }
}

fn minors(table: &str, card: u32, gpu_instance: u32, compute_instance: u32) -> Option<[u32; 2]> {
    let minor = |part: &str| {
        let key = format!("gpu{card}/gi{gpu_instance}/{part}access ");
        table.lines().find_map(|line| line.strip_prefix(&key)?.parse().ok())
    };
    Some([minor("")?, minor(&format!("ci{compute_instance}/"))?])
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_instance_has_two_capability_files() {
        let table = "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi11/access 102\n";
        assert_eq!(super::minors(table, 0, 1, 0), Some([12, 13]));
        assert_eq!(super::minors(table, 0, 11, 0), None);
    }
}
