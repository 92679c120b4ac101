//! Grid Engine: `UGE/JOB.TASK`, and under systemd `NAME-jobs.slice/NAME.JOB[.TASK].scope` or `…/NAME-jobs-JOB.TASK.slice`.

use super::scheduler::{Scheduler, number};
use crate::jobs::gpu_list::{GpuList, Numbering};

pub(super) const GRID_ENGINE: Scheduler = Scheduler {
    source: "sge",
    job,
    gpu_list: |environment| GpuList::of(environment.visible_devices(), Numbering::Unknown),
    nodes: |environment| environment.number("NHOSTS"),
    ..Scheduler::PLAIN
};

fn job(above: &[&str], directory: &str) -> Option<String> {
    let id = match *above.last()? {
        "UGE" | "AGE" | "sge" => directory,
        slice => {
            let rest = directory.strip_prefix(slice.strip_suffix("-jobs.slice")?)?;
            let scope = || rest.strip_prefix('.')?.strip_suffix(".scope");
            scope().or_else(|| rest.strip_prefix("-jobs-")?.strip_suffix(".slice"))?
        }
    };
    // A job that is no array has the one task 1.
    let (job, task) = id.split_once('.').unwrap_or((id, "1"));
    Some(format!("{}.{}", number(job)?, number(task)?))
}
