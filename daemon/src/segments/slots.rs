//! Samples a segment's thread slots for the verdicts.

use std::time::Duration;

use gputally_abi::codes::State;
use gputally_abi::read::SlotCopy;
use gputally_model::verdict::watch::SlotSample;
use gputally_model::{Additive, Nanos};

use super::mapping::Segment;
use crate::os::{Clock, Scale, monotonic};

impl Segment {
    /// Every slot that has been used, in order.
    pub fn slot_samples(&self, clock: &Clock) -> Vec<SlotSample> {
        let (scale, now) = (self.scale(clock), monotonic());
        self.slots().map(|slot| sample(&slot, &scale, now)).collect()
    }
}

fn sample(slot: &SlotCopy, scale: &Scale, now: Nanos) -> SlotSample {
    use State::{GpuCopy, GpuLaunch, GpuSync, Mpi, MpiSetup, Useful};
    let open = slot.current.and_then(|(activity, since)| Some((activity.state()?, since)));
    let open = open.filter(|&(state, _)| state != Useful && slot.thread != 0);
    let open_since = open.map_or(now, |(_, since)| scale.point(since).min(now));
    let is_in = |wanted| open.is_some_and(|(state, _)| state == wanted);
    let ticks = |states: &[State]| states.iter().fold(0, |sum, &it| slot.totals.ticks[it as usize].plus(sum));
    let returned = |state: State| slot.totals.calls[state as usize].minus(is_in(state).into());
    let time_in = |states: [State; 2]| {
        let open = if states.into_iter().any(is_in) { now.since(open_since) } else { Duration::ZERO };
        Duration::from_nanos(scale.nanos(ticks(&states))).plus(open)
    };
    SlotSample {
        thread: slot.thread,
        open: open.map(|(state, since)| (state, since.0)),
        open_since,
        achieved: slot.progress.0,
        achieved_at: scale.point(slot.progress).min(now),
        work_ticks: ticks(&[Mpi, MpiSetup, GpuLaunch, GpuCopy]),
        waited: slot.waited.0,
        launches: slot.totals.calls[GpuLaunch as usize],
        copies: slot.totals.calls[GpuCopy as usize],
        mpi_calls: returned(Mpi),
        sync_calls: returned(GpuSync),
        time_in_calls: time_in([Mpi, GpuSync]),
        time_on_device: time_in([GpuCopy, GpuSync]),
    }
}
