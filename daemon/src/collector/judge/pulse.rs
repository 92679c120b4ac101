//! What a segment proves of a process: when it last made progress, and since when it has waited.
//!
//! A slot dates the last call that achieved anything, which a watchdog's query does too. So that
//! counts as progress only if the thread has also been in MPI, or has launched or copied.

use std::time::Duration;

use gputally_abi::codes::State;

use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use crate::os::Scale;
use crate::segments::{Segment, SlotCopy};

/// The states in which a thread may poll.
const POLLED: [State; 2] = [State::Mpi, State::GpuSync];

/// Whether a thread in this state waits for a peer or a device. A launch may be compiling.
pub(super) fn is_wait(state: State) -> bool {
    matches!(state, State::Mpi | State::MpiSetup) || is_device_wait(state)
}

pub(super) fn is_device_wait(state: State) -> bool {
    matches!(state, State::GpuSync | State::GpuCopy)
}

/// Whether a thread in this state does nothing for the job, however much CPU time it burns.
pub(super) fn may_spin(state: State) -> bool {
    is_wait(state)
        || matches!(
            state,
            State::OpenMpSerialIdle | State::OpenMpBarrier | State::OpenMpLock | State::StartupLock
        )
}

pub(super) fn open_state(slot: &SlotCopy) -> Option<State> {
    slot.current?.0.state()
}

/// The calls that may be polls and have returned, and the ticks that they took.
pub(super) fn polls(slot: &SlotCopy) -> (u64, u64) {
    let is_open = open_state(slot).is_some_and(|state| POLLED.contains(&state));
    (sum(&slot.totals.calls, &POLLED).minus(is_open.into()), sum(&slot.totals.ticks, &POLLED))
}

fn sum(totals: &[u64], states: &[State]) -> u64 {
    states.iter().fold(0, |sum, &state| sum.plus(totals[state as usize]))
}

/// One slot at the last reading.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Mark {
    /// The slot's date of its last call that achieved anything.
    stamp: u64,
    /// The ticks in the states whose calls are progress.
    worked: u64,
    /// Whether each of those two had just changed.
    changed: [bool; 2],
    polls: u64,
    syncs: u64,
    polls_device: bool,
    /// When it was first and last seen to have polled in vain.
    polling: Option<(Nanos, Nanos)>,
}

/// A wait of one thread.
#[derive(Clone, Copy)]
pub(super) struct Waiter {
    pub since: Nanos,
    /// The thread that is inside a call. `None` for one that polls.
    pub thread: Option<u32>,
}

/// The outcome of a reading.
#[derive(Default)]
pub(super) struct Beat {
    /// The latest progress since the reading before.
    pub progress: Nanos,
    /// The longest wait.
    pub waiter: Option<Waiter>,
    /// Some thread waits for a device.
    pub on_device: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Pulse {
    marks: Vec<Mark>,
}

impl Pulse {
    /// Where its devices' work is not `traced`, every return from a wait for them is progress.
    /// A thread still polls for `patience` after its last poll.
    pub fn read(
        &mut self,
        segment: &Segment,
        scale: &Scale,
        now: Nanos,
        traced: bool,
        patience: Duration,
    ) -> Beat {
        const WORK: [State; 5] =
            [State::GpuSync, State::Mpi, State::MpiSetup, State::GpuLaunch, State::GpuCopy];
        let mut beat = Beat::default();
        let (mut at_lock, mut any_may_unlock) = (Vec::new(), false);
        for (index, slot) in segment.slots().enumerate() {
            let is_new = index == self.marks.len();
            self.marks.extend(is_new.then(Mark::default));
            let (before, state) = (self.marks[index], open_state(&slot));
            let mut mark = Mark {
                stamp: slot.progress.0,
                worked: sum(&slot.totals.ticks, &WORK[traced.into()..]),
                polls: polls(&slot).0,
                syncs: slot.totals.calls[State::GpuSync as usize],
                polling: before.polling.filter(|&(_, last)| slot.thread != 0 && now.since(last) <= patience),
                ..before
            };
            // A reading can fall between the writes of the two, so a change holds for the next one as well.
            mark.changed = [mark.stamp != before.stamp, mark.worked != before.worked];
            if (mark.changed[0] || before.changed[0]) && (mark.changed[1] || before.changed[1]) {
                beat.progress = beat.progress.max(scale.point(slot.progress).min(now));
            }
            if mark.changed[0] {
                mark.polling = None;
            } else if mark.polls > before.polls && !is_new && slot.thread != 0 {
                mark.polling = Some((mark.polling.map_or(now, |(first, _)| first), now));
                mark.polls_device = mark.syncs > before.syncs;
            }
            beat.on_device |= mark.polling.is_some() && mark.polls_device;
            let inside = slot.current.filter(|_| slot.thread != 0 && state.is_some_and(is_wait));
            let inside =
                inside.map(|(_, since)| Waiter { since: scale.point(since), thread: Some(slot.thread) });
            beat.on_device |= inside.is_some() && state.is_some_and(is_device_wait);
            let waiter = mark.polling.map(|(since, _)| Waiter { since, thread: None }).or(inside);
            beat.waiter = beat.waiter.into_iter().chain(waiter).min_by_key(|waiter| waiter.since);
            self.marks[index] = mark;
            if slot.thread != 0 {
                any_may_unlock |= !state.is_some_and(may_spin);
                let wait = slot.current.filter(|_| state == Some(State::OpenMpLock));
                at_lock.extend(
                    wait.map(|(_, since)| Waiter { since: scale.point(since), thread: Some(slot.thread) }),
                );
            }
        }
        // Waiting for a lock is normal while a thread that may hold it is at work.
        let deadlocked = at_lock.into_iter().max_by_key(|waiter| waiter.since).filter(|_| !any_may_unlock);
        beat.waiter = beat.waiter.or(deadlocked);
        beat
    }
}
