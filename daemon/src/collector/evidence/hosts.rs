//! Samples whether a job's processes are busy while they are not waiting for a device.
//!
//! CPU time cannot tell, since a runtime may either spin or sleep in a wait. A thread's state in the
//! scheduler can, and it is the same on a crowded node.

use std::time::Duration;

use gputally_model::verdict::watch::{Series, is_device_wait, may_spin};
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::input::{MIN_TICK, Subject};
use crate::collector::context::PollContext;
use crate::collector::process::Process;
use crate::os::cpu_time;
use crate::os::tasks::busy_threads;

/// The samples in a window, or in a job that is younger than one.
const SAMPLES: u32 = 30;
/// Sampling rests for this many times as long as it took, or for a fifth of the job's age if that is less.
const BACKOFF: u32 = 1000;

#[derive(Serialize, Deserialize)]
pub(super) struct HostSampler {
    /// The time for which the samples stand, and the busy part of it.
    pub series: Series,
    next: Nanos,
    turn: usize,
}

impl HostSampler {
    pub fn new(now: Nanos) -> Self {
        Self { series: Series::new(now, Default::default()), next: now, turn: 0 }
    }

    /// Samples the next of the processes that use a device, or of all if none does, when that is due.
    pub fn update(&mut self, job: &Subject, age: Duration, poll: &PollContext) {
        let (now, window) = (poll.clock.now(), poll.settings.verdicts.window);
        if now < self.next {
            return;
        }
        let began = cpu_time();
        let any_used = job.usage.devices.iter().any(|device| device.now.in_use);
        let users =
            job.members().filter(|(_, view)| !any_used || view.devices.iter().any(|device| device.used));
        let users: Vec<_> = users.map(|(process, _)| process).collect();
        self.turn = self.turn.wrapping_add(1);
        let busy = users.get(self.turn % users.len().max(1)).and_then(|process| is_busy(process, job, poll));
        let rest = ((cpu_time() - began) * BACKOFF).min(age / 5);
        let period = (age.min(window) / SAMPLES).max(MIN_TICK / 2).max(rest);
        let weights = [busy.is_some(), busy == Some(true)].map(|counts| period * counts.into());
        let sums = self.series.sums();
        self.series.push(now, [0, 1].map(|which| sums[which].plus(weights[which])), window);
        self.next = now.after(period);
    }
}

/// `None` if it is waiting for a device, or cannot be looked at.
fn is_busy(process: &Process, job: &Subject, poll: &PollContext) -> Option<bool> {
    let (segment, _) = process.segment(poll.clock)?;
    let spinners = || {
        let open =
            segment.slot_samples(poll.clock).into_iter().filter_map(|slot| Some((slot.thread, slot.open?.0)));
        let spinners: Vec<_> = open.filter(|&(_, state)| may_spin(state)).collect();
        (!spinners.iter().any(|&(_, state)| is_device_wait(state))).then_some(spinners)
    };
    let mut excused = spinners()?;

    let busy = busy_threads(&process.identity, &job.known_pids()).ok()?;
    excused.extend(spinners()?);
    Some(busy.into_iter().any(|id| !excused.iter().any(|&(thread, _)| Some(thread) == id)))
}
