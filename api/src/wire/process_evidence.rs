//! What each process does while its job makes no progress.

use std::sync::Arc;

use gputally_model::ProcessName;
use gputally_model::mpi_state::{
    Awaited, Channel, Communicator, MpiState, Operation, OperationKind, RankRun,
};
use gputally_model::nccl_state::{NcclCollective, NcclCommunicator};
use gputally_model::process_facts::Blocked;
use gputally_model::verdict::{Activity, ProcessEvidence, ProcessState, Spin, ThreadWait};
use gputally_proto::v1::{self as pb, ProcessCondition as Condition};

use super::convert::{Wire, enums, messages};

enums! {
    Blocked => pb::BlockedOn { Other; Mutex, Lock, OwnPipe, Child, Timer, SharedMemory, Signal, FileLock, Pipe, Socket, Disk };
    OperationKind => pb::MpiOperationKind { Unknown; Send, SynchronousSend, Receive, Probe, Collective };
    Spin => pb::DeviceSpin { Unknown; Spins, DoesNotSpin };
}

messages! {
    MpiState => pb::MpiState {
        launch, rank, size, thread_multiple, finalized, communicators, operations, channels, overflowed
    };
    Communicator => pb::MpiCommunicator { id, name, members, entered, recent, counted, wildcards, untracked };
    RankRun => pb::RankRun { first, count, stride };
    Operation => pb::MpiOperation { kind, call, communicator, peer, tag, number };
    Channel => pb::MpiChannel { communicator, peer, tag, sent, received };
    NcclCommunicator => pb::NcclCommunicator {
        id, name, rank, size, entered, waited_past, recent, same_as,
        has_open_message: open_message, is_captured: captured, is_freed: freed
    };
    NcclCollective => pb::NcclCollective { operation, count, element, root };
}

impl Wire<pb::ProcessEvidence> for ProcessEvidence {
    fn encode(&self) -> pb::ProcessEvidence {
        let mut made = pb::ProcessEvidence {
            pid: self.name.pid,
            rank: self.name.rank,
            auxiliary: self.is_auxiliary,
            condition_seconds: self.state_for.encode(),
            rested_seconds: self.rested_for.encode(),
            waits: self.waits.encode(),
            mpi: self.mpi.as_deref().map(MpiState::encode),
            mpi_problem: self.mpi_problem.encode(),
            nccl: self.nccl.encode(),
            place: self.place.encode(),
            // The state sets those of these that apply.
            condition: 0,
            blocked_on: 0,
            has_timers: false,
            spin: 0,
            problem: String::new(),
            exit: None,
        };
        match &self.state {
            ProcessState::Unknown(why) => made.problem.clone_from(why),
            ProcessState::Working(Activity::Computing) => made.set_condition(Condition::Computing),
            ProcessState::Working(Activity::Io) => made.set_condition(Condition::Io),
            ProcessState::Working(Activity::Kernel) => made.set_condition(Condition::Kernel),
            ProcessState::InMpi => made.set_condition(Condition::InMpi),
            ProcessState::OnDevice => made.set_condition(Condition::OnDevice),
            ProcessState::InNccl(spin) => {
                (made.condition, made.spin) = (Condition::InNccl.into(), spin.encode())
            }
            ProcessState::InTorch => made.set_condition(Condition::InTorch),
            ProcessState::Stopped => made.set_condition(Condition::Stopped),
            ProcessState::Blocked(on) => {
                (made.condition, made.blocked_on) = (Condition::Blocked.into(), on.encode())
            }
            ProcessState::Still { on, has_timers } => {
                (made.condition, made.blocked_on, made.has_timers) =
                    (Condition::Still.into(), on.encode(), *has_timers);
            }
            ProcessState::Ended(status) => {
                (made.condition, made.exit) = (Condition::Ended.into(), status.encode())
            }
        }
        made
    }

    fn decode(process: &pb::ProcessEvidence) -> Self {
        let on = Blocked::decode(&process.blocked_on);
        let state = match process.condition() {
            Condition::Unspecified => ProcessState::Unknown(process.problem.clone()),
            Condition::Computing => ProcessState::Working(Activity::Computing),
            Condition::Io => ProcessState::Working(Activity::Io),
            Condition::Kernel => ProcessState::Working(Activity::Kernel),
            Condition::InMpi => ProcessState::InMpi,
            Condition::OnDevice => ProcessState::OnDevice,
            Condition::InNccl => ProcessState::InNccl(Spin::decode(&process.spin)),
            Condition::InTorch => ProcessState::InTorch,
            Condition::Blocked => ProcessState::Blocked(on),
            Condition::Still => ProcessState::Still { on, has_timers: process.has_timers },
            Condition::Stopped => ProcessState::Stopped,
            Condition::Ended => ProcessState::Ended(Wire::decode(&process.exit)),
        };
        Self {
            name: ProcessName { rank: process.rank, pid: process.pid },
            is_auxiliary: process.auxiliary,
            state,
            state_for: Wire::decode(&process.condition_seconds),
            rested_for: Wire::decode(&process.rested_seconds),
            waits: Wire::decode(&process.waits),
            mpi: process.mpi.as_ref().map(MpiState::decode).map(Arc::new),
            mpi_problem: Wire::decode(&process.mpi_problem),
            nccl: Wire::decode(&process.nccl),
            place: Wire::decode(&process.place),
        }
    }
}

impl Wire<pb::ThreadWait> for ThreadWait {
    fn encode(&self) -> pb::ThreadWait {
        let Awaited { operations, needs_all } = self.awaited.clone();
        let (call, place) = (self.call.encode(), self.place.encode());
        pb::ThreadWait { call, polling: self.is_polling, operations, needs_all, place }
    }

    fn decode(pb::ThreadWait { call, polling, operations, needs_all, place }: &pb::ThreadWait) -> Self {
        let awaited = Awaited { operations: operations.clone(), needs_all: *needs_all };
        Self { call: Wire::decode(call), is_polling: *polling, awaited, place: Wire::decode(place) }
    }
}
