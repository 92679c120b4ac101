//! Says whose regions are read in a poll.
//!
//! A round reads each of a job's processes once, and then renews the regions' sums. It takes one poll, unless the job
//! is crowded: then it is spread over several, and nothing is kept of a process's closed regions in between.

use serde::{Deserialize, Serialize};

use super::context::PollContext;

/// A job with more rows, each one process's time in one region, is crowded. The node's jobs share the last figure.
const JOB_ROWS: usize = 1 << 14;
const LEAST_JOB_ROWS: usize = 1 << 9;
const NODE_ROWS: usize = 1 << 16;
/// The same under `gputally run`. Its daemon stops with the job, and needs earlier rows to leave the stop out.
const RUN_ROWS: usize = 1 << 17;
/// The rows that are read in a millisecond, over all crowded jobs.
const ROWS_A_MILLISECOND: u128 = 64;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rounds {
    number: u64,
    pub is_crowded: bool,
    /// The rows that this round has read.
    #[serde(skip)]
    rows: usize,
    #[serde(skip)]
    max_rows: usize,
    /// The rows that this poll may still read of a crowded job.
    #[serde(skip)]
    left: usize,
    /// This poll has passed over a process that the round must wait for.
    #[serde(skip)]
    is_behind: bool,
}

/// One process's place in the rounds.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Turn {
    /// The round in which the process came, and which does not wait for it.
    first: Option<u64>,
    #[serde(skip)]
    latest: Option<u64>,
}

impl Rounds {
    pub fn begin_poll(&mut self, poll: &PollContext, is_run: bool) {
        let jobs = poll.jobs.max(1);
        self.max_rows = if is_run { RUN_ROWS } else { (NODE_ROWS / jobs).clamp(LEAST_JOB_ROWS, JOB_ROWS) };
        self.left = usize::try_from(ROWS_A_MILLISECOND * poll.period.as_millis()).unwrap_or(0) / jobs + 1;
    }

    /// Begins a new round, which this poll finishes.
    pub fn hurry(&mut self) {
        (self.number, self.rows, self.left) = (self.number + 1, 0, usize::MAX);
    }

    pub fn has_read(&self, turn: &Turn) -> bool {
        turn.latest == Some(self.number)
    }

    /// Whether a process with so many rows is to be read now.
    pub fn take_turn(&mut self, turn: &mut Turn, rows: usize) -> bool {
        let first = *turn.first.get_or_insert(self.number);
        if self.has_read(turn) {
            return false;
        }
        if self.is_crowded && self.left == 0 {
            self.is_behind |= first < self.number;
            return false;
        }
        (self.rows, self.left) = (self.rows + rows, self.left.saturating_sub(rows));
        self.is_crowded |= self.rows > self.max_rows;
        turn.latest = Some(self.number);
        true
    }

    /// Gives whether the round is over.
    pub fn end_poll(&mut self) -> bool {
        if std::mem::take(&mut self.is_behind) {
            return false;
        }
        self.is_crowded = std::mem::take(&mut self.rows) > self.max_rows;
        self.number += 1;
        true
    }
}
