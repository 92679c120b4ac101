//! What counts in a user's share of the daemon's memory.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use gputally_abi::layout::{Extent, Part, REGION_SETS};
use gputally_model::report::ProcessEnd;

use super::context::TestNode;
use super::fuzz::{extent, put, segment};
use super::job_table::JobTable;
use super::memory::MemoryShares;
use super::process_exit::ProcessExit;
use crate::jobs::Resolver;
use crate::segments::{Registry, admit_own};

fn set_marks(file: &File, mark: u64) {
    for part in [Part::Slots, Part::Devices, Part::Regions, Part::RegionSets, Part::SetWork] {
        put(file, extent(part) + offset_of!(Extent, claimed), &[mark]);
    }
}

fn allocated(file: &File) -> usize {
    usize::try_from(file.metadata().unwrap().blocks()).unwrap() * 512
}

/// What a new job of this process's user may take.
fn room(memory: &mut MemoryShares) -> usize {
    memory.room(rustix::process::geteuid().as_raw())
}

/// Reads the segment once with false marks, and ends its process and job after it has taken them back.
fn read_false_marks(registry: &Registry, file: &File) -> JobTable {
    let mut job_table = JobTable::default();
    job_table.resolver = Some(Resolver::Node(Default::default()));
    job_table.memory.lingering = registry.lingering.clone();
    let node = TestNode::new();
    let poll = node.poll();
    let process = job_table.admit(admit_own(registry, file).unwrap(), &poll).unwrap().number();
    set_marks(file, u64::MAX);
    job_table.update(&poll);
    set_marks(file, 1);
    job_table.end(process, ProcessExit { cause: ProcessEnd::Killed, just_now: true }, &poll);
    job_table.update(&poll);
    job_table.memory.recount(std::iter::empty());
    job_table
}

#[test]
fn pages_that_the_daemon_allocated_count_until_the_segment_is_freed() {
    let (registry, file, whole) = (Registry::new().unwrap(), segment(), room(&mut MemoryShares::default()));
    registry.lingering.start();
    let before = allocated(&file);
    let mut job_table = read_false_marks(&registry, &file);
    let paid = allocated(&file) - before;
    assert!(paid > 1 << 20 && whole - room(&mut job_table.memory) >= paid, "{paid}");
    drop(file);
    // Another test's child holds this process's descriptors until its `exec`.
    let began = Instant::now();
    while room(&mut job_table.memory) < whole {
        assert!(began.elapsed() < Duration::from_secs(60), "the freed segment still counts");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_segment_that_is_not_watched_takes_nothing_from_its_user() {
    let mut job_table = read_false_marks(&Registry::new().unwrap(), &segment());
    assert_eq!(room(&mut job_table.memory), room(&mut MemoryShares::default()));
}

#[test]
fn a_set_of_regions_beyond_the_mark_is_not_read() {
    let file = segment();
    let [sets, size, _] = Part::RegionSets.shape(0);
    put(&file, sets + size, &[0b100]);
    let segment = admit_own(&Registry::new().unwrap(), &file).unwrap().segment;
    let before = allocated(&file);
    assert!((0..REGION_SETS).flat_map(|set| segment.set_members(set)).eq([2]));
    assert!(allocated(&file) - before <= segment.mapped_bytes());
}

#[test]
fn ended_jobs_count_until_they_are_written() {
    let mut memory = MemoryShares::default();
    let whole = room(&mut memory);
    memory.unwritten_jobs = vec![(rustix::process::geteuid().as_raw(), 1000)];
    for expected in [whole - 1000, whole] {
        memory.recount(std::iter::empty());
        assert_eq!(room(&mut memory), expected);
    }
}
