//! A job's report: heading, efficiency tree, ranks, devices, regions and what was not seen.

use gputally_proto::v1::{Job, JobDevice};

use super::table::Column::{Figure, Optional, Text};
use super::table::Table;
use super::text::{
    ABSENT, WIDTH, bytes, counted, energy, escaped, number, or_absent, paragraph, percent, seconds, shortened,
};
use super::timeline::timeline;
use super::verdict::verdict;
use super::{allocation, jobs, nodes, process_state, regions, tree};

const INDENT: &str = "  ";

pub fn report(job: &Job) -> String {
    let job = &*nodes::with_placed_devices(job);
    let whole = if job.window_seconds.is_some() { ", over the whole job" } else { "" };
    let sections = [
        ("Verdict".to_owned(), verdict(job)),
        ("Efficiency".to_owned(), tree::tree(job)),
        ("Nodes".to_owned(), nodes::nodes(job)),
        (format!("{}{whole}", if job.local_ranks > 0 { "Ranks" } else { "Processes" }), processes(job)),
        ("Allocation".to_owned(), allocation::devices(job)),
        ("Device time".to_owned(), device_time(&job.devices)),
        ("Device data".to_owned(), device_data(&job.devices)),
        (format!("Regions{whole}"), regions::host(job)),
        (format!("Device work launched in regions{whole}"), regions::devices(job)),
        ("Timeline".to_owned(), timeline(job)),
        ("Not seen".to_owned(), job.unseen.iter().map(|gap| paragraph("  - ", &gap.description)).collect()),
    ];
    let filled = sections.into_iter().filter(|(_, body)| !body.is_empty());
    heading(job) + &filled.map(|(title, body)| format!("\n{title}\n{body}")).collect::<String>()
}

fn heading(job: &Job) -> String {
    let title = paragraph("", &format!("gputally: job {} on {} ({})", job.id, job.hostname, outline(job)));
    let command = shortened(&escaped(&job.command), WIDTH - INDENT.len());
    title
        + &if command.is_empty() { command } else { format!("{INDENT}{command}\n") }
        + &allocation::facts(job)
}

