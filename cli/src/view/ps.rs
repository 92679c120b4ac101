//! The table of processes.

use gputally_abi::codes;
use gputally_api::text::seconds;
use gputally_api::wire::runtime_kind;
use gputally_proto::v1::{
    Job, Process, ProcessDevice, ProcessState, Runtime, RuntimeKind, RuntimeStatus, Thread, ThreadState,
};
use itertools::Itertools;

use super::table::Column::{Figure, Rest, Text};
use super::table::Table;
use super::text::{number, or_absent};

pub fn ps(processes: &[Process], with_ended: bool) -> String {
    if processes.is_empty() {
        let hint =
            if with_ended { "No processes" } else { "No running processes; --all lists ended ones too" };
        return format!("{hint}.\n");
    }
    let table = Table::new("", processes)
        .column(Figure("PID"), |it| it.pid)
        .column(Text("Job"), |it| &it.job_id)
        .column(Figure("Rank"), |it| or_absent(it.rank, number))
        .column(Text("Command"), |it| &it.command)
        .column(Text("Runtimes"), |it| {
            or_absent(it.runtimes.first(), |_| it.runtimes.iter().map(runtime).join(","))
        })
        .column(Text("Now"), |it| current_activity(it).0)
        .column(Figure("For"), |it| or_absent(current_activity(it).1, seconds));
    let has_regions = processes.iter().any(|it| !it.open_regions.is_empty());
    (if has_regions { table.column(Rest("Region"), open_regions) } else { table })
        .notes(|it| it.devices.iter().filter(|device| device.used).map(device_note).collect_vec())
        .notes(|it| it.unmapped_reason.as_ref().map(|reason| format!("not every ordinal is known: {reason}")))
        .to_string()
}

/// The regions that a process is in: "epoch > load".
fn open_regions(process: &Process) -> String {
    or_absent(process.open_regions.first(), |_| process.open_regions.join(" > "))
}

fn device_note(device: &ProcessDevice) -> String {
    let local = device.local_id.map(|id| format!("{} device {id} is", runtime_name(device.runtime())));
    format!("{} {}", local.as_deref().unwrap_or("uses"), device.device_id)
}

/// The job's processes with their indices, without any launcher that only asked a runtime about devices.
pub fn measured(job: &Job) -> impl Iterator<Item = (usize, &Process)> + Clone {
    let is_launcher = |process: &Process| {
        process.host.is_none() && process.rank.is_none() && !process.devices.iter().any(|device| device.used)
    };
    job.processes.iter().enumerate().filter(move |(_, process)| job.host.is_none() || !is_launcher(process))
}

/// The process's last call, unless it has ended well.
pub fn last_call(process: &Process) -> Option<&str> {
    process.last_call.as_deref().filter(|_| process.exit.as_ref().is_none_or(|exit| exit.code != Some(0)))
}

/// The process's exit status where that is known, else whether it runs or how it ended.
pub fn process_state(process: &Process) -> &str {
    if let Some(exit) = &process.exit {
        return &exit.description;
    }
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

/// The call or the state that a process is in, and for how many seconds.
pub fn current_activity(process: &Process) -> (&str, Option<f64>) {
    let thread = representative_thread(process).filter(|_| process.state() == ProcessState::Running);
    let age = thread.and_then(|thread| match thread.state() {
        // A thread that only waits for another stays useful for ever, so the newest state of any thread counts.
        ThreadState::Useful => process.threads.iter().filter_map(|it| it.state_seconds).reduce(f64::min),
        _ => thread.state_seconds,
    });
    (thread.map_or(process_state(process), activity), age)
}

/// The thread that has been in a call for longest, or else the one that has been useful for longest.
fn representative_thread(process: &Process) -> Option<&Thread> {
    let rank = |thread: &Thread| (thread.call.is_some(), thread.state_seconds.unwrap_or_default().to_bits());
    process.threads.iter().max_by_key(|thread| rank(thread))
}

fn activity(thread: &Thread) -> &str {
    thread.call.as_deref().unwrap_or(match thread.state() {
        ThreadState::Unspecified => "unknown",
        ThreadState::Useful => "useful",
        ThreadState::Mpi | ThreadState::MpiSetup => "MPI",
        ThreadState::GpuLaunch
        | ThreadState::GpuCopy
        | ThreadState::GpuSync
        | ThreadState::GpuMemory
        | ThreadState::GpuOther => "GPU runtime",
        ThreadState::GpuCompile => "GPU compile",
        ThreadState::OpenmpSerialIdle
        | ThreadState::OpenmpBarrier
        | ThreadState::OpenmpLock
        | ThreadState::OpenmpScheduling => "OpenMP",
        ThreadState::StartupLock => "start-up lock",
    })
}

fn runtime(runtime: &Runtime) -> String {
    let status = match runtime.status() {
        RuntimeStatus::Active => "",
        RuntimeStatus::Partial => "(partial)",
        RuntimeStatus::Failed => "(failed)",
        RuntimeStatus::SteppedAside => "(aside)",
        RuntimeStatus::Unspecified => "(unknown)",
    };
    format!("{}{status}", runtime_name(runtime.kind()))
}

fn runtime_name(kind: RuntimeKind) -> &'static str {
    let known = codes::Runtime::ALL.iter().find(|&&runtime| runtime_kind(runtime) == kind);
    known.map_or("other", |runtime| runtime.traits().name)
}

#[test]
fn a_process_is_useful_since_its_last_call_on_any_thread() {
    let useful = |age| Thread {
        state: Some(ThreadState::Useful.into()),
        state_seconds: Some(age),
        ..Thread::default()
    };
    let threads = vec![useful(60.0), useful(0.5)];
    let process = Process { state: ProcessState::Running.into(), threads, ..Process::default() };
    assert_eq!(current_activity(&process), ("useful", Some(0.5)));
}
