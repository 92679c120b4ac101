//! Reads what an MPI rank has posted and waits for.

mod communicators;
mod file;
mod operations;
mod tables;

use std::sync::Arc;

use gputally_abi::codes::{Exit, Moment};
use gputally_abi::mpi::Phase;
use gputally_model::mpi_state::{Awaited, MpiState};
use gputally_model::process_facts::ExitStatus;

pub use self::file::RankFile;
use self::tables::TablesCopy;
use super::mapping::Segment;
use super::names::Names;

const TRIES: usize = 3;

/// One reading of a rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpiReading {
    /// What the rank has posted.
    pub state: MpiState,
    /// The living threads that are in an MPI call, or whose latest MPI calls were polls that found nothing.
    pub threads: Vec<MpiThread>,
    /// The threads that were started during `MPI_Init`, by their IDs in the process's PID namespace.
    pub library_threads: Vec<u32>,
}

/// A thread that is blocked in MPI, or polls it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MpiThread {
    /// The thread's ID in its PID namespace.
    pub thread: u32,
    /// The call's C name, without `_c`.
    pub call: Arc<str>,
    /// The call's return address.
    pub caller: u64,
    /// What the call waits for.
    pub awaited: Awaited,
}

impl Segment {
    /// The error ends a sentence that starts with "rank 3".
    pub fn mpi(&self) -> Result<MpiReading, &'static str> {
        if self.format.mpi().is_none() {
            return Err("has a shim from before waits were recorded, or a low limit on file size");
        }
        for _ in 0..TRIES {
            let head = tables::head(self).ok_or("has a segment that cannot be read")?;
            self.check_phase(head.phase.get())?;
            if let Some(copy) = TablesCopy::of(self, head) {
                return operations::read(self, &copy).ok_or("has damaged records of its MPI calls");
            }
        }
        Err("changed while it was read")
    }

    fn check_phase(&self, phase: u64) -> Result<(), &'static str> {
        Err(match Phase::from_code(phase) {
            Some(Phase::Running | Phase::Finished) => return Ok(()),
            Some(Phase::UnknownAbi) => "uses an MPI whose ABI is unknown",
            Some(Phase::SeveralMpis) => "has loaded more than one MPI",
            Some(Phase::Bypassed) => "makes MPI calls that the shim does not see",
            Some(Phase::CollectiveFailed) => "had a collective fail",
            Some(Phase::TooLarge) => "has more ranks, requests or error handlers than can be recorded",
            Some(Phase::Interleaved) => "has several MPI calls open on one thread",
            None if phase != 0 => "stopped recording its MPI calls",
            None if self.fixed().header.moment(Moment::InitCalled).get() == 0 => "has not called MPI_Init",
            None if self.fixed().header.moment(Moment::SpanBegan).get() == 0 => "is still in MPI_Init",
            None => "uses only MPI sessions, or failed in MPI_Init",
        })
    }

    /// The latest MPI call of any thread, finished or not.
    pub fn last_mpi_call(&self) -> Option<Arc<str>> {
        let waiters = tables::waiters(self, &tables::head(self)?)?;
        let called = waiters.iter().filter(|waiter| waiter.activity.get() != 0);
        let latest = called.max_by_key(|waiter| waiter.since.get())?;
        Some(Names::new(self).of_call(latest))
    }

    /// How the process said that it would end.
    pub fn declared_exit(&self) -> Option<ExitStatus> {
        self.fixed().header.declared_exit().map(|(exit, code)| match exit {
            Exit::Code => ExitStatus::Code(code),
            Exit::Aborted => ExitStatus::Aborted(code),
        })
    }
}