/// Its state, its length and its size.
pub fn outline(job: &Job) -> String {
    let span = seconds(job.elapsed_seconds);
    let facts = [
        Some(jobs::state(job).to_owned()),
        Some(match (job.host, job.window_seconds) {
            (None, _) => format!("{span} elapsed"),
            (Some(_), None) => format!("{span} measured"),
            (Some(_), Some(_)) => format!("its last {span}"),
        }),
        Some(match job.local_ranks {
            0 => counted(job.process_count, "process", "processes"),
            ranks => counted(ranks.into(), "rank", "ranks"),
        })
        .filter(|_| job.process_count > 0),
        (!job.devices.is_empty()).then(|| counted(job.devices.len() as u64, "device", "devices")),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn processes(job: &Job) -> String {
    if job.processes.is_empty() {
        return String::new();
    }
    let mut table = Table::new(
        INDENT,
        [
            Optional("RANK"),
            Optional("NODE"),
            Figure("PID"),
            Text("COMMAND"),
            Text("STATE"),
            Figure("ELAPSED"),
            Figure("USEFUL"),
            Optional("MPI"),
            Optional("MPI IDLE"),
            Optional("MPI CALLS"),
            Optional("OPENMP"),
            Optional("GPU API"),
            Optional("GPU CALLS"),
        ],
    );
    for (_, process) in super::measured_processes(job) {
        let mpi = process.host.filter(|host| process.mpi.is_some() || host.mpi_calls > 0);
        let openmp = process.host.filter(|host| host.openmp.is_some());
        let gpu = process.host.filter(|host| host.gpu_runtime_calls > Some(0));
        table.row([
            or_absent(process.rank, number),
            or_absent(process.node.as_deref(), |node| shortened(node, 12)),
            number(process.pid),
            process.command.clone(),
            process_state(process).to_owned(),
            or_absent(process.elapsed_seconds, seconds),
            or_absent(process.host.and_then(|host| host.useful_seconds), seconds),
            or_absent(mpi, |host| seconds(host.mpi_seconds)),
            or_absent(mpi.and_then(|host| host.openmp), |openmp| seconds(openmp.waiting_for_mpi_seconds)),
            or_absent(mpi, |host| number(host.mpi_calls)),
            or_absent(openmp, |host| seconds(host.openmp_seconds)),
            or_absent(gpu.and_then(|host| host.gpu_runtime_seconds), seconds),
            or_absent(gpu.and_then(|host| host.gpu_runtime_calls), number),
        ]);
    }
    table.to_string() + &host_notes(job).map(|note| paragraph(INDENT, &note)).collect::<String>()
}

pub fn host_notes(job: &Job) -> impl Iterator<Item = String> {
    let totals = job.totals.unwrap_or_default();
    let list = |lead: &str, parts: &[(&str, Option<f64>)]| {
        let parts: Vec<_> =
            parts.iter().filter_map(|(name, time)| Some(format!("{name} {}", seconds((*time)?)))).collect();
        (!parts.is_empty()).then(|| format!("{lead}: {}.", parts.join(", ")))
    };
    let classes = [
        ("launch", totals.gpu_launch),
        ("copy", totals.gpu_copy),
        ("synchronise", totals.gpu_sync),
        ("memory", totals.gpu_memory),
        ("other", totals.gpu_other),
    ];
    let unlisted = job.process_count.saturating_sub(job.processes.len() as u64);
    [
        (unlisted > 0).then(|| format!("Earlier processes that count but are not listed: {unlisted}.")),
        list("GPU API, all threads", &classes.map(|(name, total)| (name, total.map(|total| total.seconds)))),
        list(
            "Outside the measured span",
            &[("start-up", totals.startup_seconds), ("shut-down", totals.shutdown_seconds)],
        ),
        totals.startup_lock.map(|lock| {
            let requests = counted(lock.calls, "request", "requests");
            format!("Waiting for the GPU start-up lock: {} in {requests}.", seconds(lock.seconds))
        }),
        totals
            .peak_pinned_bytes
            .filter(|&peak| peak > 0)
            .map(|peak| format!("Pinned host memory: {} at most.", bytes(peak as f64))),
        totals.mpi_device_buffer_calls.map(|calls| format!("MPI calls on device buffers: {calls}.")),
    ]
    .into_iter()
    .flatten()
}

fn device_time(devices: &[JobDevice]) -> String {
    if devices.is_empty() {
        return String::new();
    }
    let mut table = Table::new(
        INDENT,
        [
            Text("DEVICE"),
            Figure("KERNELS"),
            Figure("COMPUTE"),
            Optional("COLLECTIVE"),
            Figure("COPY"),
            Figure("IDLE"),
            Optional("UNKNOWN"),
            Optional("SAMPLED BUSY"),
        ],
    );
    for device in devices {
        table.row([
            device.device_id.clone(),
            or_absent(device.kernels, number),
            or_absent(device.kernel_seconds, seconds),
            seconds_if_any(devices, device, |device| device.collective_seconds),
            or_absent(device.copy_seconds, seconds),
            or_absent(device.idle_seconds, seconds),
            seconds_if_any(devices, device, |device| device.unknown_seconds),
            or_absent(device.sampled_utilization, percent),
        ]);
    }
    table.to_string()
}

fn device_data(devices: &[JobDevice]) -> String {
    let mut table = Table::new(
        INDENT,
        [
            Text("DEVICE"),
            Figure("TO DEVICE"),
            Figure("TO HOST"),
            Figure("ON DEVICES"),
            Optional("PEAK MEMORY"),
            Optional("EST. ENERGY"),
        ],
    );
    let size = |count: Option<u64>| or_absent(count, |count| bytes(count as f64));
    for device in devices {
        table.row([
            device.device_id.clone(),
            size(device.host_to_device_bytes),
            size(device.device_to_host_bytes),
            size(device.device_to_device_bytes),
            size(device.peak_memory_bytes),
            or_absent(device.estimated_energy_joules, energy),
        ]);
        let details = [
            ("peer to peer", device.peer_to_peer_bytes),
            ("synchronous", device.copy_split.map(|split| split.synchronous_bytes)),
            ("asynchronous", device.copy_split.map(|split| split.asynchronous_bytes)),
            ("pageable", device.copy_split.map(|split| split.pageable_bytes)),
            ("pinned", device.copy_split.map(|split| split.pinned_bytes)),
            ("managed", device.copy_split.map(|split| split.managed_bytes)),
            ("migrated in", device.migrated_to_device_bytes),
            ("migrated out", device.migrated_to_host_bytes),
        ];
        let details = details.into_iter().filter(|&(_, count)| count > Some(0));
        let details: Vec<_> = details.map(|(name, count)| format!("{name} {}", size(count))).collect();
        if !details.is_empty() {
            table.note(details.join(", "));
        }
    }
    if table.has_figures() { table.to_string() } else { String::new() }
}

/// A cell of a column that is worth showing only if it is above zero for some device.
fn seconds_if_any(all: &[JobDevice], device: &JobDevice, figure: fn(&JobDevice) -> Option<f64>) -> String {
    if all.iter().any(|device| figure(device) > Some(0.0)) {
        or_absent(figure(device), seconds)
    } else {
        ABSENT.to_owned()
    }
}
