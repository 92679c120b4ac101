//! Has a job's stacks read while it makes no progress, and keeps them for its report.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::stacks::Stacks;
use gputally_model::verdict::{Evidence, Kind, Presence, ProcessState, Verdict};
use gputally_model::{Additive, Nanos};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::input::{Subject, Tick};
use crate::stacks::{Outcome, Reading};

/// Readings may take this long in a burst, and in the long run one part in so many of a job's time.
const BURST: Duration = Duration::from_secs(20);
const BUDGET_PARTS: u32 = 200;

#[derive(Default)]
pub(super) struct StackWatch {
    /// The stacks for the report.
    pub kept: Option<Arc<Stacks>>,
    /// The job was stalled with those stacks, so they stay even if it goes on.
    was_stalled: bool,
    /// The reading that is under way, and the job's last progress before it, unless some ranks were going on.
    pending: Option<(oneshot::Receiver<Outcome>, Option<Nanos>)>,
    /// When the last reading was asked for, and for how long the job had been held up by then.
    last: Option<(Nanos, Duration)>,
    /// The time that readings have taken, and that the budget has not yet made up for.
    debt: Duration,
}

impl StackWatch {
    /// Takes the stacks of a checkpoint, with its verdict.
    pub fn restore(&mut self, kept: Option<Arc<Stacks>>, verdict: &Verdict) {
        (self.kept, self.was_stalled) = (kept, verdict.kind != Kind::Waiting);
    }

    /// Gives up a reading that is under way.
    pub fn stop(&mut self) {
        self.pending = None;
    }

    /// Gives a reading that has just ended, unless the job has gone on or begun to die since it was asked for.
    pub fn collect(&mut self, progress: Nanos, is_dying: bool, tick: &Tick) -> Option<Arc<Reading>> {
        self.debt = self.debt.minus(tick.elapsed / BUDGET_PARTS);
        let outcome = self.pending.as_mut()?.0.try_recv();
        let (_, before) = self.pending.take_if(|_| !matches!(outcome, Err(TryRecvError::Empty)))?;
        let reading = outcome.ok()?.ok()?;
        self.debt += reading.took;
        if is_dying || before.is_some_and(|before| progress.since(before) > tick.sample_period() / 2) {
            return None;
        }
        let taken = tick.poll.clock.wall(self.last?.0);
        (self.kept, self.was_stalled) = (Some(Arc::new(Stacks { taken, ..reading.merged.clone() })), false);
        before.map(|_| reading)
    }

    /// Asks for a reading if the job is held up: again whenever that has lasted twice as long, or a process `has_moved`.
    pub fn update(
        &mut self,
        job: &Subject,
        (evidence, verdict): (&Evidence, &Verdict),
        progress: Nanos,
        has_moved: bool,
        tick: &Tick,
    ) {
        let (patience, quiet_for) = (tick.settings.thresholds().diagnose_after(), evidence.pause.quiet_for);
        let is_at_rest =
            |state: &ProcessState| !matches!(state, ProcessState::Working(_) | ProcessState::Unknown(_));
        let processes = || evidence.processes.iter().filter(|process| !process.is_auxiliary);
        let is_held_up = verdict.diagnosis.is_some()
            || quiet_for >= patience
                && processes().next().is_some()
                && processes().all(|it| is_at_rest(&it.state));
        self.was_stalled |= verdict.kind == Kind::Stalled;
        if evidence.presence != Presence::Running {
            return;
        }
        if !is_held_up {
            let has_gone_on =
                quiet_for < patience && self.last.is_none_or(|(at, _)| progress.since(at) > 2 * patience);
            self.kept.take_if(|_| has_gone_on && !self.was_stalled);
            self.last.iter_mut().for_each(|(_, held_for)| *held_for = Duration::ZERO);
            return;
        }
        let is_due = self.last.is_none_or(|(at, held_for)| {
            tick.now.since(at) >= if has_moved { held_for.min(2 * tick.sample_period()) } else { held_for }
        });
        if is_due && self.pending.is_none() && self.debt < BURST && tick.poll.settings.stacks.enabled {
            let (reply, answer) = oneshot::channel();
            tick.poll.stacks.request(job.stack_targets(), reply);
            let held_for = self.last.map_or(Duration::ZERO, |(at, held_for)| match held_for.is_zero() {
                true => held_for,
                false => held_for + tick.now.since(at),
            });
            (self.pending, self.last) = (
                Some((answer, (quiet_for >= patience).then_some(progress))),
                Some((tick.now, held_for.max(patience))),
            );
        }
    }
}
