//! The page's tables.

use gputally_proto::v1::{Job, JobDevice, NodePart, Process, Region};
use maud::{Markup, html};

use super::chart::{bar, device_name, legend, process_name};
use super::figure::{Column, column, count, fraction, real, table};
use crate::view::states::{self, State};
use crate::view::text::{self, bytes, escaped, percent, seconds};
use crate::view::{self, allocation};

fn numbered<T>(all: &[T]) -> Vec<(usize, &T)> {
    all.iter().enumerate().collect()
}

fn some(value: Option<f64>) -> bool {
    value > Some(0.0)
}

/// A figure that is worth its column only where it is above zero for some row.
fn if_any<T>(rows: &[T], column: Column<T>) -> Option<Column<T>> {
    rows.iter().any(|row| some((column.value)(row))).then_some(column)
}

pub fn nodes(job: &Job) -> Option<Markup> {
    let columns = vec![
        column("Elapsed", "elapsedSeconds", seconds, |node: &NodePart| node.elapsed_seconds),
        column("Ranks", "ranks", count, |node| node.ranks.map(f64::from)),
        column("Devices", "devices", count, |node| node.devices.map(f64::from)),
        column("Host parallel", "efficiency/parallel", fraction, |node| node.efficiency?.parallel),
        column("MPI parallel", "efficiency/mpiParallel", fraction, |node| node.efficiency?.mpi_parallel),
        column("GPU parallel", "efficiency/gpuParallel", fraction, |node| node.efficiency?.gpu_parallel),
    ];
    let describe = |node: &NodePart| html! { th scope="row" { (escaped(&node.name)) } td.text { (view::nodes::own_verdict(node)) } };
    (!job.nodes.is_empty())
        .then(|| table("nodes", &numbered(&job.nodes), &["Node", "Its own verdict"], describe, columns))
}

pub fn processes(job: &Job) -> Option<Markup> {
    let rows: Vec<_> = view::measured_processes(job).collect();
    let shares = |process: &Process| states::host(process.host.as_ref(), process.elapsed_seconds);
    let always = [
        column("Elapsed", "elapsedSeconds", seconds, |it: &Process| it.elapsed_seconds),
        column("Useful", "host/usefulSeconds", seconds, |it| it.host?.useful_seconds),
    ];
    let optional = [
        column("GPU API", "host/gpuRuntimeSeconds", seconds, |it: &Process| it.host?.gpu_runtime_seconds),
        column("OpenMP", "host/openmpSeconds", seconds, |it| Some(it.host?.openmp_seconds)),
        column("MPI", "host/mpiSeconds", seconds, |it| Some(it.host?.mpi_seconds)),
        column("Idle for MPI", "host/openmp/waitingForMpiSeconds", seconds, |it| {
            Some(it.host?.openmp?.waiting_for_mpi_seconds)
        }),
        column("GPU calls", "host/gpuRuntimeCalls", count, |it| real(it.host?.gpu_runtime_calls)),
        column("MPI calls", "host/mpiCalls", count, |it| real(Some(it.host?.mpi_calls))),
    ];
    let columns = always.into_iter().chain(optional.into_iter().filter_map(|it| if_any(&job.processes, it)));
    let describe = |process: &Process| {
        html! {
            th scope="row" title={ "PID " (process.pid) } { (process_name(process)) }
            td.text { (view::process_state(process)) }
            td.wide { (bar(State::HOST, shares(process))) }
        }
    };
    (!rows.is_empty()).then(|| {
        html! {
            (legend(State::HOST, rows.iter().map(|(_, process)| shares(process))))
            (table("processes", &rows, &["", "State", "Time by state"], describe, columns.collect()))
            @if job.processes.iter().any(|it| it.host.and_then(|host| host.openmp).is_some_and(|it| it.worker_seconds > 0.0)) {
                p.faint { "Times are summed over OpenMP's threads, so they can exceed the elapsed time." }
            }
            @for note in view::report::host_notes(job) { p.faint { (note) } }
        }
    })
}

pub fn devices(job: &Job) -> Option<Markup> {
    let optional = |column| if_any(&job.devices, column);
    let columns = [
        Some(column("Kernels", "kernelSeconds", seconds, |it: &JobDevice| it.kernel_seconds)),
        Some(column("Copies", "copySeconds", seconds, |it| it.copy_seconds)),
        optional(column("Collectives", "collectiveSeconds", seconds, |it| it.collective_seconds)),
        Some(column("Idle", "idleSeconds", seconds, |it| it.idle_seconds)),
        optional(column("Unknown", "unknownSeconds", seconds, |it| it.unknown_seconds)),
        Some(column("Sampled busy", "sampledUtilization", percent, |it| it.sampled_utilization)),
        Some(column("Kernels run", "kernels", count, |it| real(it.kernels))),
        Some(column("Peak memory", "peakMemoryBytes", bytes, |it| real(it.peak_memory_bytes))),
    ];
    let describe = |device: &JobDevice| {
        html! {
            th scope="row" {
                (device_name(job, device)) " " span.faint { (allocation::usage(job, device)) }
                @for text in [&device.name, &device.device_id] { small.faint { (escaped(text)) } }
            }
            td.wide { (bar(State::DEVICE, states::device(device))) }
        }
    };
    (!job.devices.is_empty()).then(|| {
        html! {
            (legend(State::DEVICE, job.devices.iter().map(states::device)))
            (table("devices", &numbered(&job.devices), &["", "Time by state"], describe, columns.into_iter().flatten().collect()))
        }
    })
}

