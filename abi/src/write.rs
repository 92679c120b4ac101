//! The writer's half. Nothing here waits, allocates or can panic.

use core::mem::size_of;

use crate::clock::Ticks;
use crate::codes::{ClockKind, Exit, Level, Role, State, Status};
use crate::layout::{
    Activity, Adapter, Fixed, Header, Interval, NAME_BYTES, Part, Record, STATES, Slot, Totals, VERSION,
};
use crate::read::TotalsCopy;
use crate::word::{Word, pack};

impl Header {
    /// Describes a fresh segment whose ring has `records` records. The caller adds the process's
    /// identity and then publishes `magic`.
    pub fn describe(&self, records: usize, clock: ClockKind, level: Level) {
        self.version.set(VERSION);
        self.clock.set(clock as u64);
        self.level.set(level as u64);
        for (part, extent) in Part::ALL.into_iter().zip(&self.parts) {
            for (word, value) in extent.shape.iter().zip(part.shape(records)) {
                word.set(value as u64);
            }
        }
        self.claimed(Part::Names).set(1);
        self.claimed(Part::RegionSets).set(1);
    }

    /// Says which optional parts follow the ring.
    pub fn describe_optional(&self, shapes: &[[usize; 3]]) {
        for (extent, shape) in self.parts.iter().skip(Part::ALL.len()).zip(shapes) {
            extent.shape.iter().zip(shape).for_each(|(word, &value)| word.set(value as u64));
        }
    }

    /// Notes how the process means to end. An abort stands, whatever follows it.
    pub fn declare_exit(&self, exit: Exit, code: i32) {
        if self.exit.get() >> 32 != Exit::Aborted as u64 {
            self.exit.publish((exit as u64) << 32 | u64::from(code.cast_unsigned()));
        }
    }

    /// Takes the next `count` entries of a part, and gives the index of the first. It may lie past the end.
    pub fn claim(&self, part: Part, count: usize) -> usize {
        usize::try_from(self.claimed(part).add(count as u64)).unwrap_or(usize::MAX)
    }
}

impl Adapter {
    /// Publishes a status with its reason.
    pub fn report(&self, status: Status, reason: &[u8]) {
        self.reason.set(reason);
        self.status.publish(status as u64);
    }
}

impl Fixed {
    /// Stores a call's name and gives its place, or that of the empty name when there is no room.
    pub fn intern(&self, name: &[u8]) -> u16 {
        let name = name.get(..NAME_BYTES - 1).unwrap_or(name);
        let count = name.len() / size_of::<u64>() + 1;
        let first = self.header.claim(Part::Names, count);
        let Some(words) = self.names.get(first..first.saturating_add(count)) else { return 0 };
        pack(words, name);
        u16::try_from(first).unwrap_or(0)
    }
}

/// Only the thread that owns a slot may call these.
impl Slot {
    /// Gives the slot to a thread.
    pub fn occupy(&self, thread: u32, role: Role, now: Ticks) {
        self.sequence.guard(|| {
            for (inherited, total) in self.inherited.iter().zip(&self.totals.ticks) {
                inherited.set(total.peek());
            }
            self.owner.set(u64::from(thread) | (role as u64) << 32);
            // A worker's lane is idle between two threads, and that wait goes on.
            if self.activity.peek() == u64::from(Activity::USEFUL.0) {
                self.since.set(now.0);
            }
        });
    }

    /// Marks the slot as free. Its totals stay.
    pub fn vacate(&self) {
        self.sequence.guard(|| self.owner.set(self.owner.peek() & !u64::from(u32::MAX)));
    }

    /// Begins a call, from the useful state.
    #[inline(always)]
    pub fn enter(&self, activity: Activity, now: Ticks) {
        self.enter_in(activity.index(), activity, now);
    }

    /// As [`Slot::enter`], for a caller that knows the code of the call's state.
    #[inline(always)]
    pub fn enter_in(&self, state: usize, activity: Activity, now: Ticks) {
        self.sequence.guard(|| {
            self.activity.set(u64::from(activity.0));
            self.since.set(now.0);
            self.totals.calls[state % STATES].grow(1);
        });
    }

    /// Ends whatever the thread was doing, and begins `next`, which may be the useful state.
    #[inline]
    pub fn switch(&self, next: Activity, now: Ticks) {
        self.cost_entry.set(0);
        self.sequence.guard(|| {
            let (open, since) = (Activity::from_word(self.activity.peek()), Ticks(self.since.peek()));
            if open != Activity::USEFUL {
                let end =
                    open.idle_from(since, self.dismissed.peek()).map_or(now.0, |idle| idle.0.min(now.0));
                self.totals.ticks[open.index()].grow(end.saturating_sub(since.0));
                self.totals.ticks[State::OpenMpSerialIdle as usize].grow(now.0 - end);
                self.progress.set(now.0);
            }
            self.activity.set(u64::from(next.0));
            self.since.set(now.0);
            if next != Activity::USEFUL {
                self.totals.calls[next.index()].grow(1);
            }
        });
    }

    /// Ends the call that [`Slot::enter`] began, and gives its ticks. The clock is read under the lock, or else a thread
    /// that is stopped just after that would be seen in the call for longer than its total will ever say.
    #[inline(always)]
    pub fn leave(&self, clock: impl FnOnce() -> Ticks, progressed: bool) -> u64 {
        let open = Activity::from_word(self.activity.peek());
        if progressed && open == open.blocking() {
            self.waited.set(self.since.peek());
        }
        self.leave_from(open.index(), clock, progressed)
    }

    /// As [`Slot::leave`], for a caller that knows the code of the call's state.
    #[inline(always)]
    pub fn leave_from(&self, state: usize, clock: impl FnOnce() -> Ticks, progressed: bool) -> u64 {
        self.sequence.guard(|| {
            let now = clock();
            let ticks = now.0.saturating_sub(self.since.settled());
            self.totals.ticks[state % STATES].grow(ticks);
            self.activity.set(u64::from(Activity::USEFUL.0));
            self.since.set(now.0);
            if progressed {
                self.progress.set(now.0);
            }
            ticks
        })
    }
}

impl Totals {
    /// Overwrites these totals.
    pub fn store(&self, copy: &TotalsCopy) {
        let words = self.ticks.iter().chain(&self.calls);
        words.zip(copy.ticks.iter().chain(&copy.calls)).for_each(|(word, &value)| word.set(value));
    }
}

impl Interval {
    /// Appends the interval to `ring`, whose length is a power of two, over its oldest record.
    #[inline]
    pub fn push(&self, claimed: &Word, ring: &[Record]) {
        let number = claimed.add(1);
        let index = number & (ring.len() as u64).wrapping_sub(1);
        if let Some(record) = usize::try_from(index).ok().and_then(|index| ring.get(index)) {
            record.0.iter().zip(self.encode(number)).for_each(|(word, value)| word.set(value));
        }
    }
}
