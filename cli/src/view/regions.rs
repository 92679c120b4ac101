//! The regions of a report: a table of their host time, and one of the device work launched in them.

use gputally_api::fields::job_device::{COMPUTE, COPY, KERNELS, TO_DEVICE, TO_HOST, UNKNOWN};
use gputally_api::fields::{Efficiency, Shown, rows};
use gputally_proto::v1::{Job, JobDevice, Region};

use super::table::Column::{Optional, Text};
use super::table::Table;
use super::text::{INDENT, or_absent, paragraph};

const MAX_ROWS: usize = 40;

/// The longest regions, in the job's order.
fn shown(job: &Job) -> Vec<&Region> {
    let mut regions: Vec<_> = job.regions.iter().enumerate().collect();
    regions.sort_by(|(_, one), (_, other)| other.elapsed_seconds.total_cmp(&one.elapsed_seconds));
    regions.truncate(MAX_ROWS);
    regions.sort_by_key(|&(index, _)| index);
    regions.into_iter().map(|(_, region)| region).collect()
}

pub fn host(job: &Job) -> String {
    let (regions, mut table) = (shown(job), Table::new(INDENT, [Text("Region"), Optional("Open")]));
    for region in &regions {
        table.row([name(region), or_absent(region.open.then_some("open"), str::to_owned)]);
    }
    let table = table.fields(rows::REGION, regions.clone()).fields(rows::REGION_EFFICIENCY, regions);
    let left_out = job.regions.len().saturating_sub(MAX_ROWS);
    let note = || paragraph(INDENT, &format!("Shorter regions that only the JSON lists: {left_out}."));
    table.to_string() + &(left_out > 0).then(note).unwrap_or_default()
}

/// The regions that launched GPU work, each with its GPUs added up.
pub fn devices(job: &Job) -> String {
    let (mut regions, mut table) = (shown(job), Table::new(INDENT, [Text("Region")]));
    regions.retain(|region| region.devices.iter().any(may_have_worked));
    regions.iter().for_each(|region| table.row([name(region)]));
    let has_several_gpus = regions.iter().any(|region| region.devices.len() > 1);
    let balance = has_several_gpus.then_some(Efficiency::GPU_BALANCE);
    table
        .totals(
            &[KERNELS, COMPUTE, COPY, UNKNOWN, TO_DEVICE, TO_HOST],
            regions.iter().map(|region| &region.devices),
        )
        .fields(&[Efficiency::GPU.shown(Shown::Always)], regions.clone())
        .fields(balance.as_slice(), regions)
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
