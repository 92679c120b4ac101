//! The sequence lock and the ring under loom, which tries every interleaving and reordering.

use std::convert::Infallible;

use loom::sync::Arc;
use loom::thread;

use crate::Word;
use crate::clock::Ticks;
use crate::codes::{State, Work};
use crate::layout::{Activity, Interval, Record, Slot};
use crate::read::Cursor;

const RECV: Activity = Activity::new(State::Mpi, 7);

fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    // A slot of loom's atomics is too large for its first thread's stack.
    let body = std::sync::Arc::new(body);
    builder.check(move || {
        let body = body.clone();
        thread::Builder::new().stack_size(1 << 17).spawn(move || body()).unwrap().join().unwrap();
    });
}

#[test]
fn a_call_is_never_counted_both_as_open_and_as_ended() {
    model(|| {
        let slot = Arc::new(Slot::default());
        let written = slot.clone();
        let writer = thread::spawn(move || {
            written.enter(RECV, Ticks(10));
            written.leave(|| Ticks(30), true);
            written.enter(RECV, Ticks(50));
        });
        let copy = slot.copy();
        let total = copy.totals_at(Ticks(100)).ticks[State::Mpi as usize];
        match copy.current {
            Some((RECV, Ticks(10))) => assert_eq!(total, 90),
            Some((RECV, Ticks(50))) => assert_eq!(total, 70),
            Some((Activity::USEFUL, Ticks(0 | 30))) | None => assert!(total == 0 || total == 20),
            torn => panic!("{torn:?}"),
        }
        writer.join().unwrap();
    });
}

fn interval(id: u16) -> Interval {
    Interval { device: id, work: Work::Kernel, regions: 0, start: u64::from(id), end: u64::from(id) + 100 }
}

#[derive(Default)]
struct Ring {
    claimed: Word,
    records: [Record; 2],
}

impl Ring {
    fn drain(&self, cursor: &mut Cursor, seen: &mut Vec<Interval>) {
        let fetch = |index: usize, bytes: &mut [u8]| {
            let words = self.records[index..].iter().flat_map(|record| &record.0);
            for (chunk, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
                *chunk = word.peek().to_ne_bytes();
            }
            Ok::<_, Infallible>(())
        };
        cursor.drain(self.claimed.get(), 2, &mut [[0; 32]; 2], fetch, |found| seen.push(found)).unwrap();
    }
}

/// Has each writer push its IDs beside one reading, reads the rest, and gives the number missed.
fn race(writers: &[&'static [u16]], read_meanwhile: bool) -> u64 {
    let ring = Arc::new(Ring::default());
    let spawn = |&ids: &&'static [u16]| {
        let ring = ring.clone();
        thread::spawn(move || ids.iter().for_each(|&id| interval(id).push(&ring.claimed, &ring.records)))
    };
    let threads: Vec<_> = writers.iter().map(spawn).collect();
    let (mut cursor, mut seen) = (Cursor::default(), Vec::new());
    if read_meanwhile {
        ring.drain(&mut cursor, &mut seen);
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    cursor.give_up_before(ring.claimed.get());
    ring.drain(&mut cursor, &mut seen);

    assert!(seen.iter().all(|found| *found == interval(found.device)), "torn: {seen:?}");
    assert_eq!(seen.len() as u64 + cursor.missed(), writers.concat().len() as u64);
    cursor.missed()
}

#[test]
fn a_record_being_written_is_waited_for() {
    model(|| assert_eq!(race(&[&[1]], true), 0));
}

#[test]
fn two_writers_lose_nothing() {
    model(|| assert_eq!(race(&[&[1], &[2]], false), 0));
}

#[test]
fn writers_that_lap_each_other_tear_nothing() {
    model(|| assert!(race(&[&[1], &[2, 3]], false) >= 1));
}

#[test]
fn a_lapped_reader_counts_what_it_missed() {
    model(|| assert!(race(&[&[1, 2, 3]], true) <= 2));
}
