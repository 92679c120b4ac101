//! The API's messages as text for people. Each view is a pure function, and each table at most 100 columns wide.

pub mod allocation;
mod events;
mod gpu_detail;
pub mod gpus;
mod jobs;
pub mod nodes;
pub mod ps;
pub mod regions;
pub mod report;
pub mod states;
pub mod table;
#[cfg(test)]
mod tests;
pub mod text;
mod timeline;
pub mod tree;
pub mod verdict;

pub use events::event;
pub use gpu_detail::gpu_detail;
pub use gpus::gpus;
pub use jobs::jobs;
pub use ps::ps;
pub use report::report;

use gputally_proto::v1::{Job, Process, ProcessState};

/// The job's processes with their indices, less any launcher that only asked a runtime about devices.
pub fn measured_processes(job: &Job) -> impl Iterator<Item = (usize, &Process)> {
    let is_bystander = |process: &Process| {
        process.host.is_none() && process.rank.is_none() && !process.devices.iter().any(|device| device.used)
    };
    job.processes.iter().enumerate().filter(move |(_, process)| job.host.is_none() || !is_bystander(process))
}

pub fn process_state(process: &Process) -> &'static str {
    match process.state() {
        ProcessState::Unspecified => "unknown",
        ProcessState::Running => "running",
        ProcessState::Exited => "exited",
        ProcessState::Killed => "killed",
        ProcessState::Replaced => "exec'd",
        ProcessState::OutlivedJob => "outlived",
        ProcessState::LeftDevices => "left",
        ProcessState::Lost => "lost",
    }
}
