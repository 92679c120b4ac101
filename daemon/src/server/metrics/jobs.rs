//! The running jobs' series. No label names a process, so a job has as many with one as with a thousand.

use std::collections::HashMap;
use std::time::Duration;

use gputally_api::wire;
use gputally_model::HostShares;
use gputally_model::report::Job;
use gputally_proto::v1 as pb;

use super::page::{Page, Subject, all, epoch_seconds, flag, word};
use crate::snapshot::Snapshot;

/// Any user can start jobs, and name devices that only a runtime knows.
const MOST_JOBS: usize = 256;
const MOST_UNLISTED_DEVICES: usize = 8;
const LONGEST_COMMAND: usize = 64;
/// Ratios are given for a recent stretch, since the sums behind them can be revised downwards.
const RECENT: Duration = Duration::from_secs(60);

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let mut node = page.node();
    let running = by_precedence(snapshot);
    for kind in all::<pb::VerdictKind>() {
        let count = running.iter().filter(|job| wire::verdict_kind(job.verdict.verdict.kind) == kind).count();
        node.with("verdict", verdict_word(kind)).put("gputally_jobs", "Running jobs.", count as f64);
    }
    let left_out = running.len().saturating_sub(MOST_JOBS);
    node.put(
        "gputally_jobs_left_out",
        "Running jobs beyond the limit, which have no series.",
        left_out as f64,
    );

    for job in running.into_iter().take(MOST_JOBS) {
        let (whole, recent) = (
            wire::job(&snapshot.node.hostname, job, None),
            wire::job(&snapshot.node.hostname, job, Some(RECENT)),
        );
        let mut series = node.with("job_id", &whole.id);
        summary(&mut series, &whole);
        efficiencies(&mut series.with("span", "job"), whole.efficiency.unwrap_or_default());
        efficiencies(&mut series.with("span", "minute"), recent.efficiency.unwrap_or_default());
        host(&mut series, job);
        drops(&mut series, &whole);

        let mut unlisted = 0;
        for (index, (own, totals)) in job.devices.iter().zip(&whole.devices).enumerate() {
            let id = &own.device.id;
            let is_listed = snapshot.inventory.card(id).is_some();
            unlisted += usize::from(!is_listed);
            if is_listed || unlisted <= MOST_UNLISTED_DEVICES {
                let mut series = series.with("device", id.as_str());
                series.put(
                    "gputally_job_device_held",
                    "1 if the job holds the device now.",
                    flag(job.holds(id)),
                );
                series.put(
                    "gputally_job_device_idle",
                    "1 if the job is known to have left the device idle for verdicts.idle_after.",
                    job.verdict.verdict.idle_devices.contains(id).then_some(1.0),
                );
                device(&mut series, totals, recent.devices.get(index));
            }
        }
    }
}

/// Jobs with devices on root's word, then those with any, and among equals each user's oldest in turn.
fn by_precedence(snapshot: &Snapshot) -> Vec<&Job> {
    let mut turns = HashMap::<_, usize>::new();
    let running = snapshot.jobs.iter().filter(|job| job.ended.is_none()).map(|job| {
        let is_given = job.allocation.as_ref().is_some_and(|allocation| !allocation.reserved.is_empty());
        let class = (!is_given, job.devices.is_empty());
        let turn = turns.entry((class, job.uid)).or_default();
        *turn += 1;
        ((class, *turn), &**job)
    });
    let mut ranked: Vec<_> = running.collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, job)| job).collect()
}

fn verdict_word(kind: pb::VerdictKind) -> String {
    word(kind.as_str_name(), "VERDICT_KIND_")
}

fn summary(series: &mut Subject, job: &pb::Job) {
    series
        .with("uid", job.uid.to_string())
        .with("command", job.command.chars().take(LONGEST_COMMAND).collect::<String>())
        .put("gputally_job_info", "Whose the job is, and what it runs.", 1.0);
    if let Some(verdict) = &job.verdict {
        series.with("verdict", verdict_word(verdict.kind())).put(
            "gputally_job_verdict",
            "The job's verdict.",
            1.0,
        );
        series.put(
            "gputally_job_verdict_start_time_seconds",
            "Since when the verdict has been of its kind.",
            epoch_seconds(verdict.since),
        );
    }
    let resources = job.resources.unwrap_or_default();
    #[rustfmt::skip]
    let figures = [
        ("gputally_job_start_time_seconds", "When it was first seen at work.", epoch_seconds(job.start_time)),
        ("gputally_job_processes", "Its running processes that are known.", Some(job.running_process_count.into())),
        ("gputally_job_ranks", "The MPI ranks seen on this node.", job.mpi.map(|_| job.local_ranks.into())),
        ("gputally_job_cpu_seconds_total", "Its user and system time.", resources.cpu_seconds),
        ("gputally_job_memory_bytes", "Its host memory.", resources.memory_bytes.map(|bytes| bytes as f64)),
    ];
    for (name, help, value) in figures {
        series.put(name, help, value);
    }
}

