//! The time for which any thread of a process is in a runtime. The threads' own totals do not tell it,
//! since their calls may overlap or take turns.
//!
//! The thread in the first slot usually makes most calls, so it does nothing for this. The others share
//! one word for each [`Group`], which measures their calls on a clock that stands still while the first
//! thread is in that group's runtime. The group's time is the first thread's plus that *extra* time.

use crate::clock::Ticks;
use crate::codes::{Moment, State};
use crate::lanes::{Family, ThreadTotals};
use crate::layout::{Fixed, Part};
use crate::word::Word;

/// Some threads' calls of some runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// MPI, on the threads of the main lane.
    MainMpi,
    /// The GPU runtimes, on the threads of the main lane.
    MainGpuRuntime,
    /// MPI, on OpenMP's workers too.
    AllMpi,
}

/// The number of groups.
pub const GROUPS: usize = 3;

impl Group {
    /// Every group.
    pub const ALL: [Self; GROUPS] = [Self::MainMpi, Self::MainGpuRuntime, Self::AllMpi];

    /// Whether a call in `state` belongs to the group, on a worker or another thread.
    #[inline]
    pub fn has(self, state: State, is_worker: bool) -> bool {
        Family::of(state) == Some(self.family()) && self.has_thread(is_worker)
    }

    #[inline]
    fn has_thread(self, is_worker: bool) -> bool {
        !is_worker || self == Self::AllMpi
    }

    #[inline]
    fn family(self) -> Family {
        if self == Self::MainGpuRuntime { Family::GpuRuntime } else { Family::Mpi }
    }

    /// One thread's ticks in the group.
    #[inline]
    pub(crate) fn ticks_of(self, thread: &ThreadTotals) -> u64 {
        if self.has_thread(thread.is_worker) { thread.ticks[self.family() as usize] } else { 0 }
    }
}

/// Each group's extra time. An older shim leaves it zero, and is read as if its calls always overlapped.
#[repr(C)]
pub struct Overlap {
    /// In the low [`COUNT_BITS`], the threads that are in a call. Above them, the sum of the times at
    /// which that count fell to zero, less those at which it rose from zero.
    open: [Word; GROUPS],
    /// The extra ticks at `Moment::SpanBegan`.
    at_begin: [Word; GROUPS],
    /// The extra ticks at `Moment::SpanEnded`.
    at_end: [Word; GROUPS],
}

const COUNT_BITS: u32 = 11;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
/// Times are kept in units of 64 ticks, so that their 53 bits last for years.
const UNIT_BITS: u32 = 6;

const _: () = assert!(crate::layout::SLOTS as u64 <= COUNT);

/// A time on a group's clock, in its place in the word.
#[inline]
fn stamp(group: Group, first: &ThreadTotals, now: Ticks) -> u64 {
    now.0.wrapping_sub(group.ticks_of(first)) >> UNIT_BITS << COUNT_BITS
}

impl Fixed {
    /// A thread other than the first has begun a call of the group.
    #[inline]
    pub fn enter_group(&self, group: Group, clock: impl Fn() -> Ticks) {
        self.header.overlap.open[group as usize].update(|word| {
            let began = if word & COUNT == 0 { self.stamp(group, clock()) } else { 0 };
            word.wrapping_add(1).wrapping_sub(began)
        });
    }

    /// Ends what [`Fixed::enter_group`] began.
    #[inline]
    pub fn leave_group(&self, group: Group, clock: impl Fn() -> Ticks) {
        self.header.overlap.open[group as usize].update(|word| {
            let ended = if word & COUNT == 1 { self.stamp(group, clock()) } else { 0 };
            word.wrapping_sub(1).wrapping_add(ended)
        });
    }

    fn stamp(&self, group: Group, now: Ticks) -> u64 {
        stamp(group, &ThreadTotals::at(&self.slots[0], now), now)
    }

    /// Each group's extra ticks up to `now`.
    pub fn extra(&self, now: Ticks) -> [u64; GROUPS] {
        if self.header.used(Part::Slots) < 2 {
            return [0; GROUPS];
        }
        self.extra_beyond(&ThreadTotals::at(&self.slots[0], now), now)
    }

    /// The same, where the `first` thread's totals have been read already.
    #[inline]
    pub(crate) fn extra_beyond(&self, first: &ThreadTotals, now: Ticks) -> [u64; GROUPS] {
        Group::ALL.map(|group| {
            let word = self.header.overlap.open[group as usize].get();
            let closed = if word & COUNT == 0 { word } else { word.wrapping_add(stamp(group, first, now)) };
            // A call may have begun after `now`, which makes the sum negative.
            (closed.cast_signed() >> COUNT_BITS).max(0).cast_unsigned() << UNIT_BITS
        })
    }

    /// Each group's extra ticks within the process's measured span, up to `now`.
    pub fn extra_in_span(&self, now: Ticks) -> [u64; GROUPS] {
        let Overlap { at_begin, at_end, .. } = &self.header.overlap;
        let has_ended = self.header.moment(Moment::SpanEnded).get() != 0;
        let last = if has_ended { at_end.each_ref().map(Word::get) } else { self.extra(now) };
        core::array::from_fn(|group| last[group].saturating_sub(at_begin[group].get()))
    }

    /// Saves every thread's totals and the extra time, if `moment` is an end of the measured span.
    pub fn save_span_totals(&self, moment: Moment, now: Ticks) {
        let began = match moment {
            Moment::SpanBegan => true,
            Moment::SpanEnded => false,
            _ => return,
        };
        for (slot, saved) in self.slots.iter().zip(&self.span_totals).take(self.header.used(Part::Slots)) {
            if began { &saved.at_begin } else { &saved.at_end }.store(&slot.copy().totals_at(now));
        }
        let saved = if began { &self.header.overlap.at_begin } else { &self.header.overlap.at_end };
        saved.iter().zip(self.extra(now)).for_each(|(word, ticks)| word.set(ticks));
    }
}
