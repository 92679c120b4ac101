//! Cumulative times, of which a recent window can be taken.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Additive, Nanos};

/// A window is longer than was asked for by at most this fraction.
const STEPS: u32 = 20;

/// Two sums, as they were at one moment.
type Point = (Nanos, [Duration; 2]);

/// Two cumulative times, with enough of their past for a window.
#[derive(Serialize, Deserialize)]
pub struct Series {
    first: Point,
    past: VecDeque<Point>,
    latest: Point,
}

impl Series {
    /// Starts from `sums`.
    pub fn new(now: Nanos, sums: [Duration; 2]) -> Self {
        Self { first: (now, sums), past: [(now, sums)].into(), latest: (now, sums) }
    }

    /// The latest sums.
    pub fn sums(&self) -> [Duration; 2] {
        self.latest.1
    }

    /// Takes new sums, and keeps enough of the old ones for a window of `length`.
    pub fn push(&mut self, now: Nanos, sums: [Duration; 2], length: Duration) {
        self.latest = (now, sums);
        if self.past.back().is_none_or(|last| now.since(last.0) >= length / STEPS) {
            self.past.push_back(self.latest);
        }
        while self.past.get(1).is_some_and(|second| now.since(second.0) >= length) {
            self.past.pop_front();
        }
    }

    /// Frees all but the whole series' growth.
    pub fn release(&mut self) {
        self.past = [self.latest].into();
    }

    /// The length of the recent window or of the `whole` series, and how the sums grew over it.
    pub fn growth(&self, whole: bool) -> (Duration, [Duration; 2]) {
        let (from, before) = self.past.front().filter(|_| !whole).unwrap_or(&self.first);
        (self.latest.0.since(*from), [0, 1].map(|which| self.latest.1[which].minus(before[which])))
    }
}