/// A table with a row for each device, if any has a figure for it.
fn by_device(job: &Job, columns: Vec<Column<JobDevice>>) -> Option<Markup> {
    let has_any =
        columns.iter().any(|column| job.devices.iter().any(|device| (column.value)(device).is_some()));
    let describe = |device: &JobDevice| html! { th scope="row" { (device_name(job, device)) } };
    has_any.then(|| table("devices", &numbered(&job.devices), &[""], describe, columns))
}

pub fn transfers(job: &Job) -> Option<Markup> {
    let always = [
        column("To the device", "hostToDeviceBytes", bytes, |it: &JobDevice| real(it.host_to_device_bytes)),
        column("To the host", "deviceToHostBytes", bytes, |it| real(it.device_to_host_bytes)),
        column("On devices", "deviceToDeviceBytes", bytes, |it| real(it.device_to_device_bytes)),
        column("Copies made", "copies", count, |it| real(it.copies)),
    ];
    let optional = [
        column("Peer to peer", "peerToPeerBytes", bytes, |it: &JobDevice| real(it.peer_to_peer_bytes)),
        column("Synchronous", "copySplit/synchronousBytes", bytes, |it| {
            real(Some(it.copy_split?.synchronous_bytes))
        }),
        column("Pageable", "copySplit/pageableBytes", bytes, |it| real(Some(it.copy_split?.pageable_bytes))),
        column("Pinned", "copySplit/pinnedBytes", bytes, |it| real(Some(it.copy_split?.pinned_bytes))),
        column("Managed", "copySplit/managedBytes", bytes, |it| real(Some(it.copy_split?.managed_bytes))),
        column("Migrated in", "migratedToDeviceBytes", bytes, |it| real(it.migrated_to_device_bytes)),
        column("Migrated out", "migratedToHostBytes", bytes, |it| real(it.migrated_to_host_bytes)),
    ];
    by_device(
        job,
        always.into_iter().chain(optional.into_iter().filter_map(|it| if_any(&job.devices, it))).collect(),
    )
}

pub fn energy(job: &Job) -> Option<Markup> {
    let share = column("The job's share", "estimatedEnergyJoules", text::energy, |it: &JobDevice| {
        it.estimated_energy_joules
    });
    (!job.devices.is_empty()).then(|| match by_device(job, vec![share]) {
        Some(table) => html! {
            div.narrow { (table) }
            p.faint { "An estimate: each moment's energy is split among the processes on the device, by their use." }
        },
        None => html! { p.faint { "Unknown: no driver gave a reading of it." } },
    })
}

pub fn regions(job: &Job) -> Option<Markup> {
    let columns = vec![
        column("Entries", "entries", count, |it: &Region| real(Some(it.entries))),
        column("Elapsed", "elapsedSeconds", seconds, |it| Some(it.elapsed_seconds)),
        column("Host parallel", "efficiency/parallel", fraction, |it| it.efficiency?.parallel),
        column("MPI comm.", "efficiency/mpiCommunication", fraction, |it| it.efficiency?.mpi_communication),
        column("MPI balance", "efficiency/mpiLoadBalance", fraction, |it| it.efficiency?.mpi_load_balance),
        column("OpenMP", "efficiency/openmpParallel", fraction, |it| it.efficiency?.openmp_parallel),
        column("Offload", "efficiency/deviceOffload", fraction, |it| it.efficiency?.device_offload),
        column("GPU parallel", "efficiency/gpuParallel", fraction, |it| it.efficiency?.gpu_parallel),
    ];
    let longest = job.regions.iter().map(|region| region.elapsed_seconds).fold(f64::MIN_POSITIVE, f64::max);
    let shares = |region: &Region| {
        states::host(region.host.as_ref(), Some(region.elapsed_seconds * region.process_count as f64))
    };
    let describe = |region: &Region| {
        html! {
            th scope="row" { (escaped(&view::regions::name(region))) @if region.open { " " span.faint { "open" } } }
            td.wide { div style={ "width:" (format!("{:.1}%", 100.0 * region.elapsed_seconds / longest)) } {
                (bar(State::HOST, shares(region)))
            } }
        }
    };
    (!job.regions.is_empty()).then(|| {
        html! {
            (legend(State::HOST, job.regions.iter().map(shares)))
            (table("regions", &numbered(&job.regions), &["", "Length, and time by state"], describe, columns))
        }
    })
}
