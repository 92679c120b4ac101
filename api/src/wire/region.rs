//! Regions.

use gputally_model::report::{Job, JobDevice, Process, Region};
use gputally_model::{Efficiency, MpiSums, RegionTime};
use gputally_proto::v1 as pb;

use super::accounting;
use super::job::device;

/// Keeps an answer well under the 4 MiB that clients take by default.
const MOST_ROWS: usize = 8192;

/// A job's regions, without their processes.
pub fn regions(job: &Job) -> Vec<pb::Region> {
    job.regions.iter().map(|one| region(job, one)).collect()
}

/// A job's regions, of which the first have a row for each process.
pub(super) fn with_processes(job: &Job) -> Vec<pb::Region> {
    let mut stays = vec![Vec::new(); job.regions.len()];
    for process in &job.processes {
        for (index, stay) in &process.regions {
            stays.get_mut(*index).into_iter().for_each(|rows| rows.push((process, stay)));
        }
    }
    let (mut regions, mut room) = (regions(job), MOST_ROWS);
    for (region, mut stays) in regions.iter_mut().zip(stays) {
        let Some(left) = room.checked_sub(stays.len()) else { break };
        room = left;
        stays.sort_by_key(|(process, _)| (process.rank.is_none(), process.rank));
        region.processes = stays.into_iter().map(|(process, stay)| row(process, stay)).collect();
    }
    regions
}

fn region(job: &Job, Region { name, totals }: &Region) -> pb::Region {
    let devices = totals.devices.iter().zip(&totals.sums.devices).filter_map(|(index, sums)| {
        let used = job.devices.get(index.0)?.clone();
        Some(device((&JobDevice { peak_memory_bytes: None, ..used }, sums)))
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
        efficiency: Some(accounting::efficiency(&Efficiency::of(&totals.sums))),
        devices: devices.collect(),
        processes: Vec::new(),
    }
}

fn row(process: &Process, stay: &RegionTime) -> pb::RegionProcess {
    let mut mpi = MpiSums::default();
    if stay.rank {
        mpi.add(stay.lanes.main);
    }
    pb::RegionProcess {
        pid: process.pid,
        rank: process.rank,
        entries: stay.entries,
        open: stay.open,
        elapsed_seconds: stay.elapsed().as_secs_f64(),
        host: Some(accounting::host(&stay.lanes.host)),
        mpi: accounting::mpi(&mpi),
    }
}
