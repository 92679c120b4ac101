//! How each scheduler and container engine names its cgroups, and what its variables say.

mod docker;
mod flux;
mod kubernetes;
mod pbs;
mod podman;
mod slurm;
#[cfg(test)]
mod tests;

pub(super) use slurm::job_in_title;

use super::{Grant, Numbering, Variables};

/// Where hierarchies disagree about a process, the earlier one here has it.
pub(super) const ALL: [&dyn Scheduler; 6] =
    [&slurm::Slurm, &pbs::Pbs, &flux::Flux, &kubernetes::Kubernetes, &docker::Docker, &podman::Podman];

/// A program that gives each job a cgroup.
pub(super) trait Scheduler: Sync {
    /// What its jobs' IDs have before the colon.
    fn source(&self) -> &'static str;

    /// Its name for the job, if `folder`, under the folders `above`, is a job's cgroup.
    fn job(&self, above: &[&str], folder: &str) -> Option<String>;

    /// The job's user, where the path has it.
    fn owner(&self, _above: &[&str]) -> Option<u32> {
        None
    }

    /// The step and the task of a process in the folders `below` a job's.
    fn step(&self, _folder: &str, _below: &[&str]) -> (Option<String>, Option<u32>) {
        (None, None)
    }

    /// Whose job it is if the folders above it are `keeper`'s rather than root's, and `user` runs in it.
    /// `None` if this scheduler makes no such cgroups.
    fn delegated(&self, _keeper: u32, _user: u32) -> Option<u32> {
        None
    }

    /// A variable that it sets in every job, by which a job that has no cgroup is told to be its.
    fn marker(&self) -> Option<&'static str> {
        None
    }

    /// The devices that a process's variables say that its job holds.
    fn grant(&self, variables: Variables) -> Grant {
        // Images set this to `all`, which reserves nothing.
        Grant::of(variables.get("NVIDIA_VISIBLE_DEVICES"), Numbering::Driver)
    }

    /// The number of nodes that a process's variables say that its job has.
    fn nodes(&self, _variables: Variables) -> Option<u32> {
        None
    }
}

/// A number without a sign.
fn number(text: &str) -> Option<u32> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether a cgroup is named after a container, as nearly every engine names them. Podman's and CRI-O's
/// monitor, conmon, runs on the host.
pub(super) fn is_container(folder: &str) -> bool {
    folder.split(['-', '.', ':', '_']).any(|word| is_hex(word, 64)) && !folder.contains("conmon-")
        || ["lxc.payload", "machine-", "systemd-nspawn@"].iter().any(|start| folder.starts_with(start))
        || folder == "lxc"
}

/// Whether a cgroup is named after a pod, wherever it is.
pub(super) fn is_pod(folder: &str) -> bool {
    [&["kubepods"][..], &[]].iter().any(|above| kubernetes::Kubernetes.job(above, folder).is_some())
}

/// A container's ID, as short as its engine lists it.
fn container(id: &str) -> Option<String> {
    is_hex(id, 64).then(|| id[..12].to_owned())
}
