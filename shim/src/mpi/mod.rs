//! The MPI adapter: wraps the calls in [`calls`], times each, records what it waits for, and passes it on.
//!
//! The adapter uses no MPI header. Every argument of these calls is an integer, a pointer or a handle, and
//! so travels as one machine word under every MPI's ABI. Fortran passes addresses and lengths. Timing needs no more
//! than that, but waits are recorded only under an ABI that [`library`] knows.

mod arguments;
mod calls;
mod communicators;
mod effects;
mod error_handlers;
mod forms;
mod invocation;
mod library;
mod nested;
mod payload;
mod polls;
mod rank;
mod relays;
mod requests;
mod span;
mod startup;
mod waits;

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gputally_abi::codes::{Runtime, Status};
use gputally_abi::mpi::Phase;

use self::forms::Call;
use crate::process::Process;
use crate::wrap::Functions;

pub fn functions() -> Functions {
    Functions {
        hashes: &forms::HASHES,
        name: |number| Call::numbered(number).symbol(),
        inspect: library::inspect,
        relay: |number, is_real| relays::relay(Call::numbered(number), is_real).addr(),
        on_failure: || {
            MISSES_CALLS.store(true, Relaxed);
            Process::existing().inspect(|&process| note_unseen(process));
        },
    }
}

static MISSES_CALLS: AtomicBool = AtomicBool::new(false);

/// Says so if some of a library's calls could not be wrapped.
pub fn note_unseen(process: Process) {
    if MISSES_CALLS.load(Relaxed) {
        let reason = "its calls count as useful, because the system forbids writing to the library's symbol \
                      table, as MemoryDenyWriteExecute can, or because too many MPIs are loaded";
        process.report(Runtime::Mpi, Status::Failed, reason);
        process.mpi_tables().inspect(|tables| tables.head.phase.publish(Phase::Bypassed as u64));
    }
}
