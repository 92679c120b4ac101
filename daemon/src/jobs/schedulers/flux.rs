//! Flux with sdexec: `[imp-]shell-RANK-JOB.service`, under the instance owner's systemd.

use super::scheduler::{Scheduler, number};
use crate::jobs::gpu_list::{GpuList, Numbering};

pub(super) const FLUX: Scheduler = Scheduler {
    source: "flux",
    job,
    // A system instance runs other users' jobs, through a helper that is set-uid root.
    delegated: |dir_owner, user| Some(if user == 0 { dir_owner } else { user }),
    marker: Some("FLUX_JOB_ID"),
    gpu_list: |environment| GpuList::of(environment.visible_devices(), Numbering::Pci),
    nodes: |environment| environment.number("FLUX_JOB_NNODES"),
    ..Scheduler::PLAIN
};

fn job(_: &[&str], directory: &str) -> Option<String> {
    let unit = directory.strip_prefix("imp-").unwrap_or(directory);
    let (rank, job) = unit.strip_prefix("shell-")?.strip_suffix(".service")?.split_once('-')?;
    let is_base58 = |byte: u8| byte.is_ascii_alphanumeric() && !b"0OIl".contains(&byte);
    let digits = job.strip_prefix('f').filter(|digits| (1..=11).contains(&digits.len()))?;
    (number(rank).is_some() && digits.bytes().all(is_base58)).then(|| job.to_owned())
}
