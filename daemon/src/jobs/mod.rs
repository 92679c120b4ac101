//! Which job a process belongs to, and what its scheduler gave that job.
//!
//! A scheduler that makes cgroups is one module in `schedulers`. Any other way of grouping is one more step in [`Resolver`].

mod allocation;
mod cgroups;
mod containers;
mod device_files;
mod env_cache;
mod gpu_list;
mod gres_conf;
mod pick;
mod placement;
mod pod_gpus;
mod poller;
mod registration;
mod resolver;
mod run;
mod schedulers;

pub(crate) use allocation::{permits_only_some, permitted_gpus};
pub(crate) use cgroups::Cgroups;
pub(crate) use containers::{Containers, Location};
pub(crate) use env_cache::Variables;
#[cfg(test)]
pub(crate) use gpu_list::Numbering;
pub(crate) use gpu_list::{GpuList, ResolvedGpus};
pub(crate) use gres_conf::slurm_gpu_order;
pub(crate) use pick::PickRequest;
pub(crate) use placement::{JobKey, Placement};
pub(crate) use pod_gpus::pod_gpus;
pub(crate) use poller::{CgroupPoller, JobStatus, PollTarget, can_own};
pub(crate) use registration::{RegisterRequest, Registration};
pub(crate) use resolver::Resolver;
pub use run::run_tag;
pub(crate) use run::{Run, waited_cpu};
pub(crate) use schedulers::{is_sandbox_command, is_schedulers_command, is_schedulers_job};
