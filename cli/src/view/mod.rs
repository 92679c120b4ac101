//! The API's messages as text for people. Each view is a pure function, and each table at most 100 columns wide.

mod allocation;
mod events;
mod gpu_detail;
mod gpus;
mod jobs;
mod nodes;
mod ps;
mod regions;
mod report;
pub mod table;
#[cfg(test)]
mod tests;
pub mod text;
mod timeline;
mod verdict;

pub use events::event;
pub use gpu_detail::gpu_detail;
pub use gpus::gpus;
pub use jobs::jobs;
pub use ps::ps;
pub use report::report;

use gputally_proto::v1::{Process, ProcessState};

fn process_state(process: &Process) -> &'static str {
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
