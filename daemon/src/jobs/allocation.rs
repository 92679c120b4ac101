//! The GPUs that a job was given, by its scheduler's list or by its device cgroup.

use gputally_model::DeviceId;
use gputally_model::report::Vendor;

use super::gpu_list::{GpuList, Numbering, PARTITIONED, ResolvedGpus, usable};
use super::schedulers::slurm;
use crate::devices::{Gpu, Inventory, Partition, named};
use crate::settings::{Jobs, SlurmGpuOrder};

const NVIDIA_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const FIRST_DYNAMIC_MAJOR: u32 = 234;

impl GpuList {
    /// The devices that the job has `used` can settle what its numbers mean.
    pub fn resolve<'a>(
        &self,
        inventory: &'a Inventory,
        settings: &Jobs,
        used: &[DeviceId],
    ) -> ResolvedGpus<'a> {
        let mut resolved = ResolvedGpus::default();
        resolved
            .add(self.names.iter().map(|name| named(inventory, name)).filter(|it| it.len() == 1).flatten());
        let numbers: Vec<_> =
            self.numbers.iter().copied().filter(|&it| self.can_mean(it, inventory)).collect();
        let all = usable(inventory);
        match self.numbering {
            _ if numbers.is_empty() => {}
            Numbering::Driver => {
                let has = |gpu: &&Gpu| gpu.index.is_some_and(|index| numbers.contains(&(index as usize)));
                resolved.add(inventory.gpus.iter().filter(has));
            }
            Numbering::Slurm => {
                let used = all.iter().copied().filter(|gpu| used.contains(&gpu.id)).collect();
                match &settings.slurm_gpu_order {
                    SlurmGpuOrder::Listed(names) => {
                        slurm::resolve_listed(&mut resolved, &numbers, names, inventory)
                    }
                    order => slurm::resolve_numbers(&mut resolved, &numbers, all, used, order),
                }
            }
            _ if all.iter().any(|gpu| gpu.parent.is_some()) => {
                resolved.add_candidates(all, numbers.len(), PARTITIONED)
            }
            _ => resolved.add(numbers.iter().map(|&number| all[number])),
        }
        resolved
    }
}

/// The devices among a device cgroup's character devices, as major and minor numbers.
pub(crate) fn permitted_gpus<'a>(inventory: &'a Inventory, files: &[(u32, u32)]) -> Vec<&'a Gpu> {
    let has_file = |gpu: &Gpu| {
        let major = if gpu.vendor == Vendor::Nvidia { NVIDIA_MAJOR } else { DRM_MAJOR };
        gpu.minor.is_some_and(|minor| files.contains(&(major, minor)))
    };
    let is_permitted = |gpu: &&Gpu| match gpu.partition {
        // An instance takes its parent's file and two of `nvidia-caps`, whose major number is not fixed.
        Some(Partition::Mig { capability_minors, .. }) => {
            let has_both = |[one, other]: [u32; 2]| {
                let mut majors = files.iter().filter(|file| file.1 == one && file.0 >= FIRST_DYNAMIC_MAJOR);
                majors.any(|&(major, _)| files.contains(&(major, other)))
            };
            let parent = gpu.parent.as_ref().and_then(|parent| inventory.gpu(parent));
            parent.is_some_and(has_file) && capability_minors.is_some_and(has_both)
        }
        _ => has_file(gpu),
    };
    usable(inventory).into_iter().filter(is_permitted).collect()
}

/// Whether the files include some GPU's, and leave out those of another GPU of its vendor that is not partitioned.
pub(crate) fn permits_only_some(inventory: &Inventory, files: &[(u32, u32)]) -> bool {
    let permitted = permitted_gpus(inventory, files);
    let is_left_out = |gpu: &Gpu| {
        gpu.parent.is_none()
            && permitted.iter().any(|it| it.vendor == gpu.vendor)
            && permitted.iter().all(|it| it.id != gpu.id)
    };
    usable(inventory).into_iter().any(is_left_out)
}
