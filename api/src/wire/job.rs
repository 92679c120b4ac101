//! Jobs.

use std::time::Duration;

use gputally_model::report::Job;
use gputally_model::{DeviceSums, Efficiency, Samples, Sums, Window, secrets};
use gputally_proto::v1 as pb;
use itertools::Itertools;

use super::device::device;
use super::scalar::timestamp;
use super::totals::totals;
use super::{Wire, accounting, allocation, process, region, unseen, verdict};

/// The timelines that a report includes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Timelines {
    /// No timeline.
    None,
    /// The job's.
    Job,
    /// The job's and each process's.
    Processes,
}

/// A job with a row for each process.
pub fn report(hostname: &str, found: &Job, window: Option<Duration>, wanted: Timelines) -> pb::Job {
    let rows = found.processes.iter().map(|one| {
        let timeline =
            if wanted == Timelines::Processes { process::timeline(found, one) } else { Vec::new() };
        pb::Process { timeline, ..process::without_threads(found, one) }
    });
    let kept = super::stacks::stacks(found.stacks.as_deref());
    let [calls, call_sites, kernels] = super::costs(&found.costs);
    super::with_fitted_advice(pb::Job {
        calls,
        call_sites,
        kernels,
        stacks: kept.stacks,
        stacks_time: kept.time,
        stacks_omitted_threads: kept.omitted_threads,
        processes: rows.sorted_by_key(|row| (row.rank.is_none(), row.rank)).collect(),
        verdict: Some(verdict::with_evidence(&found.verdict)),
        timeline: if wanted >= Timelines::Job { timeline(found) } else { Vec::new() },
        regions: region::with_processes(found),
        ..job(hostname, found, window)
    })
}

/// A job without its processes, regions, costs, stacks and timelines.
pub fn job(hostname: &str, job: &Job, window: Option<Duration>) -> pb::Job {
    let measured = job.timeline.span().is_some();
    let windowed = window.map(|window| job.timeline.window(window, job.ended.is_none()));
    let (sums, samples, elapsed) = match &windowed {
        Some(Window { sums, samples, length, .. }) => {
            let elapsed = if sums.elapsed.is_zero() { job.elapsed.min(*length) } else { sums.elapsed };
            (sums, &samples[..], elapsed)
        }
        None => (&job.sums, job.timeline.samples(), job.elapsed),
    };
    let state = if job.ended.is_some() { pb::JobState::Ended } else { pb::JobState::Running };
    let running = job.processes.iter().filter(|process| process.ended.is_none()).count();
    let steps = job.processes.iter().filter_map(|process| process.step.name.as_deref());
    super::with_fitted_advice(pb::Job {
        id: job.id.to_string(),
        hostname: hostname.to_owned(),
        uid: job.uid,
        // The history may have commands that were stored unmasked.
        command: secrets::mask(job.command_line.as_ref().unwrap_or(&job.command)),
        state: state.into(),
        start_time: Some(timestamp(job.started)),
        end_time: job.ended.map(timestamp),
        elapsed_seconds: elapsed.as_secs_f64(),
        suspended_seconds: job.suspended.as_secs_f64(),
        window_seconds: window.map(|window| window.as_secs_f64()),
        host: (measured && (window.is_none() || !sums.elapsed.is_zero()))
            .then(|| accounting::host(&sums.host)),
        mpi: accounting::mpi(&sums.mpi),
        efficiency: Efficiency::of(sums).encode(),
        devices: devices(job, sums, samples),
        totals: measured.then(|| totals(&job.totals)),
        local_ranks: job.local_ranks,
        total_ranks: job.total_ranks,
        process_count: job.unlisted_processes.saturating_add(job.processes.len() as u64),
        running_process_count: running.try_into().unwrap_or(u32::MAX),
        processes: Vec::new(),
        unseen: job.gaps.iter().map(unseen::unseen).collect(),
        regions: Vec::new(),
        region_count: job.regions.len().try_into().unwrap_or(u32::MAX),
        timeline: Vec::new(),
        verdict: Some(verdict::verdict(&job.verdict)),
        allocation: job.allocation.as_ref().map(allocation::allocation),
        total_nodes: job.nodes,
        resources: Some(allocation::resources(job.resources)),
        alias: job.alias.as_deref().map(str::to_owned),
        labels: job.labels.clone(),
        steps: steps.unique().map(str::to_owned).collect(),
        nodes: Vec::new(),
        stacks: Vec::new(),
        stacks_time: None,
        stacks_omitted_threads: 0,
        calls: Vec::new(),
        call_sites: Vec::new(),
        kernels: Vec::new(),
    })
}

fn timeline(job: &Job) -> Vec<pb::Slice> {
    let slice = |Window { age, length, sums, samples, .. }| pb::Slice {
        start_time: job.updated.checked_sub(age).map(timestamp),
        seconds: length.as_secs_f64(),
        host: (!sums.elapsed.is_zero()).then(|| accounting::host(&sums.host)),
        efficiency: Efficiency::of(&sums).encode(),
        devices: devices(job, &sums, &samples),
    };
    job.timeline.slices().map(slice).collect()
}

/// The job's devices over a window or slice, without those that the job got later.
fn devices(job: &Job, sums: &Sums, samples: &[Samples]) -> Vec<pb::JobDevice> {
    let rows = job.devices.iter().zip(&sums.devices).zip(samples);
    let row = |((used, sums), samples): ((_, &DeviceSums), &Samples)| pb::JobDevice {
        sampled_utilization: samples.utilization().filter(|_| sums.counts.is_none()),
        estimated_energy_joules: samples.energy_microjoules.map(|energy| energy as f64 / 1e6),
        ..device(used, sums)
    };
    rows.map(row).collect()
}
