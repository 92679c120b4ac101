//! The operating system's clocks and `/proc`. Nothing here imports the rest of the daemon.

mod clock;
mod environment;
pub(crate) mod maps;
mod process;
mod reader;
pub(crate) mod sample;
pub(crate) mod steady_clock;
pub(crate) mod tasks;
mod wake;

pub(crate) use clock::{Clock, Scale, monotonic};
pub(crate) use environment::Environment;
pub(crate) use process::{
    Discovery, Pid, ProcessInfo, ProcessKey, Stat, descends_from, numbers, proc_is_ours, user_of,
};
pub(crate) use reader::{Lock, batch, cpu_time, guarded, lock};
pub(crate) use wake::{ExitWatch, Waker, descriptor_limit};
