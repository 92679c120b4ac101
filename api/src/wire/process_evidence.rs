//! What each process does while its job makes no progress.

use std::sync::Arc;

use gputally_model::ProcessName;
use gputally_model::mpi_state::{
    Awaited, Channel, Communicator, MpiState, Operation, OperationKind, RankRun,
};
use gputally_model::process_facts::Blocked;
use gputally_model::verdict::{Activity, ProcessEvidence, ProcessState, Spin, ThreadWait};
use gputally_proto::v1::{self as pb, ProcessCondition as Condition};

use super::diagnosis::{decode_place, place};
use super::nccl;
use super::process::{decode_exit_status, exit_status};
use super::scalar::{decode_seconds, same_fields, same_variants};

same_variants! {
    blocked, decode_blocked: Blocked => pb::BlockedOn, Other => Unspecified;
    Mutex Lock OwnPipe Child Timer SharedMemory Signal FileLock Pipe Socket Disk
}
same_variants! {
    operation_kind, decode_operation_kind: OperationKind => pb::MpiOperationKind, Unknown => Unspecified;
    Send SynchronousSend Receive Probe Collective
}
same_variants! { spin, decode_spin: Spin => pb::DeviceSpin, Unknown => Unspecified; Spins DoesNotSpin }

pub(super) fn process(process: &ProcessEvidence) -> pb::ProcessEvidence {
    let ProcessEvidence {
        name,
        is_auxiliary,
        state,
        state_for,
        rested_for,
        waits,
        mpi,
        mpi_problem,
        nccl,
        place: at,
    } = process;
    let mut made = pb::ProcessEvidence {
        pid: name.pid,
        rank: name.rank,
        auxiliary: *is_auxiliary,
        condition_seconds: state_for.as_secs_f64(),
        rested_seconds: rested_for.as_secs_f64(),
        waits: waits.iter().map(wait).collect(),
        mpi: mpi.as_deref().map(mpi_state),
        mpi_problem: mpi_problem.clone().unwrap_or_default(),
        nccl: nccl.iter().map(nccl::communicator).collect(),
        place: at.as_ref().map(place),
        ..Default::default()
    };
    match state {
        ProcessState::Unknown(why) => made.problem.clone_from(why),
        ProcessState::Working(Activity::Computing) => made.set_condition(Condition::Computing),
        ProcessState::Working(Activity::Io) => made.set_condition(Condition::Io),
        ProcessState::Working(Activity::Kernel) => made.set_condition(Condition::Kernel),
        ProcessState::InMpi => made.set_condition(Condition::InMpi),
        ProcessState::OnDevice => made.set_condition(Condition::OnDevice),
        ProcessState::InNccl(device) => {
            (made.condition, made.spin) = (Condition::InNccl.into(), spin(*device).into())
        }
        ProcessState::InTorch => made.set_condition(Condition::InTorch),
        ProcessState::Stopped => made.set_condition(Condition::Stopped),
        ProcessState::Blocked(on) => {
            (made.condition, made.blocked_on) = (Condition::Blocked.into(), blocked(*on).into())
        }
        ProcessState::Still { on, has_timers } => {
            (made.condition, made.blocked_on, made.has_timers) =
                (Condition::Still.into(), blocked(*on).into(), *has_timers);
        }
        ProcessState::Ended(status) => {
            (made.condition, made.exit) = (Condition::Ended.into(), status.map(exit_status))
        }
    }
    made
}

pub(super) fn decode_process(process: &pb::ProcessEvidence) -> ProcessEvidence {
    let pb::ProcessEvidence {
        pid,
        rank,
        auxiliary,
        condition: _,
        blocked_on: _,
        has_timers,
        problem,
        exit,
        condition_seconds,
        rested_seconds,
        waits,
        mpi,
        mpi_problem,
        nccl,
        spin: _,
        place,
    } = process;
    let on = decode_blocked(process.blocked_on());
    let state = match process.condition() {
        Condition::Unspecified => ProcessState::Unknown(problem.clone()),
        Condition::Computing => ProcessState::Working(Activity::Computing),
        Condition::Io => ProcessState::Working(Activity::Io),
        Condition::Kernel => ProcessState::Working(Activity::Kernel),
        Condition::InMpi => ProcessState::InMpi,
        Condition::OnDevice => ProcessState::OnDevice,
        Condition::InNccl => ProcessState::InNccl(decode_spin(process.spin())),
        Condition::InTorch => ProcessState::InTorch,
        Condition::Blocked => ProcessState::Blocked(on),
        Condition::Still => ProcessState::Still { on, has_timers: *has_timers },
        Condition::Stopped => ProcessState::Stopped,
        Condition::Ended => ProcessState::Ended(exit.as_ref().and_then(decode_exit_status)),
    };
    ProcessEvidence {
        name: ProcessName { rank: *rank, pid: *pid },
        is_auxiliary: *auxiliary,
        state,
        state_for: decode_seconds(*condition_seconds),
        rested_for: decode_seconds(*rested_seconds),
        waits: waits.iter().map(decode_wait).collect(),
        mpi: mpi.as_ref().map(|mpi| Arc::new(decode_mpi_state(mpi))),
        mpi_problem: (!mpi_problem.is_empty()).then(|| mpi_problem.clone()),
        nccl: nccl.iter().map(nccl::decode_communicator).collect(),
        place: place.as_ref().map(decode_place),
    }
}

