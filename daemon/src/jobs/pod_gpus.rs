//! The GPUs that the device IDs of Kubernetes' device plug-ins mean.

use gputally_model::report::Vendor;

use super::gpu_list::{ResolvedGpus, usable};
use crate::devices::{Gpu, Inventory, Partition, named};

const UNKNOWN_ID: &str = "the kubelet's name for it is none that a driver here lists";

/// The GPUs that the kubelet has given to a pod's containers.
pub(crate) fn pod_gpus<'a>(ids: &[String], inventory: &'a Inventory) -> ResolvedGpus<'a> {
    let (mut resolved, mut unknown) = (ResolvedGpus::default(), 0);
    for id in ids {
        match meant(id, inventory)[..] {
            [gpu] => resolved.add([gpu]),
            _ => unknown += 1,
        }
    }
    resolved.ambiguity = (unknown > 0).then_some((unknown, UNKNOWN_ID));
    resolved
}

fn meant<'a>(id: &str, inventory: &'a Inventory) -> Vec<&'a Gpu> {
    // A replica of a shared GPU is `ID::N` under NVIDIA's plug-in, and `ID/vgpuN` under GKE's.
    let id = id.split("::").next().unwrap_or(id);
    let id = id.split("/vgpu").next().unwrap_or(id);
    let Some(rest) = id.strip_prefix("nvidia") else { return named(inventory, id) };

    // GKE's plug-in names the device file, and then any MIG instance.
    let (minor, instance) =
        rest.split_once("/gi").map_or((rest, None), |(minor, it)| (minor, it.parse().ok()));
    let is_card =
        |gpu: &Gpu| gpu.vendor == Vendor::Nvidia && minor.parse().is_ok_and(|it| gpu.minor == Some(it));
    let fits = |gpu: &&Gpu| match gpu.partition {
        Some(Partition::Mig { gpu_instance, .. }) => {
            instance == Some(gpu_instance)
                && gpu.parent.as_ref().and_then(|it| inventory.gpu(it)).is_some_and(is_card)
        }
        _ => instance.is_none() && is_card(gpu),
    };
    usable(inventory).into_iter().filter(fits).collect()
}
