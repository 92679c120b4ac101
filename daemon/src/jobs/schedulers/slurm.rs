//! Slurm: `slurm/uid_U/job_J` on cgroup v1, and `slurmstepd.scope/job_J` or `…/SLUID` on v2.

use super::scheduler::{Scheduler, number};
use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::Environment;

pub(super) struct Slurm;

/// A SLUID is "s" and 13 characters of Crockford's base 32. It names one run of a job, and hides the job's number.
fn is_sluid(directory: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase() && !b"ILOU".contains(&byte);
    directory.strip_prefix('s').is_some_and(|rest| rest.len() == 13 && rest.bytes().all(is_digit))
}

impl Scheduler for Slurm {
    fn source(&self) -> &'static str {
        "slurm"
    }

    fn job(&self, above: &[&str], directory: &str) -> Option<String> {
        let is_slurms = match above {
            [.., scope] if scope.ends_with("slurmstepd.scope") => true,
            [.., top, _] => (*top == "slurm" || top.starts_with("slurm_")) && self.owner(above).is_some(),
            _ => false,
        };
        let name = directory.strip_prefix("job_").filter(|job| number(job).is_some());
        name.or(is_sluid(directory).then_some(directory)).filter(|_| is_slurms).map(str::to_owned)
    }

    fn owner(&self, above: &[&str]) -> Option<u32> {
        number(above.last()?.strip_prefix("uid_")?)
    }

    fn step(&self, _: &str, below: &[&str]) -> (Option<String>, Option<u32>) {
        let is_step =
            |step: &&str| number(step).is_some() || ["batch", "extern", "interactive"].contains(step);
        let step = below.first().and_then(|directory| directory.strip_prefix("step_")).filter(is_step);
        let task = below.iter().find_map(|directory| number(directory.strip_prefix("task_")?));
        (step.map(str::to_owned), step.and(task))
    }

    fn marker(&self) -> Option<&'static str> {
        Some("SLURM_JOB_ID")
    }

    /// Numbers in the visibility variables count from the job's own first device, so only UUIDs tell.
    fn gpu_list(&self, environment: Environment) -> GpuList {
        let numbers = environment.get("SLURM_JOB_GPUS").or(environment.get("SLURM_STEP_GPUS"));
        let mut gpu_list = GpuList::of(numbers, Numbering::Slurm);
        gpu_list.add(GpuList::of(environment.visible_devices(), Numbering::Unknown));
        gpu_list
    }

    fn nodes(&self, environment: Environment) -> Option<u32> {
        environment.number("SLURM_JOB_NUM_NODES").or(environment.number("SLURM_NNODES"))
    }

    fn labels(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("slurm_account", "SLURM_JOB_ACCOUNT"),
            ("slurm_job_name", "SLURM_JOB_NAME"),
            ("slurm_partition", "SLURM_JOB_PARTITION"),
        ]
    }

    fn numbering(&self) -> Numbering {
        Numbering::Slurm
    }

    fn own_commands(&self) -> &'static [&'static str] {
        &["slurm_script", "slurmstepd"]
    }

    /// A cgroup that is named by its SLUID hides the job's number.
    fn has_alias_in_title(&self, job_id: &str, command: &str) -> bool {
        command == "slurmstepd" && job_id.starts_with("slurm:s")
    }

    /// The title of a slurmstepd is `slurmstepd: [JOB.STEP]`.
    fn alias_in_title(&self, title: &[u8]) -> Option<String> {
        let title = title.utf8_chunks().next()?.valid();
        let (job, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
        Some(format!("slurm:{}", number(job)?))
    }
}
