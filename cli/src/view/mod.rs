//! The API's messages as text for people. Each view is a pure function, and each table at most 100 columns wide.
//!
//! Titles, units and values come from `gputally_api::fields`. A view chooses fields and lays them out.

pub mod allocation;
pub mod costs;
mod events;
mod gpu_detail;
pub mod gpus;
mod jobs;
pub mod nodes;
pub mod ps;
pub mod regions;
pub mod report;
pub mod stacks;
mod summary;
pub mod table;
#[cfg(test)]
pub mod tests;
pub mod text;
pub mod tree;
pub mod verdict;

pub use events::event;
pub use gpu_detail::gpu_detail;
pub use gpus::gpus;
pub use jobs::jobs;
pub use ps::ps;
pub use report::report;
pub use summary::{MANY_NODES, summary};
