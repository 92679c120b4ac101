//! Finds, validates and reads segments. No byte of one is trusted.
//!
//! Only this module knows a segment's layout; others get copies.
//! The socket and the sweep of `/proc` each have a thread, so that neither can hold up the collector.

mod activity;
mod admit;
mod costs;
mod intake;
mod lingering;
mod look_budget;
mod mapping;
mod mpi;
mod names;
mod nccl;
mod queues;
mod refusal;
mod regions;
mod registry;
mod slots;
mod sources;
mod states;
mod sweep;
mod threads;
mod torch_ranks;
mod unmeasured;

pub(crate) use self::torch_ranks::TorchRank;
pub use self::unmeasured::unmeasured_openmp;
pub(crate) use activity::{DeviceCursor, Ring};
pub(crate) use admit::Admitted;
#[cfg(test)]
pub(crate) use admit::admit_own;
pub(crate) use costs::CallCost;
pub(crate) use gputally_abi::read::DeviceCopy;
pub(crate) use lingering::LingeringSegments;
pub(crate) use mapping::{MAX_SET_ENTRIES, Segment, ordinal};
pub use mpi::{MpiReading, MpiThread, RankFile};
pub(crate) use queues::{BACKLOG, Listeners, Missed};
pub use refusal::Refusal;
pub(crate) use regions::{HostState, RegionCursor, region_name};
pub(crate) use registry::{Registry, Reservation};
pub(crate) use sources::Sources;
pub(crate) use states::{HostReader, HostSample};
pub(crate) use sweep::SweepScope;
