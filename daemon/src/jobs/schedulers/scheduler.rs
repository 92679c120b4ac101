//! What each scheduler's module provides, and helpers for parsing names.

use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::Environment;

/// A program that gives each job a cgroup.
pub(crate) trait Scheduler: Sync {
    /// The part of a job's ID before the colon.
    fn source(&self) -> &'static str;

    /// The scheduler's name for the job, if `directory`, under the directories `above`, is a job's cgroup.
    fn job(&self, above: &[&str], directory: &str) -> Option<String>;

    /// The job's user, where the path has it.
    fn owner(&self, _above: &[&str]) -> Option<u32> {
        None
    }

    /// The step and the task of a process in the directories `below` a job's.
    fn step(&self, _folder: &str, _below: &[&str]) -> (Option<String>, Option<u32>) {
        (None, None)
    }

    /// Whose job it is if the directories above it are `dir_owner`'s rather than root's, and `user` runs in it.
    /// `None` if this scheduler makes no such cgroups.
    fn delegated(&self, _keeper: u32, _user: u32) -> Option<u32> {
        None
    }

    /// An environment variable that is set in every job, and tells the scheduler of a job that has no cgroup.
    fn marker(&self) -> Option<&'static str> {
        None
    }

    /// The job's GPUs, as a process's environment lists them.
    fn gpu_list(&self, environment: Environment) -> GpuList {
        // Images set this to `all`, which reserves nothing.
        GpuList::of(environment.get("NVIDIA_VISIBLE_DEVICES"), Numbering::Driver)
    }

    /// The job's number of nodes, as a process's environment gives it.
    fn nodes(&self, _variables: Environment) -> Option<u32> {
        None
    }

    /// A job's labels, each with the environment variable that holds the value.
    fn labels(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// What the GPU numbers in a job's registration follow.
    fn numbering(&self) -> Numbering {
        Numbering::Driver
    }

    /// The names of the scheduler's own processes in a job, which say nothing of what the job runs.
    fn own_commands(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether a process of root's with this name has another ID of the job in its title.
    fn has_alias_in_title(&self, _job_id: &str, _command: &str) -> bool {
        false
    }

    /// The ID in such a title.
    fn alias_in_title(&self, _title: &[u8]) -> Option<String> {
        None
    }
}

/// A number without a sign.
pub(super) fn number(text: &str) -> Option<u32> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

pub(super) fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A container's ID, as short as its engine lists it.
pub(super) fn container(id: &str) -> Option<String> {
    is_hex(id, 64).then(|| id[..12].to_owned())
}
