//! When one device was busy for one job: unions of intervals, folded into sums once they are settled.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::interval::Union;
use crate::timeline::PastTimes;
use crate::{Additive, Busy, DeviceTime, Interval, Nanos};

/// How long complete intervals are kept, in case a process that is found late overlaps them.
const MARGIN: Duration = Duration::from_secs(10);
/// The margin is given up beyond this many intervals, since each update walks through them.
const MAX_MARGIN_INTERVALS: usize = 1 << 12;
/// Beyond this many intervals, even incomplete time is folded.
pub(crate) const MAX_INTERVALS: usize = 1 << 17;

/// What an interval says of a device. Where two overlap, the earlier variant counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A kernel that computes.
    Kernel,
    /// A kernel of a collective operation.
    Collective,
    /// A copy or a fill.
    Copy,
    /// Work may have run that will never be reported.
    Unknown,
}

/// A union for each kind of [`Work`].
type Unions = [Union; 4];

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Occupancy {
    /// `folded` holds all before this point, and `recent` all after.
    settled: Nanos,
    folded: DeviceTime,
    recent: Unions,
    /// Work from before `settled`, which the next update adds without knowing what it overlaps.
    late: Unions,
    /// When the first update came. The margin starts then, since old intervals can come at any age.
    first_update: Option<Nanos>,
    /// Incomplete time was folded to bound memory.
    pub forced: bool,
}

impl Occupancy {
    pub fn add(&mut self, work: Work, interval: Interval) {
        if interval.start < self.settled {
            self.late[work as usize].add(Interval { end: interval.end.min(self.settled), ..interval });
        }
        self.recent[work as usize].add(Interval { start: interval.start.max(self.settled), ..interval });
    }

    pub fn add_estimate(&mut self, busy: Busy) {
        self.folded.busy = self.folded.busy.plus(busy);
        self.folded.estimated = self.folded.estimated.plus(busy.total());
    }

    /// The cumulative time at the end of `span`, given that intervals are complete up to `complete`.
    ///
    /// `past` holds earlier results, oldest first. Each is corrected for what has come since.
    /// At most `limit` intervals of each kind are kept.
    pub fn update(
        &mut self,
        now: Nanos,
        span: Interval,
        complete: Nanos,
        limit: usize,
        past: &mut PastTimes,
    ) -> DeviceTime {
        self.credit_late(past);
        let (from, to) =
            (self.settled, self.next_settled(now, complete, limit).min(span.end).max(self.settled));
        let mut sweep = Sweep::new(&mut self.recent, from, span.start, complete);
        let mut newly_folded = None;
        for index in past.first_after(from)..past.points.len() {
            let at = past.points[index].at.min(span.end);
            if at > to && newly_folded.is_none() {
                newly_folded = Some(sweep.advance(to));
            }
            past.set(index, self.folded.plus(sweep.advance(at)));
        }
        let newly_folded = newly_folded.unwrap_or_else(|| sweep.advance(to));
        let total = self.folded.plus(sweep.advance(span.end));
        self.folded = self.folded.plus(newly_folded);
        self.settled = to;
        self.recent.iter_mut().for_each(|union| union.forget(to));
        total
    }

    /// Folds everything, for a job that has ended.
    pub fn release(&mut self, span: Interval) {
        let rest = Sweep::new(&mut self.recent, self.settled, span.start, Nanos::NEVER).advance(span.end);
        self.folded = self.folded.plus(rest);
        self.settled = self.settled.max(span.end);
        self.recent = Unions::default();
    }

    /// The number of intervals that are kept.
    pub fn interval_count(&self) -> usize {
        self.recent.iter().chain(&self.late).map(Union::len).sum()
    }

    fn next_settled(&mut self, now: Nanos, complete: Nanos, limit: usize) -> Nanos {
        let is_new = now.since(*self.first_update.get_or_insert(now)) < MARGIN;
        let mut point = match self.interval_count() {
            count if count < limit && is_new => Nanos(0),
            count if count < limit.min(MAX_MARGIN_INTERVALS) => complete.min(now.before(MARGIN)),
            _ => complete.min(now),
        };
        for union in &mut self.recent {
            let pieces = union.pieces();
            let surplus = pieces.len().checked_sub(limit).map(|index| pieces[index].start);
            point = point.max(surplus.unwrap_or_default());
        }
        self.forced |= point > complete;
        point
    }

    fn credit_late(&mut self, past: &mut PastTimes) {
        if self.late.iter().all(|union| union.len() == 0) {
            return;
        }
        // After a forced fold, late work most likely ran in the time that was folded as incomplete.
        let forced = self.forced;
        let estimate = |late: DeviceTime| DeviceTime {
            busy_while_incomplete: if forced { late.busy } else { late.busy_while_incomplete },
            estimated: late.busy.total(),
            ..late
        };
        let mut late = std::mem::take(&mut self.late);
        let mut sweep = Sweep::new(&mut late, Nanos(0), Nanos(0), Nanos::NEVER);
        for index in 0..past.first_after(self.settled) {
            past.set(index, past.get(index).plus(estimate(sweep.advance(past.points[index].at))));
        }
        self.folded = self.folded.plus(estimate(sweep.advance(self.settled)));
    }
}

/// A walk forwards through the unions, which measures as it goes.
struct Sweep<'a> {
    ahead: [&'a [Interval]; 4],
    at: Nanos,
    /// Time before this is never incomplete, since it is outside the job's span.
    span_start: Nanos,
    complete: Nanos,
    /// Nanoseconds in complete and incomplete time, by the first three kinds of work and none.
    measured: [[u64; 4]; 2],
}

impl<'a> Sweep<'a> {
    fn new(unions: &'a mut Unions, at: Nanos, span_start: Nanos, complete: Nanos) -> Self {
        let ahead = unions.each_mut().map(Union::pieces);
        Self { ahead, at, span_start, complete, measured: Default::default() }
    }

    /// The device's time from the sweep's start up to `to`.
    fn advance(&mut self, to: Nanos) -> DeviceTime {
        while self.at < to {
            let at = self.at;
            let edges = [self.span_start, self.complete].into_iter().filter(|&edge| edge > at);
            let mut next = edges.fold(to, Nanos::min);
            let mut inside = [false; 4];
            for (pieces, inside) in self.ahead.iter_mut().zip(&mut inside) {
                while pieces.first().is_some_and(|piece| piece.end <= at) {
                    *pieces = &pieces[1..];
                }
                if let Some(piece) = pieces.first() {
                    *inside = piece.start <= at;
                    next = next.min(if *inside { piece.end } else { piece.start });
                }
            }
            let incomplete = at >= self.span_start && (inside[Work::Unknown as usize] || at >= self.complete);
            let work = inside[..3].iter().position(|&inside| inside).unwrap_or(3);
            self.measured[usize::from(incomplete)][work] += next.0 - at.0;
            self.at = next;
        }
        let [(complete, _), (incomplete, blank)] = self.measured.map(|row| {
            let [kernel, collective, copy, nothing] = row.map(Duration::from_nanos);
            (Busy { kernel, collective, copy }, nothing)
        });
        DeviceTime {
            busy: complete.plus(incomplete),
            incomplete: incomplete.total().plus(blank),
            busy_while_incomplete: incomplete,
            ..DeviceTime::default()
        }
    }
}
