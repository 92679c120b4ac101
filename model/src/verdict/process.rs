//! What one process does while its job makes no progress.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ProcessName;
use crate::mpi_state::{Awaited, MpiState};
use crate::nccl_state::NcclCommunicator;
use crate::process_facts::{Blocked, ExitStatus, Place};

/// One process of a job that makes no progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessEvidence {
    /// Which process it is.
    pub name: ProcessName,
    /// The process uses no runtime, as a launcher or a script beside the ranks. It is listed only while at work.
    pub is_auxiliary: bool,
    /// What the process does, with all its threads and children.
    pub state: ProcessState,
    /// For how long the process has been seen in that state.
    pub state_for: Duration,
    /// For how long the process has been seen to do no work.
    pub rested_for: Duration,
    /// The calls in which its threads wait or poll. While it computes or does I/O, only its main thread's blocked call.
    pub waits: Vec<ThreadWait>,
    /// What the process has posted, if it is an MPI rank and that is known.
    pub mpi: Option<Arc<MpiState>>,
    /// Why that is unknown for a rank, as the end of a sentence about it.
    pub mpi_problem: Option<String>,
    /// The process's NCCL communicators, from the one that it used last.
    #[serde(default)]
    pub nccl: Vec<NcclCommunicator>,
    /// The innermost frame of the user's own code on the stack that holds the process up.
    #[serde(default)]
    pub place: Option<Place>,
}

/// What a process does.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ProcessState {
    /// That cannot be told. The reason is the end of a sentence about the process.
    Unknown(String),
    /// The process is at work.
    Working(Activity),
    /// The process waits or polls in MPI, and no other thread of it can be expected to end that.
    InMpi,
    /// The process waits for a device, or has work in flight and does nothing else.
    OnDevice,
    /// The process has NCCL communicators and waits for its device, and no thread of it can be expected to go on.
    InNccl(Spin),
    /// The process's stack shows it asleep in a call of `torch.distributed`, and no data moves.
    InTorch,
    /// The process waits for something that the job may not control.
    Blocked(Blocked),
    /// Only the process and its children could end its wait, and they all wait.
    Still {
        /// What it waits for.
        on: Blocked,
        /// Threads that wake on timers, as a logger does, were ignored.
        has_timers: bool,
    },
    /// The process is stopped or frozen.
    Stopped,
    /// The process has ended, with this status if that is known.
    Ended(Option<ExitStatus>),
}

/// Whether a device only waits for its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Spin {
    /// The driver's readings do not tell.
    Unknown,
    /// The device is busy, with no memory activity and at low power.
    Spins,
    /// The device is idle, or uses its memory.
    DoesNotSpin,
}

/// What a process does that may yet end the others' wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activity {
    /// The process uses the CPU outside any wait.
    Computing,
    /// The process reads or writes.
    Io,
    /// The process's device has work in flight and draws high power.
    Kernel,
}

/// A call in which a thread waits or polls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadWait {
    /// The call's name.
    pub call: Arc<str>,
    /// The thread makes the call again and again, and finds nothing.
    pub is_polling: bool,
    /// The MPI operations that the call waits for.
    pub awaited: Awaited,
    /// Where the program makes the call.
    pub place: Option<Place>,
}

impl ProcessEvidence {
    /// An estimate of the bytes that the process's records of MPI and NCCL take, in memory and as JSON.
    pub fn size_estimate(&self) -> usize {
        let nccl = self.nccl.iter().map(NcclCommunicator::size_estimate).sum::<usize>();
        self.mpi.as_deref().map_or(0, MpiState::size_estimate) + nccl
    }

    /// A measured process of which only the state is known.
    pub fn new(name: ProcessName, state: ProcessState) -> Self {
        let (state_for, rested_for) = Default::default();
        Self {
            name,
            is_auxiliary: false,
            state,
            state_for,
            rested_for,
            waits: Vec::new(),
            mpi: None,
            mpi_problem: None,
            nccl: Vec::new(),
            place: None,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        use ProcessState::{InMpi, InNccl, InTorch, OnDevice};
        matches!(self.state, InMpi | OnDevice | InNccl(_) | InTorch)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, ProcessState::Ended(_))
    }

    pub(super) fn is_working(&self) -> bool {
        matches!(self.state, ProcessState::Working(_))
    }

    /// Why the process's state is unknown, if it is.
    pub(super) fn doubt(&self) -> Option<String> {
        match &self.state {
            ProcessState::Unknown(why) => Some(format!("{} {why}", self.name)),
            _ => None,
        }
    }
}
