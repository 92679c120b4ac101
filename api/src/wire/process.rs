//! Processes and their threads.

use gputally_abi::codes::{Level, Role, Runtime, State, Status};
use gputally_model::MpiSums;
use gputally_model::process_facts::ExitStatus;
use gputally_model::report::{
    Adapter, IdentityEvidence, Job, Process, ProcessDevice, ProcessEnd, Thread, ThreadActivity,
};
use gputally_proto::v1 as pb;

use super::accounting;
use super::convert::conversions;
use super::scalar::timestamp;
use super::totals::{GPU_STATES, totals};

/// A process with its threads, each with the latest that is known of its activity.
pub fn process<'a>(
    job: &Job,
    process: &Process,
    threads: impl Iterator<Item = (&'a Thread, &'a ThreadActivity)>,
) -> pb::Process {
    pb::Process { threads: threads.map(thread).collect(), ..without_threads(job, process) }
}

pub(super) fn without_threads(job: &Job, process: &Process) -> pb::Process {
    let state = match process.ended {
        None => pb::ProcessState::Running,
        Some((_, ProcessEnd::Exited)) => pb::ProcessState::Exited,
        Some((_, ProcessEnd::Killed)) => pb::ProcessState::Killed,
        Some((_, ProcessEnd::Replaced)) => pb::ProcessState::Replaced,
        Some((_, ProcessEnd::LeftDevices)) => pb::ProcessState::LeftDevices,
        Some((_, ProcessEnd::Outlived)) => pb::ProcessState::OutlivedJob,
        Some((_, ProcessEnd::Unseen)) => pb::ProcessState::Lost,
    };
    let level = process.level.map(|level| match level {
        Level::States => pb::Level::States,
        Level::Full => pb::Level::Full,
    });
    let mut mpi = MpiSums::default();
    if let Some(rank) = process.mpi {
        mpi.add(rank);
    }
    let open = process.regions.iter().filter(|(_, time)| time.open).map(|(index, _)| *index);
    pb::Process {
        pid: process.pid,
        job_id: job.id.to_string(),
        node: None,
        timeline: Vec::new(),
        rank: process.rank,
        uid: process.uid,
        command: process.command.to_string(),
        state: state.into(),
        level: level.map(Into::into),
        start_time: Some(timestamp(process.started)),
        end_time: process.ended.map(|(time, _)| timestamp(time)),
        exit: process.exit.map(exit_status),
        last_call: process.last_call.as_deref().map(str::to_owned),
        elapsed_seconds: process.host.map(|_| process.elapsed.as_secs_f64()),
        host: process.host.as_ref().map(accounting::host),
        mpi: accounting::mpi(&mpi),
        totals: level.map(|_| totals(&process.totals)),
        runtimes: process.runtimes.iter().map(runtime).collect(),
        threads: Vec::new(),
        devices: process.devices.iter().map(device).collect(),
        step: process.step.name.as_deref().map(str::to_owned),
        task: process.step.task,
        worker_of_rank: process.worker_of,
        spawned: process.is_spawned,
        open_regions: open.filter_map(|index| Some(job.regions.get(index)?.name.to_string())).collect(),
        unmapped_reason: process.unmapped_reason.as_deref().map(str::to_owned),
    }
}

conversions! {
    Option<ExitStatus> => Option<pb::ExitStatus>: |status| status.map(exit_status), |exit| decode_exit_status(exit.as_ref()?);
}

fn decode_exit_status(status: &pb::ExitStatus) -> Option<ExitStatus> {
    let pb::ExitStatus { code, signal, abort_code, description: _ } = *status;
    abort_code.map(ExitStatus::Aborted).or(signal.map(ExitStatus::Signal)).or(code.map(ExitStatus::Code))
}

fn exit_status(status: ExitStatus) -> pb::ExitStatus {
    let blank = pb::ExitStatus { description: status.to_string(), ..Default::default() };
    match status {
        ExitStatus::Code(code) => pb::ExitStatus { code: Some(code), ..blank },
        ExitStatus::Signal(signal) => pb::ExitStatus { signal: Some(signal), ..blank },
        ExitStatus::Aborted(code) => pb::ExitStatus { abort_code: Some(code), ..blank },
    }
}

pub(super) fn timeline(job: &Job, process: &Process) -> Vec<pb::ProcessSlice> {
    let Some(((number, end), host)) = process.timeline_key.zip(process.host) else { return Vec::new() };
    let slices = (0..).zip(job.timeline.process_slices(number, end, &host));
    let rows = slices.filter(|(_, (time, _))| !time.total().is_zero()).map(|(slice, (time, is_certain))| {
        pb::ProcessSlice {
            slice,
            seconds: time.total().as_secs_f64(),
            useful_seconds: is_certain.then_some(time.useful.as_secs_f64()),
            mpi_seconds: time.mpi.as_secs_f64(),
            openmp_seconds: time.openmp.as_secs_f64(),
            gpu_runtime_seconds: is_certain.then_some(time.gpu_runtime.as_secs_f64()),
        }
    });
    rows.collect()
}