fn efficiencies(series: &mut Subject, ratios: pb::Efficiency) {
    for (kind, ratio) in [
        ("parallel", ratios.parallel),
        ("outside_mpi", ratios.outside_mpi),
        ("mpi_parallel", ratios.mpi_parallel),
        ("mpi_communication", ratios.mpi_communication),
        ("mpi_load_balance", ratios.mpi_load_balance),
        ("openmp_parallel", ratios.openmp_parallel),
        ("openmp_serialization", ratios.openmp_serialization),
        ("openmp_load_balance", ratios.openmp_load_balance),
        ("openmp_scheduling", ratios.openmp_scheduling),
        ("device_offload", ratios.device_offload),
        ("gpu_parallel", ratios.gpu_parallel),
        ("gpu_load_balance", ratios.gpu_load_balance),
        ("gpu_communication", ratios.gpu_communication),
        ("gpu_orchestration", ratios.gpu_orchestration),
        ("gpu_allocation_use", ratios.gpu_allocation_use),
    ] {
        series.with("kind", kind).put("gputally_job_efficiency_ratio", "An efficiency on this node.", ratio);
    }
}

fn host(series: &mut Subject, job: &Job) {
    let HostShares { useful, gpu_runtime, openmp, mpi } =
        job.timeline.window(RECENT, true).sums.host.shares();
    for (state, share) in [("useful", useful), ("mpi", mpi), ("openmp", openmp), ("gpu_runtime", gpu_runtime)]
    {
        series.with("state", state).put(
            "gputally_job_host_time_ratio",
            "The share of its lanes' time in a state, over the last minute.",
            share,
        );
    }
}

fn drops(series: &mut Subject, job: &pb::Job) {
    let Some(dropped) = job.totals.and_then(|totals| totals.dropped) else { return };
    for (what, count) in [
        ("threads", dropped.threads),
        ("devices", dropped.devices),
        ("records", dropped.records),
        ("intervals", dropped.intervals),
        ("command_times", dropped.command_times),
        ("pinned_allocations", dropped.pinned_allocations),
        ("regions", dropped.regions),
    ] {
        series.with("what", what).put("gputally_job_dropped_total", "What went unmeasured.", count as f64);
    }
}

fn device(series: &mut Subject, totals: &pb::JobDevice, recent: Option<&pb::JobDevice>) {
    let number = |count: Option<u64>| count.map(|count| count as f64);
    if let Some(time) = recent.and_then(|recent| recent.complete) {
        for (work, seconds) in [
            ("kernel", time.kernel_seconds),
            ("collective", time.collective_seconds),
            ("copy", time.copy_seconds),
        ] {
            series.with("work", work).put(
                "gputally_job_device_busy_ratio",
                "The share of the last minute's known time in which the job's work ran on the device.",
                seconds / time.seconds,
            );
        }
    }
    for (direction, bytes) in [
        ("host_to_device", totals.host_to_device_bytes),
        ("device_to_host", totals.device_to_host_bytes),
        ("device_to_device", totals.device_to_device_bytes),
    ] {
        let mut series = series.with("direction", direction);
        series.put("gputally_job_device_copied_bytes_total", "What the job has copied.", number(bytes));
    }
    #[rustfmt::skip]
    let figures = [
        ("gputally_job_device_kernels_total", "Its kernels, less collective ones.", number(totals.kernels)),
        ("gputally_job_device_peak_memory_bytes", "The most that it held.", number(totals.peak_memory_bytes)),
        ("gputally_job_device_energy_joules_total", "Its estimated share.", totals.estimated_energy_joules),
    ];
    for (name, help, value) in figures {
        series.put(name, help, value);
    }
}
