//! Regions.

use gputally_model::report::{Job, JobDevice, Process, Region};
use gputally_model::{Efficiency, MpiSums, RegionTime};
use gputally_proto::v1 as pb;

use super::device::device;
use super::{Wire, accounting};

/// Keeps an answer well under the 4 MiB that clients take by default.
const MAX_ROWS: usize = 8192;

/// A job's regions, without their processes.
pub fn regions(job: &Job) -> Vec<pb::Region> {
    job.regions.iter().map(|one| region(job, one)).collect()
}

/// A job's regions, with a row for each process in as many regions as [`MAX_ROWS`] allows.
pub(super) fn with_processes(job: &Job) -> Vec<pb::Region> {
    let mut times = vec![Vec::new(); job.regions.len()];
    for process in &job.processes {
        for (index, time) in &process.regions {
            times.get_mut(*index).into_iter().for_each(|rows| rows.push((process, time)));
        }
    }
    let (mut regions, mut rows_left) = (regions(job), MAX_ROWS);
    for (region, mut times) in regions.iter_mut().zip(times) {
        let Some(left) = rows_left.checked_sub(times.len()) else { break };
        rows_left = left;
        times.sort_by_key(|(process, _)| (process.rank.is_none(), process.rank));
        region.processes = times.into_iter().map(|(process, time)| row(process, time)).collect();
    }
    regions
}

fn region(job: &Job, Region { name, totals }: &Region) -> pb::Region {
    let devices = totals.devices.iter().zip(&totals.sums.devices).filter_map(|(index, sums)| {
        let used = job.devices.get(index.0)?.clone();
        Some(device(&JobDevice { peak_memory_bytes: None, ..used }, sums))
    });
    pb::Region {
        name: name.to_string(),
        entries: totals.entries,
        open: totals.open,
        process_count: totals.processes,
        local_ranks: totals.ranks,
        elapsed_seconds: totals.sums.elapsed.as_secs_f64(),
        host: Some(accounting::host(&totals.sums.host)),
        mpi: accounting::mpi(&totals.sums.mpi),
        efficiency: Efficiency::of(&totals.sums).encode(),
        devices: devices.collect(),
        processes: Vec::new(),
        spread: totals.spread.filter(|spread| spread.processes == totals.processes).encode(),
    }
}

fn row(process: &Process, time: &RegionTime) -> pb::RegionProcess {
    let mut mpi = MpiSums::default();
    if time.rank {
        mpi.add(time.lanes.main);
    }
    pb::RegionProcess {
        pid: process.pid,
        rank: process.rank,
        entries: time.entries,
        open: time.open,
        elapsed_seconds: time.elapsed().as_secs_f64(),
        host: Some(accounting::host(&time.lanes.host)),
        mpi: accounting::mpi(&mpi),
    }
}