fn runtime(adapter: &Adapter) -> pb::Runtime {
    let status = match adapter.status {
        Status::Active => pb::RuntimeStatus::Active,
        Status::Partial => pb::RuntimeStatus::Partial,
        Status::Failed => pb::RuntimeStatus::Failed,
        Status::SteppedAside => pb::RuntimeStatus::SteppedAside,
    };
    pb::Runtime {
        kind: runtime_kind(adapter.runtime).into(),
        status: status.into(),
        reason: adapter.reason.to_string(),
    }
}

/// A runtime.
pub fn runtime_kind(runtime: Runtime) -> pb::RuntimeKind {
    match runtime {
        Runtime::Mpi => pb::RuntimeKind::Mpi,
        Runtime::OpenCl => pb::RuntimeKind::Opencl,
        Runtime::Cuda => pb::RuntimeKind::Cuda,
        Runtime::Hip => pb::RuntimeKind::Hip,
        Runtime::OpenMp => pb::RuntimeKind::Openmp,
    }
}

fn thread((thread, activity): (&Thread, &ThreadActivity)) -> pb::Thread {
    pb::Thread {
        tid: activity.thread,
        state: activity.state.map(|state| thread_state(state).into()),
        call: activity.call.as_deref().map(str::to_owned),
        state_seconds: activity.state.map(|_| activity.state_age.as_secs_f64()),
        progress_age_seconds: activity.progress_age.map(|age| age.as_secs_f64()),
        openmp_worker: thread.role == Role::Worker,
        mpi_seconds: thread.time.get(State::Mpi).as_secs_f64(),
        gpu_runtime_seconds: GPU_STATES.iter().map(|&state| thread.time.get(state).as_secs_f64()).sum(),
    }
}

fn thread_state(state: State) -> pb::ThreadState {
    match state {
        State::Useful => pb::ThreadState::Useful,
        State::Mpi => pb::ThreadState::Mpi,
        State::MpiSetup => pb::ThreadState::MpiSetup,
        State::GpuLaunch => pb::ThreadState::GpuLaunch,
        State::GpuCopy => pb::ThreadState::GpuCopy,
        State::GpuSync => pb::ThreadState::GpuSync,
        State::GpuMemory => pb::ThreadState::GpuMemory,
        State::GpuCompile => pb::ThreadState::GpuCompile,
        State::GpuOther => pb::ThreadState::GpuOther,
        State::OpenMpSerialIdle => pb::ThreadState::OpenmpSerialIdle,
        State::OpenMpBarrier => pb::ThreadState::OpenmpBarrier,
        State::OpenMpScheduling => pb::ThreadState::OpenmpScheduling,
        State::OpenMpLock => pb::ThreadState::OpenmpLock,
        State::StartupLock => pb::ThreadState::StartupLock,
    }
}

fn device(entry: &ProcessDevice) -> pb::ProcessDevice {
    pb::ProcessDevice {
        local_id: entry.local.map(|(_, ordinal)| ordinal),
        device_id: entry.device.id.to_string(),
        runtime: entry.local.map(|(runtime, _)| runtime_kind(runtime).into()),
        evidence: evidence(entry.device.evidence).into(),
        used: entry.used,
        kernels: entry.counts.map(|counts| counts.kernels),
        collective_kernels: entry.counts.map(|counts| counts.collectives),
        host_to_device_bytes: entry.counts.map(|counts| counts.host_to_device_bytes),
        device_to_host_bytes: entry.counts.map(|counts| counts.device_to_host_bytes),
        device_to_device_bytes: entry.counts.map(|counts| counts.device_to_device_bytes),
        commands_in_flight: entry.in_flight,
        memory_bytes: entry.memory_bytes,
    }
}

/// The evidence for a device's identity.
pub fn evidence(evidence: IdentityEvidence) -> pb::DeviceEvidence {
    match evidence {
        IdentityEvidence::Uuid => pb::DeviceEvidence::Uuid,
        IdentityEvidence::PciAddress => pb::DeviceEvidence::PciAddress,
        IdentityEvidence::Description => pb::DeviceEvidence::Description,
        IdentityEvidence::VisibleUuid => pb::DeviceEvidence::VisibleUuid,
        IdentityEvidence::DriverProcess => pb::DeviceEvidence::DriverProcess,
        IdentityEvidence::VisibleIndex => pb::DeviceEvidence::VisibleIndex,
    }
}
