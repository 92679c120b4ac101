//! LSF: `lsf/CLUSTER/job.JOB.PID.TIME`.

use super::scheduler::{Scheduler, count_hosts, number};
use crate::jobs::gpu_list::{GpuList, Numbering};

pub(super) const LSF: Scheduler = Scheduler {
    source: "lsf",
    job,
    marker: Some("LSB_JOBID"),
    gpu_list: |environment| {
        // The numbers in the usual variable count from the job's own first device.
        let mut list = GpuList::of(environment.get("CUDA_VISIBLE_DEVICES_ORIG"), Numbering::Driver);
        list.add(GpuList::of(environment.visible_devices(), Numbering::Unknown));
        list
    },
    // Each host is followed by its number of slots.
    nodes: |environment| count_hosts(environment.get("LSB_MCPU_HOSTS")?.split_whitespace().step_by(2)),
    ..Scheduler::PLAIN
};

fn job(above: &[&str], directory: &str) -> Option<String> {
    let id = directory.strip_prefix("job.")?.split('.').next()?;
    let (job, element) = id.strip_suffix(']').and_then(|it| it.split_once('[')).unwrap_or((id, "0"));
    (matches!(above, [.., "lsf", _]) && number(job).and(number(element)).is_some()).then(|| id.to_owned())
}
