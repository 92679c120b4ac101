//! Reads what an MPI rank has posted and waits for.

use std::sync::Arc;

use gputally_model::mpi_state::{Awaited, MpiState};
use gputally_model::process_facts::ExitStatus;

use super::mapping::Segment;

/// One reading of a rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MpiReading {
    pub state: MpiState,
    /// The living threads that are in an MPI call, or whose latest MPI calls were polls that found nothing.
    pub threads: Vec<MpiThread>,
    /// The threads that were started during `MPI_Init`, by their IDs in the process's PID namespace.
    pub library_threads: Vec<u32>,
}

/// A thread that is blocked in MPI, or polls it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MpiThread {
    /// The thread's ID in its PID namespace.
    pub thread: u32,
    /// The call's C name, without `_c`.
    pub call: Arc<str>,
    /// The call's return address.
    pub caller: u64,
    pub awaited: Awaited,
}

impl Segment {
    /// The error ends a sentence that starts with "rank 3".
    pub fn mpi(&self) -> Result<MpiReading, &'static str> {
        Err("has a shim from before waits were recorded")
    }

    /// The latest MPI call of any thread, finished or not, and its return address.
    pub fn last_mpi_call(&self) -> Option<(Arc<str>, u64)> {
        None
    }

    /// How the process said that it would end.
    pub fn declared_exit(&self) -> Option<ExitStatus> {
        None
    }
}
