//! The regions of a report: a table of their host time, and one of the device work launched in them.

use gputally_api::fields::job_device::{COMPUTE, COPY, KERNELS, TO_DEVICE, TO_HOST, UNKNOWN};
use gputally_api::fields::{Efficiency, Shown, rows};
use gputally_proto::v1::{Job, JobDevice, Region};
use itertools::Itertools;

use super::table::Column::{Optional, Text};
use super::table::Table;
use super::text::{ABSENT, INDENT, paragraph};

const MAX_ROWS: usize = 40;

/// The longest regions, in the job's order.
fn shown(job: &Job) -> impl Iterator<Item = &Region> + Clone {
    let longer =
        |one: &(_, &Region), other: &(_, &Region)| other.1.elapsed_seconds.total_cmp(&one.1.elapsed_seconds);
    let longest = job.regions.iter().enumerate().sorted_by(longer).take(MAX_ROWS);
    longest.sorted_by_key(|&(index, _)| index).map(|(_, region)| region)
}

pub fn host(job: &Job) -> String {
    let table = Table::new(INDENT, shown(job))
        .column(Text("Region"), name)
        .column(Optional("Open"), |region| if region.open { "open" } else { ABSENT })
        .fields(rows::REGION)
        .fields(rows::if_several(job, rows::REGION_SPREAD))
        .column(Optional("Slowest"), |region| super::costs::slowest(job, region.spread))
        .fields(rows::REGION_EFFICIENCY);
    let left_out = job.regions.len().saturating_sub(MAX_ROWS);
    let note = || paragraph(INDENT, &format!("Shorter regions that only the JSON lists: {left_out}."));
    table.to_string() + &(left_out > 0).then(note).unwrap_or_default()
}

/// The regions that launched GPU work, each with its GPUs added up.
pub fn devices(job: &Job) -> String {
    let regions = shown(job).filter(|region| region.devices.iter().any(may_have_worked));
    let balance = regions.clone().any(|region| region.devices.len() > 1).then_some(Efficiency::GPU_BALANCE);
    Table::new(INDENT, regions)
        .column(Text("Region"), name)
        .totals(&[KERNELS, COMPUTE, COPY, UNKNOWN, TO_DEVICE, TO_HOST], |region| &region.devices)
        .fields(&[Efficiency::GPU.shown(Shown::Always)])
        .fields(balance.as_slice())
        .to_string()
}

fn may_have_worked(device: &JobDevice) -> bool {
    let counts = [device.kernels, device.collective_kernels, device.copies, device.fills];
    counts.into_iter().any(|count| count != Some(0)) || device.unknown_seconds > Some(0.0)
}

/// A region's name, in quotes if it is empty or has space at either end.
pub fn name(Region { name, .. }: &Region) -> String {
    if name.is_empty() || name.trim() != name { format!("\"{name}\"") } else { name.clone() }
}
