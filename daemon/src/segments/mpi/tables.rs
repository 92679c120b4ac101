//! Copies the used stretches of a segment's MPI tables.

use std::mem::offset_of;

use gputally_abi::layout::Part;
use gputally_abi::mpi::{
    CHANNELS, COMMUNICATORS, Communicator, Entry, Head, POOL_WORDS, REQUESTS, Span, TableHead, Tables, Waiter,
};
use gputally_abi::{AnyBits, Word};

use crate::segments::mapping::{Segment, at_most};

/// A private copy, taken while no thread began or ended a call.
pub(super) struct TablesCopy {
    pub head: Head,
    pub waiters: Vec<Waiter>,
    pub communicators: Vec<Communicator>,
    pub channels: Vec<Entry>,
    pub requests: Vec<Entry>,
    pool: Vec<Word>,
}

fn copy<T: AnyBits>(segment: &Segment, offset: usize, count: usize) -> Option<Vec<T>> {
    segment.copy(segment.format.mpi()? + offset, count)
}

pub(super) fn head(segment: &Segment) -> Option<Head> {
    copy(segment, offset_of!(Tables, head), 1)?.pop()
}

pub(super) fn waiters(segment: &Segment, head: &Head) -> Option<Vec<Waiter>> {
    let slots = segment.fixed().header.used(Part::Slots);
    copy(segment, offset_of!(Tables, waiters), at_most(&head.waiters, slots))
}

fn entries(segment: &Segment, [head, entries]: [usize; 2], capacity: usize) -> Option<Vec<Entry>> {
    let used = copy::<TableHead>(segment, head, 1)?.pop()?.used(capacity);
    let mut entries: Vec<Entry> = copy(segment, entries, used)?;
    entries.retain(|entry| entry.key.get() != 0);
    Some(entries)
}

impl TablesCopy {
    /// `None` if the rank has changed since `first` was read.
    pub fn of(segment: &Segment, first: Head) -> Option<Self> {
        let states = |waiters: &[Waiter]| {
            Vec::from_iter(waiters.iter().map(|waiter| [waiter.status.get(), waiter.calls.get()]))
        };
        let before = states(&waiters(segment, &first)?);
        let head = head(segment)?;
        let channels = [offset_of!(Tables, channels.head), offset_of!(Tables, channels.entries)];
        let requests = [offset_of!(Tables, requests.head), offset_of!(Tables, requests.entries)];
        let communicators = at_most(&head.communicators, COMMUNICATORS);
        let copy = Self {
            waiters: waiters(segment, &head)?,
            communicators: copy(segment, offset_of!(Tables, communicators), communicators)?,
            channels: entries(segment, channels, CHANNELS)?,
            requests: entries(segment, requests, REQUESTS)?,
            pool: copy(segment, offset_of!(Tables, pool), at_most(&head.pool, POOL_WORDS))?,
            head,
        };
        let last = self::head(segment)?;
        let after = states(&waiters(segment, &last)?);
        (before == after && before == states(&copy.waiters) && last.phase.get() == first.phase.get())
            .then_some(copy)
    }

    /// The words of a span, taken from a `budget`. Spans never overlap, so together they fit the pool.
    pub fn words(&self, span: &Span, budget: &mut usize) -> Option<impl Iterator<Item = u64> + use<'_>> {
        let [start, length] = [&span.start, &span.length].map(|word| at_most(word, POOL_WORDS + 1));
        *budget = budget.checked_sub(length)?;
        Some(self.pool.get(start..start + length)?.iter().map(Word::get))
    }
}
