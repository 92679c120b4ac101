//! What each scheduler's module provides, and helpers for parsing names.

use itertools::Itertools;

use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::Environment;

/// A program that gives each job a cgroup. One starts from [`Scheduler::PLAIN`], and sets what it has.
pub(crate) struct Scheduler {
    /// The part of a job's ID before the colon.
    pub source: &'static str,
    /// The scheduler's name for the job, if `directory`, under the directories `above`, is a job's cgroup.
    pub job: fn(above: &[&str], directory: &str) -> Option<String>,
    /// The job's user, where the path has it.
    pub owner: fn(above: &[&str]) -> Option<u32>,
    /// The step and the task of a process in the directories `below` a job's.
    pub step: fn(directory: &str, below: &[&str]) -> StepAndTask,
    /// Whose job it is if the directories above it are `dir_owner`'s rather than root's, and `user` runs in it.
    /// `None` if this scheduler makes no such cgroups.
    pub delegated: fn(dir_owner: u32, user: u32) -> Option<u32>,
    /// An environment variable that is set in every job, and tells the scheduler of a job that has no cgroup.
    pub marker: Option<&'static str>,
    /// The job's GPUs, as a process's environment lists them.
    pub gpu_list: fn(Environment) -> GpuList,
    /// Whether the scheduler's jobs have a `/dev` of their own, with only the devices that they were given.
    pub has_own_dev: bool,
    /// The job's number of nodes, by a process's environment.
    pub nodes: fn(Environment) -> Option<u32>,
    /// Whether the scheduler's next job gets a new cgroup of the same name.
    pub reuses_names: bool,
    /// A job's labels, each with the environment variable that holds the value.
    pub labels: &'static [(&'static str, &'static str)],
    /// What the GPU numbers in a job's registration follow.
    pub numbering: Numbering,
    /// The names of the scheduler's own processes in a job, which say nothing of what the job runs.
    pub own_commands: &'static [&'static str],
    /// Whether a process of root's with this name has another ID of the job in its title.
    pub has_alias_in_title: fn(job_id: &str, command: &str) -> bool,
    /// The ID in such a title.
    pub alias_in_title: fn(title: &[u8]) -> Option<String>,
}

pub(super) type StepAndTask = (Option<String>, Option<u32>);

impl Scheduler {
    pub(super) const PLAIN: Self = Self {
        source: "",
        job: |_, _| None,
        owner: |_| None,
        step: |_, _| (None, None),
        delegated: |_, _| None,
        marker: None,
        // Images set this to `all`, which reserves nothing.
        gpu_list: |environment| GpuList::of(environment.get("NVIDIA_VISIBLE_DEVICES"), Numbering::Driver),
        has_own_dev: false,
        nodes: |_| None,
        reuses_names: false,
        labels: &[],
        numbering: Numbering::Driver,
        own_commands: &[],
        has_alias_in_title: |_, _| false,
        alias_in_title: |_| None,
    };
}

/// The number of different hosts.
pub(super) fn count_hosts<'a>(hosts: impl Iterator<Item = &'a str>) -> Option<u32> {
    hosts.unique().count().try_into().ok()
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
