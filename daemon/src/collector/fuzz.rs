//! Fuzzes all that reads a segment, from its admission to its job's report and checkpoint.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

use gputally_abi::codes::{ClockKind, Level, Work};
use gputally_abi::costs::{self, COSTS_PART, costs_shape};
use gputally_abi::layout::{
    Extent, Header, Interval, MAGIC, MIN_RECORDS, Part, RING_OFFSET, Record, Slot, VERSION, segment_size,
};
use gputally_abi::mpi::{self, Head, Phase, Tables};
use gputally_abi::mpi::{MPI_PART, mpi_shape};
use gputally_abi::nccl::{self, NCCL_PART, nccl_shape};
use gputally_model::report::ProcessEnd;
use rustix::fs::{MemfdFlags, SealFlags};
use serde_json::Value;

use super::context::TestNode;
use super::job_table::JobTable;
use super::process_exit::ProcessExit;
use crate::history::Restored;
use crate::os::Clock;
use crate::segments::{MpiReading, Registry, Segment, admit_own};
use crate::snapshot::{Node, Snapshot};
use crate::{jobs, server};

/// One step of a job: what to do, to which word, and a value.
const STEP: usize = 4;
const MPI_TABLES: usize = segment_size(MIN_RECORDS);
const NCCL_TABLES: usize = nccl_shape(MIN_RECORDS)[0];
const COST_TABLES: usize = costs_shape(MIN_RECORDS)[0];

pub(super) fn put(file: &File, offset: usize, words: &[u64]) {
    file.write_all_at(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>(), offset as u64)
        .unwrap();
}

pub(super) fn extent(part: Part) -> usize {
    offset_of!(Header, parts) + part as usize * size_of::<Extent>()
}

