//! Points in time, intervals, and unions of intervals.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A point on the node's monotonic clock, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nanos(pub u64);

impl Nanos {
    /// Later than any reading.
    pub const NEVER: Self = Self(u64::MAX);

    /// The time since `earlier`, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The point `length` after this one.
    #[must_use]
    pub fn after(self, length: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(length.as_nanos()).unwrap_or(u64::MAX)))
    }

    /// The point `length` before this one.
    #[must_use]
    pub fn before(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(u64::try_from(length.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// The time from `start` up to `end`. Empty unless `end` is later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    /// The interval's first moment.
    pub start: Nanos,
    /// The first moment after the interval.
    pub end: Nanos,
}

impl Interval {
    /// The interval's length.
    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    /// The shortest interval that covers both.
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// A union of intervals.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Union {
    pieces: Vec<Interval>,
    /// A piece was added out of order, so pieces may overlap.
    #[serde(rename = "untidy")]
    unsorted: bool,
}

impl Union {
    pub fn add(&mut self, new: Interval) {
        match self.pieces.last_mut() {
            _ if new.end <= new.start => {}
            Some(last) if (last.start..=last.end).contains(&new.start) => last.end = last.end.max(new.end),
            last => {
                self.unsorted |= last.is_some_and(|last| new.start < last.start);
                self.pieces.push(new);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// The pieces, sorted and disjoint.
    pub fn pieces(&mut self) -> &[Interval] {
        if std::mem::take(&mut self.unsorted) {
            // Each stream arrives as a sorted run, which the stable sort merges in linear time.
            self.pieces.sort_by_key(|piece| piece.start);
            self.pieces.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                if touches {
                    kept.end = kept.end.max(next.end);
                }
                touches
            });
        }
        &self.pieces
    }

    /// Forgets the pieces that are over by `point`.
    pub fn forget(&mut self, point: Nanos) {
        let over = self.pieces().partition_point(|piece| piece.end <= point);
        self.pieces.drain(..over);
        if self.pieces.is_empty() && over == 0 {
            self.pieces = Vec::new();
        }
    }
}
