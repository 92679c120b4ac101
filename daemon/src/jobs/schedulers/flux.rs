//! Flux with sdexec: `[imp-]shell-RANK-JOB.service`, under the instance owner's systemd.

use super::scheduler::{Scheduler, number};
use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::Environment;

pub(super) struct Flux;

impl Scheduler for Flux {
    fn source(&self) -> &'static str {
        "flux"
    }

    fn job(&self, _: &[&str], directory: &str) -> Option<String> {
        let unit = directory.strip_prefix("imp-").unwrap_or(directory);
        let (rank, job) = unit.strip_prefix("shell-")?.strip_suffix(".service")?.split_once('-')?;
        let is_base58 = |byte: u8| byte.is_ascii_alphanumeric() && !b"0OIl".contains(&byte);
        let digits = job.strip_prefix('f').filter(|digits| (1..=11).contains(&digits.len()))?;
        (number(rank).is_some() && digits.bytes().all(is_base58)).then(|| job.to_owned())
    }

    /// A system instance runs other users' jobs, through a helper that is set-uid root.
    fn delegated(&self, dir_owner: u32, user: u32) -> Option<u32> {
        Some(if user == 0 { dir_owner } else { user })
    }

    fn marker(&self) -> Option<&'static str> {
        Some("FLUX_JOB_ID")
    }

    fn gpu_list(&self, environment: Environment) -> GpuList {
        GpuList::of(environment.visible_devices(), Numbering::Pci)
    }

    fn nodes(&self, environment: Environment) -> Option<u32> {
        environment.number("FLUX_JOB_NNODES")
    }
}