/// A valid segment with two entries of each part in use.
pub(super) fn segment() -> File {
    let file = File::from(rustix::fs::memfd_create("fuzzed", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len((COST_TABLES + size_of::<costs::Tables>()) as u64).unwrap();
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).unwrap();
    put(
        &file,
        0,
        &[MAGIC, VERSION, ClockKind::Monotonic as u64, Level::Full as u64, std::process::id().into()],
    );
    for part in Part::ALL {
        let [offset, size, count] = part.shape(MIN_RECORDS).map(|value| value as u64);
        put(&file, extent(part), &[offset, size, count, if part == Part::Ring { 0 } else { 2 }]);
    }
    put(
        &file,
        offset_of!(Header, parts) + MPI_PART * size_of::<Extent>(),
        &mpi_shape(MIN_RECORDS).map(|it| it as u64),
    );
    start_mpi(&file);
    let [offset, size, count] = nccl_shape(MIN_RECORDS).map(|it| it as u64);
    put(&file, offset_of!(Header, parts) + NCCL_PART * size_of::<Extent>(), &[offset, size, count, 2]);
    // Rank 1 of 4 has entered three collectives.
    put(&file, NCCL_TABLES, &[nccl::communicator_flag::READY, 7, 4, 1, 3]);
    let shape = costs_shape(MIN_RECORDS).map(|it| it as u64);
    put(&file, offset_of!(Header, parts) + COSTS_PART * size_of::<Extent>(), &shape);
    // One call and one kernel, both named "MPI_Send".
    let name = u64::from_ne_bytes(*b"MPI_Send");
    put(&file, Part::Names.shape(0)[0] + size_of::<u64>(), &[name]);
    put(&file, COST_TABLES, &[1, 1, 1]);
    put(&file, COST_TABLES + COST_PLACES[1] + size_of::<costs::CallEntry>(), &[1 << 8, 1, 1, 1]);
    put(&file, COST_TABLES + COST_PLACES[2] + size_of::<costs::KernelEntry>(), &[8 << 32, 1, 1]);
    put(&file, COST_TABLES + offset_of!(costs::Tables, symbols), &[name]);
    file
}

/// Makes the segment that of a rank of four, whose first thread waits for a receive.
fn start_mpi(file: &File) {
    let put = |offset, words: &[u64]| put(file, MPI_TABLES + offset, words);
    let (envelope, handle) = (mpi::Envelope::new(mpi::WORLD, Some(1), Some(5)), 9);
    let receive = mpi::Operation::new(mpi::Kind::Receive, 1, envelope).numbered(1);
    put(offset_of!(Head, phase), &[Phase::Running as u64]);
    put(offset_of!(Head, complete_request), &[0, 1]);
    put(offset_of!(Head, communicators), &[3, 2, 16]);
    let world = offset_of!(Tables, communicators) + mpi::WORLD * size_of::<mpi::Communicator>();
    put(world, &[mpi::communicator_flag::READY, 4, 0, 7, 0, 1]);
    put(offset_of!(Tables, pool), &[mpi::Run { first: 0, count: 4, stride: 1 }.encode(), handle, 0]);
    put(offset_of!(Tables, waiters), &[mpi::Status::WaitsForAll as u64]);
    put(offset_of!(Tables, waiters) + offset_of!(mpi::Waiter, requests), &[1, 2]);
    put(offset_of!(Tables, waiters) + offset_of!(mpi::Waiter, thread), &[1]);
    put(offset_of!(Tables, channels.entries), &[envelope.0, 0, 1]);
    put(
        offset_of!(Tables, requests.entries),
        &[mpi::request_key(handle, false) | 1, envelope.0, receive.details],
    );
    self::put(file, Part::Slots.shape(0)[0] + offset_of!(Slot, owner), &[1]);
}

/// Where the words of each MPI table start that `start_mpi` has put to use.
const MPI_PLACES: [usize; 6] = [
    offset_of!(Tables, head),
    offset_of!(Tables, communicators) + size_of::<mpi::Communicator>(),
    offset_of!(Tables, waiters),
    offset_of!(Tables, pool),
    offset_of!(Tables, channels),
    offset_of!(Tables, requests),
];

const COST_PLACES: [usize; 3] =
    [offset_of!(costs::Tables, head), offset_of!(costs::Tables, calls), offset_of!(costs::Tables, kernels)];

/// Whatever the tables hold, a reading refers only to what it lists.
fn assert_tables_sound(segment: &Segment) {
    segment.find_slots();
    let mut communicators = segment.nccl(0);
    gputally_model::nccl_state::prune(communicators.iter_mut());
    assert!(communicators.iter().all(|it| it.waited_past.max(it.recent.len() as u64) <= it.entered));
    let _ = (segment.last_mpi_call(), segment.declared_exit());
    let Ok(MpiReading { state, threads, .. }) = segment.mpi() else { return };
    assert!(state.rank < state.size);
    let mut awaited = threads.iter().flat_map(|thread| &thread.awaited.operations);
    assert!(awaited.all(|&index| (index as usize) < state.operations.len()));
    for communicator in &state.communicators {
        for run in &communicator.members {
            assert!(run.stride >= 1 && run.first + (run.count - 1) * run.stride < state.size, "{run:?}");
        }
    }
    let recent = state.communicators.iter().flat_map(|communicator| &communicator.recent);
    assert!(state.operations.iter().chain(recent).all(|it| it.peer.is_none_or(|peer| peer < state.size)));
    assert!(state.channels.iter().all(|channel| channel.peer < state.size));
}

/// Codes and flags, times near `now`, and numbers that overflow sums.
fn value(kind: u8, byte: u8, now: u64) -> u64 {
    let byte = u64::from(byte);
    match kind % 8 {
        0 | 1 => byte % 16,
        2 => byte,
        3 => byte << 32 | byte >> 4,
        4 => now.saturating_sub(byte * 1_000_000),
        5 => byte * 1_000_000,
        6 => u64::MAX - byte,
        _ => 1 << (byte % 64),
    }
}

/// Does what the steps say, and gives the number of records in the ring.
fn scribble(file: &File, steps: &[[u8; STEP]], mut records: u64, now: u64) -> u64 {
    for &[what, word, kind, byte] in steps {
        let value = value(kind, byte, now);
        match Part::ALL.get(usize::from(what % 15)) {
            Some(Part::Ring) => {
                let work = Work::ALL[usize::from(word) % Work::ALL.len()];
                let (device, regions) = (u16::from(word >> 7), u16::from(word >> 5 & 3));
                let end = value.wrapping_add(u64::from(kind) << 14);
                let place = usize::try_from(records).unwrap() % MIN_RECORDS * size_of::<Record>();
                put(
                    file,
                    RING_OFFSET + place,
                    &Interval { device, work, regions, start: value, end }.encode(records),
                );
                records += 1;
                put(file, extent(Part::Ring) + offset_of!(Extent, claimed), &[records]);
            }
            Some(part) => {
                let [offset, size, _] = part.shape(MIN_RECORDS);
                put(file, offset + usize::from(word) * 8 % (2 * size.max(64)), &[value]);
            }
            None if what % 15 == 14 => {
                let table = COST_PLACES[usize::from(word) % COST_PLACES.len()];
                put(file, COST_TABLES + table + usize::from(word) / COST_PLACES.len() % 16 * 8, &[value]);
            }
            None if what % 15 == 13 => {
                let table = if word < 128 { 0 } else { offset_of!(nccl::Tables, recent) };
                put(file, NCCL_TABLES + table + usize::from(word) % 32 * 8, &[value]);
            }
            None if what % 15 >= 10 => {
                let table = MPI_PLACES[usize::from(word) % MPI_PLACES.len()];
                put(file, MPI_TABLES + table + usize::from(word) / MPI_PLACES.len() % 22 * 8, &[value]);
            }
            None => put(file, (usize::from(word) + usize::from(what / 128) * 256) * 8, &[value]),
        }
    }
    records
}

fn assert_sound(name: &str, value: &Value) {
    match value {
        Value::Object(fields) if name == "efficiency" => fields.values().for_each(|share| {
            assert!(share.as_f64().is_some_and(|share| (0.0..=1.0).contains(&share)), "{value}");
        }),
        Value::Object(fields) => fields.iter().for_each(|(name, value)| assert_sound(name, value)),
        Value::Array(items) => items.iter().for_each(|item| assert_sound(name, item)),
        _ if name.ends_with("econds") => {
            assert!(value.as_f64().is_some_and(|it| it >= 0.0), "{name}: {value}")
        }
        _ => {}
    }
}

#[test]
fn the_fuzzers_seed_reaches_a_wait_a_call_and_a_kernel() {
    let registry = Registry::new().unwrap();
    let segment = admit_own(&registry, &segment()).unwrap().segment;
    segment.find_slots();
    let (reading, clock) = (segment.mpi().unwrap(), Clock::new());
    let calls = segment.call_costs(&segment.scale(&clock), clock.now()).unwrap();
    assert_eq!([&*calls[1].name, &*segment.kernel_costs().unwrap()[0].0], ["MPI_Send"; 2]);
    assert_eq!(
        (reading.threads[0].awaited.operations.len(), reading.state.operations[0].number),
        (1, Some(1))
    );
}

#[test]
fn fuzz_segments() {
    let registry = Arc::new(Registry::new().unwrap());
    let node = Arc::new(Node { hostname: String::new(), started: SystemTime::now() });
    gputally_fuzz::explore(400, |input| {
        let (file, mut inputs, mut records) = (segment(), TestNode::new(), 0);
        let mut job_table = JobTable::default();
        job_table.resolver = Some(jobs::Resolver::Node(Arc::default()));
        let (mut process_number, mut turns) =
            (None, input.as_chunks().0.split(|step| step[0] >= 250).take(8).peekable());
        while let Some(steps) = turns.next() {
            records = scribble(&file, steps, records, inputs.clock.now().0);
            inputs.clock.refine(false);
            let poll = inputs.poll();
            admit_own(&Registry::new().unwrap(), &file)
                .inspect(|admitted| assert_tables_sound(&admitted.segment));
            if let Some(admitted) = admit_own(&registry, &file) {
                process_number = job_table.admit(admitted, &poll).map(|process| process.number());
            }
            job_table.quick_poll(&inputs.clock);
            if let Some(process_number) =
                process_number.filter(|_| turns.peek().is_none() && input.len() % 2 == 0)
            {
                job_table.end(
                    process_number,
                    ProcessExit { cause: ProcessEnd::Killed, just_now: true },
                    &poll,
                );
            }
            let snapshot = Snapshot { jobs: job_table.update(&poll), ..Snapshot::empty(Arc::clone(&node)) };
            assert_sound("", &serde_json::to_value(server::report(&snapshot)).unwrap());

            if let Some(job) = snapshot.jobs.first().filter(|_| turns.peek().is_none()) {
                let jobs = Vec::from_iter(job_table.checkpoint(job, &inputs.clock));
                let mut next = JobTable::default();
                next.restore(Restored { jobs, ..Restored::default() }, &mut inputs.clock);
                assert_eq!(next.jobs().count(), 1, "the checkpoint cannot be read back");
            }
        }
    });
}