fn wait(ThreadWait { call, is_polling, awaited, place: at }: &ThreadWait) -> pb::ThreadWait {
    let Awaited { operations, needs_all } = awaited.clone();
    pb::ThreadWait {
        call: call.to_string(),
        polling: *is_polling,
        operations,
        needs_all,
        place: at.as_ref().map(place),
    }
}

fn decode_wait(
    pb::ThreadWait { call, polling, operations, needs_all, place }: &pb::ThreadWait,
) -> ThreadWait {
    let awaited = Awaited { operations: operations.clone(), needs_all: *needs_all };
    ThreadWait {
        call: call.as_str().into(),
        is_polling: *polling,
        awaited,
        place: place.as_ref().map(decode_place),
    }
}

fn mpi_state(state: &MpiState) -> pb::MpiState {
    let MpiState {
        launch,
        rank,
        size,
        thread_multiple,
        finalized,
        ref communicators,
        ref operations,
        ref channels,
        overflowed,
    } = *state;
    let channel =
        |it: &Channel| same_fields! { *it, Channel => pb::MpiChannel: communicator peer tag sent received };
    let communicators = communicators.iter().map(communicator).collect();
    let (operations, channels) =
        (operations.iter().map(operation).collect(), channels.iter().map(channel).collect());
    pb::MpiState {
        launch,
        rank,
        size,
        thread_multiple,
        finalized,
        communicators,
        operations,
        channels,
        overflowed,
    }
}

fn decode_mpi_state(state: &pb::MpiState) -> MpiState {
    let pb::MpiState {
        launch,
        rank,
        size,
        thread_multiple,
        finalized,
        ref communicators,
        ref operations,
        ref channels,
        overflowed,
    } = *state;
    let channel = |it: &pb::MpiChannel| same_fields! { *it, pb::MpiChannel => Channel: communicator peer tag sent received };
    let communicators = communicators.iter().map(decode_communicator).collect();
    let (operations, channels) =
        (operations.iter().map(decode_operation).collect(), channels.iter().map(channel).collect());
    MpiState {
        launch,
        rank,
        size,
        thread_multiple,
        finalized,
        communicators,
        operations,
        channels,
        overflowed,
    }
}

fn communicator(communicator: &Communicator) -> pb::MpiCommunicator {
    let Communicator { id, ref name, ref members, entered, ref recent, counted, wildcards, untracked } =
        *communicator;
    let members =
        members.iter().map(|it| same_fields! { *it, RankRun => pb::RankRun: first count stride }).collect();
    let (name, recent) = (name.to_string(), recent.iter().map(operation).collect());
    pb::MpiCommunicator { id, name, members, entered, recent, counted, wildcards, untracked }
}

fn decode_communicator(communicator: &pb::MpiCommunicator) -> Communicator {
    let pb::MpiCommunicator { id, ref name, ref members, entered, ref recent, counted, wildcards, untracked } =
        *communicator;
    let members =
        members.iter().map(|it| same_fields! { *it, pb::RankRun => RankRun: first count stride }).collect();
    let (name, recent) = (name.as_str().into(), recent.iter().map(decode_operation).collect());
    Communicator { id, name, members, entered, recent, counted, wildcards, untracked }
}

fn operation(&Operation { kind, ref call, communicator, peer, tag, number }: &Operation) -> pb::MpiOperation {
    pb::MpiOperation {
        kind: operation_kind(kind).into(),
        call: call.to_string(),
        communicator,
        peer,
        tag,
        number,
    }
}

fn decode_operation(operation: &pb::MpiOperation) -> Operation {
    let pb::MpiOperation { kind: _, ref call, communicator, peer, tag, number } = *operation;
    Operation {
        kind: decode_operation_kind(operation.kind()),
        call: call.as_str().into(),
        communicator,
        peer,
        tag,
        number,
    }
}
