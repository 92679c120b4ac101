//! The operating system's clocks and `/proc`. Nothing here imports the rest of the daemon.

mod cgroup_namespace;
mod child;
mod clock;
mod closer;
mod cpu_sample;
mod environment;
mod lineage;
pub(crate) mod maps;
mod process;
mod reader;
mod root_owned;
pub(crate) mod sample;
pub(crate) mod steady_clock;
mod syscalls;
pub(crate) mod tasks;
mod wake;

pub(crate) use cgroup_namespace::{cgroup_mounts, is_mount_of, own_cgroups, sees_host_cgroups};
pub(crate) use child::{OWN_PROGRAM, drop_privileges, own_command, socket_to_daemon, spawn_child};
pub(crate) use clock::{Clock, Scale, monotonic};
pub(crate) use closer::Closer;
pub(crate) use cpu_sample::CpuSample;
pub(crate) use environment::Environment;
pub(crate) use lineage::is_launcher;
pub(crate) use process::{
    Discovery, Pid, ProcessInfo, ProcessKey, Stat, descends_from, numbers, proc_is_ours, user_of,
};
pub(crate) use reader::{Lock, batch, cpu_time, guarded, lock};
pub(crate) use root_owned::read_root_owned;
pub(crate) use syscalls::{peer_pidfd, take_sigcont};
pub use wake::kernel_keeps_exit_statuses;
pub(crate) use wake::{ExitWatch, Waker, descriptor_limit};
