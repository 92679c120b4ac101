//! Opens and closes a visit, for the thread that holds the right to write the region.

use super::RegionId;
use crate::process::Process;

#[inline(never)]
pub fn open(process: Process, region: RegionId, entries: u64) {
    let now = process.clock().ticks();
    region.entry(process).open(now, &process.segment.lanes(now), entries);
}

#[inline(never)]
pub fn close(process: Process, region: RegionId) {
    let now = process.clock().ticks();
    region.entry(process).close(now, &process.segment.lanes(now));
}
