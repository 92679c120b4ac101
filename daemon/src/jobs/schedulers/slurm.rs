//! Slurm: `slurm/uid_U/job_J` on cgroup v1, and `slurmstepd.scope/job_J` or `…/SLUID` on v2.

use gputally_model::report::{MPS_LABEL, SHARDS_LABEL};

use super::scheduler::{Scheduler, number};
use crate::devices::{Gpu, Inventory, named};
use crate::jobs::gpu_list::{GpuList, Numbering, PARTITIONED, ResolvedGpus, usable};
use crate::os::Environment;
use crate::settings::SlurmGpuOrder;

/// The batch, extern and interactive steps have numbers from this one on.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const UNKNOWN_ORDER: &str = "Slurm's numbers follow either PCI addresses or device files, which differ on this node; \
                             set jobs.slurm_gpu_order";
const UNLISTED: &str = "jobs.slurm_gpu_order, or gres.conf, lists no such GPU of this node";

pub(super) const SLURM: Scheduler = Scheduler {
    source: "slurm",
    job,
    owner,
    step,
    marker: Some("SLURM_JOB_ID"),
    gpu_list,
    nodes: |environment| environment.number("SLURM_JOB_NUM_NODES").or(environment.number("SLURM_NNODES")),
    labels: &[
        ("slurm_account", "SLURM_JOB_ACCOUNT"),
        ("slurm_job_name", "SLURM_JOB_NAME"),
        ("slurm_partition", "SLURM_JOB_PARTITION"),
        (SHARDS_LABEL, "SLURM_SHARDS_ON_NODE"),
        (MPS_LABEL, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
    ],
    numbering: Numbering::Slurm,
    own_commands: &["slurm_script", "slurmstepd"],
    // A cgroup that is named by its SLUID hides the job's number.
    has_alias_in_title: |job_id, command| command == "slurmstepd" && job_id.starts_with("slurm:s"),
    alias_in_title,
    ..Scheduler::PLAIN
};

/// A SLUID is "s" and 13 characters of Crockford's base 32. It names one run of a job, and hides the job's number.
fn is_sluid(directory: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase() && !b"ILOU".contains(&byte);
    directory.strip_prefix('s').is_some_and(|rest| rest.len() == 13 && rest.bytes().all(is_digit))
}

fn job(above: &[&str], directory: &str) -> Option<String> {
    let is_under_slurm = match above {
        [.., scope] if scope.ends_with("slurmstepd.scope") => true,
        [.., top, _] => (*top == "slurm" || top.starts_with("slurm_")) && owner(above).is_some(),
        _ => false,
    };
    let name = directory.strip_prefix("job_").filter(|job| number(job).is_some());
    name.or(is_sluid(directory).then_some(directory)).filter(|_| is_under_slurm).map(str::to_owned)
}

fn owner(above: &[&str]) -> Option<u32> {
    number(above.last()?.strip_prefix("uid_")?)
}

fn step(_: &str, below: &[&str]) -> (Option<String>, Option<u32>) {
    // A component of a heterogeneous step is `STEP+COMPONENT`.
    let is_step = |step: &&str| {
        step.splitn(2, '+').all(|part| number(part).is_some())
            || ["batch", "extern", "interactive"].contains(step)
    };
    let step = below.first().and_then(|directory| directory.strip_prefix("step_")).filter(is_step);
    let task = below.iter().find_map(|directory| number(directory.strip_prefix("task_")?));
    (step.map(str::to_owned), step.and(task))
}

/// Numbers in the visibility variables count from the job's own first device, so only UUIDs tell.
fn gpu_list(environment: Environment) -> GpuList {
    // srun copies the batch host's list to every other node.
    let is_numbered_step = environment.number("SLURM_STEP_ID").is_some_and(|step| step < FIRST_SPECIAL_STEP);
    let of_job = environment.get("SLURM_JOB_GPUS").filter(|_| !is_numbered_step);
    let numbers = environment.get("SLURM_STEP_GPUS").or(of_job);
    let mut gpu_list = GpuList::of(numbers, Numbering::Slurm);
    gpu_list.add(GpuList::of(environment.visible_devices(), Numbering::Unknown));
    gpu_list
}

/// The title of a slurmstepd is `slurmstepd: [JOB.STEP]`.
fn alias_in_title(title: &[u8]) -> Option<String> {
    let title = title.utf8_chunks().next()?.valid();
    let (job, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some(format!("slurm:{}", number(job)?))
}

/// Adds the GPUs that Slurm's `numbers` mean, which count in a list of `names`.
pub(crate) fn resolve_listed<'a>(
    resolved: &mut ResolvedGpus<'a>,
    numbers: &[usize],
    names: &[String],
    inventory: &'a Inventory,
) {
    let all = usable(inventory);
    let meant = |&number: &usize| match named(inventory, names.get(number)?)[..] {
        [gpu] if all.contains(&gpu) => Some(gpu),
        _ => None,
    };
    resolved.add(numbers.iter().filter_map(meant));
    if let unnamed @ 1.. = numbers.len().saturating_sub(resolved.gpus.len()) {
        resolved.add_candidates(all, unnamed, UNLISTED);
    }
}

/// Adds the GPUs that Slurm's `numbers` mean. `all` is in PCI order, and the job has `used` some of them.
pub(crate) fn resolve_numbers<'a>(
    resolved: &mut ResolvedGpus<'a>,
    numbers: &[usize],
    all: Vec<&'a Gpu>,
    used: Vec<&'a Gpu>,
    order: &SlurmGpuOrder,
) {
    // Slurm can name one set of devices both by number and by UUID.
    let unnamed = numbers.len().saturating_sub(resolved.gpus.len());
    match all.iter().any(|gpu| gpu.parent.is_some()) {
        _ if unnamed == 0 => return,
        true if used.len() == numbers.len() => return resolved.add(used),
        true => return resolved.add_candidates(all, unnamed, PARTITIONED),
        false => {}
    }
    let mut by_minor = all.clone();
    by_minor.sort_by_key(|gpu| gpu.minor);
    let meant = |order: &[&Gpu]| -> Vec<_> {
        all.iter().copied().filter(|gpu| numbers.iter().any(|&number| order[number].id == gpu.id)).collect()
    };
    let (by_pci, by_minor) = (meant(&all), meant(&by_minor));
    let fits = |meant: &[&Gpu]| used.iter().all(|gpu| meant.iter().any(|it| it.id == gpu.id));
    match (order, fits(&by_pci), fits(&by_minor)) {
        (SlurmGpuOrder::Pci, ..) | (SlurmGpuOrder::Unknown, true, false) => resolved.add(by_pci),
        (SlurmGpuOrder::Minor, ..) | (_, false, true) => resolved.add(by_minor),
        _ if by_pci == by_minor => resolved.add(by_pci),
        _ => resolved.add_candidates([by_pci, by_minor].concat(), unnamed, UNKNOWN_ORDER),
    }
}
