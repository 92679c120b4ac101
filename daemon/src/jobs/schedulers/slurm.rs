//! Slurm: `slurm/uid_U/job_J` on cgroup v1, and `slurmstepd.scope/job_J` or `…/SLUID` on v2.

use super::{Grant, Numbering, Scheduler, Variables, number};

pub(super) struct Slurm;

/// "s" and 13 characters of Crockford's base 32. It names one run of a job, and hides the job's number.
fn is_sluid(folder: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase() && !b"ILOU".contains(&byte);
    folder.strip_prefix('s').is_some_and(|rest| rest.len() == 13 && rest.bytes().all(is_digit))
}

/// The job's ID from the title of a slurmstepd, which is `slurmstepd: [JOB.STEP]`.
pub(in crate::jobs) fn job_in_title(title: &[u8]) -> Option<String> {
    let title = title.utf8_chunks().next()?.valid();
    let (job, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some(format!("slurm:{}", number(job)?))
}

impl Scheduler for Slurm {
    fn source(&self) -> &'static str {
        "slurm"
    }

    fn job(&self, above: &[&str], folder: &str) -> Option<String> {
        let is_slurms = match above {
            [.., scope] if scope.ends_with("slurmstepd.scope") => true,
            [.., top, _] => (*top == "slurm" || top.starts_with("slurm_")) && self.owner(above).is_some(),
            _ => false,
        };
        let name = folder.strip_prefix("job_").filter(|job| number(job).is_some());
        name.or(is_sluid(folder).then_some(folder)).filter(|_| is_slurms).map(str::to_owned)
    }

    fn owner(&self, above: &[&str]) -> Option<u32> {
        number(above.last()?.strip_prefix("uid_")?)
    }

    fn step(&self, _: &str, below: &[&str]) -> (Option<String>, Option<u32>) {
        let is_step =
            |step: &&str| number(step).is_some() || ["batch", "extern", "interactive"].contains(step);
        let step = below.first().and_then(|folder| folder.strip_prefix("step_")).filter(is_step);
        let task = below.iter().find_map(|folder| number(folder.strip_prefix("task_")?));
        (step.map(str::to_owned), step.and(task))
    }

    fn marker(&self) -> Option<&'static str> {
        Some("SLURM_JOB_ID")
    }

    /// Numbers in the visibility variables count from the job's own first device, so only UUIDs tell.
    fn grant(&self, variables: Variables) -> Grant {
        let numbers = variables.get("SLURM_JOB_GPUS").or(variables.get("SLURM_STEP_GPUS"));
        let mut grant = Grant::of(numbers, Numbering::Slurm);
        grant.add(Grant::of(variables.visible_devices(), Numbering::Unknown));
        grant
    }

    fn nodes(&self, variables: Variables) -> Option<u32> {
        variables.number("SLURM_JOB_NUM_NODES").or(variables.number("SLURM_NNODES"))
    }
}
