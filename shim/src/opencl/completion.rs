//! Counts commands that have ended, and works out how far a device's intervals are complete.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gputally_abi::codes::State;

use super::constants::*;
use super::devices::{Ordinal, UsedDevice};
use super::effect::{Action, Effect};
use super::next::Next;
use super::pending::{HeldCommand, QueueCommands};
use super::timer::Stamps;
use super::tracking::Tracking;
use super::{Call, Handle, narrow, read, succeeded, write};
use crate::kernels::Kernel;
use crate::regions::Tag;

const MILLISECOND: u64 = 1_000_000;
/// The least time between two reviews of a device.
const REVIEW_PERIOD: u64 = 5 * MILLISECOND;
/// A command that holds `complete_until` back by more than this is asked whether it has started.
const STALE: u64 = 50 * MILLISECOND;
/// Collecting leaves an out-of-order queue after this many unfinished commands, to bound its cost.
const LOOK_AHEAD: usize = 16;

/// A call that waits for commands. They are counted before it returns, since the program may exit
/// before their callbacks come.
#[inline(always)]
pub fn wait<const N: usize>(call: Call<N>) -> usize {
    let result = call.forward();
    if let Some(tracking) = Tracking::existing() {
        tracking.collect_completed();
    }
    result
}

/// `clGetEventInfo`: a poll when it asks for the status. It also leaves out our reference.
///
/// # Safety
/// The arguments are the call's own.
pub unsafe fn event_info(call: Call<5>, event: Handle, name: usize, value: usize) -> usize {
    if value != 0 && narrow(name) == CL_EVENT_COMMAND_EXECUTION_STATUS {
        // SAFETY: a call that succeeds has written the status.
        let has_ended =
            |&result: &usize| succeeded(result) && unsafe { read::<i32>(value, 0) } <= CL_COMPLETE;
        let poll = || {
            let result = call.forward();
            if let Some(tracking) = Tracking::existing().filter(|_| has_ended(&result)) {
                tracking.collect_completed();
            }
            result
        };
        return call.timed(State::GpuSync, poll, has_ended);
    }
    let asks_count = value != 0 && narrow(name) == CL_EVENT_REFERENCE_COUNT;
    // While the command is held, our reference is sure to be in the count.
    let held = Tracking::existing().filter(|_| asks_count).and_then(|tracking| tracking.holder_of(event));
    let result = call.forward();
    if held.is_some() && succeeded(result) {
        // SAFETY: the call has written the count.
        unsafe { write(value, read::<u32>(value, 0).saturating_sub(1)) };
    }
    result
}

impl Tracking {
    fn tracks(self) -> impl Iterator<Item = &'static QueueCommands> {
        self.arena.tracks.places().map(|entry| entry.value)
    }

    fn holder_of(self, event: Handle) -> Option<HeldCommand> {
        self.tracks().find_map(|track| {
            let has_event =
                |&ticket: &u64| track.unfinished(ticket).is_some_and(|c| c.event.load(Relaxed) == event);
            track.hold_open(track.tickets().find(has_event)?)
        })
    }

    /// Asks every queue what it has finished: a wait on one may have covered commands of others.
    pub fn collect_completed(self) {
        for track in self.tracks().filter(|track| !track.tickets().is_empty()) {
            let mut unfinished = 0;
            for held in track.tickets().filter_map(|ticket| track.hold_open(ticket)) {
                if self.poll(&held).is_some() {
                    unfinished += 1;
                    if unfinished == LOOK_AHEAD || held.command.leads.load(Relaxed) {
                        break;
                    }
                }
            }
            self.review(Ordinal(track.ordinal.load(Relaxed)), self.now());
        }
    }

    /// Counts a command if it has ended, and otherwise gives its status.
    pub fn poll(self, held: &HeldCommand) -> Option<i32> {
        let status = held.next().status(held.command.event.load(Acquire)).unwrap_or(CL_INVALID_VALUE);
        if status <= CL_COMPLETE {
            self.ended(held, status);
        }
        (status > CL_COMPLETE).then_some(status)
    }

    /// Counts a command that has ended with `status`, and gives the time.
    pub fn ended(self, held: &HeldCommand, status: i32) -> u64 {
        let stamp =
            |name| held.next().info(Next::clGetEventProfilingInfo, held.command.event.load(Acquire), name);
        let stamps = || {
            let (start, end) = (stamp(CL_PROFILING_COMMAND_START)?, stamp(CL_PROFILING_COMMAND_END)?);
            Some(Stamps { queued: stamp(CL_PROFILING_COMMAND_QUEUED).unwrap_or(0), start, end })
        };
        let ran = status == CL_COMPLETE;
        // All that can block comes before settling, after which no other thread will count it.
        let (stamps, now) = (ran.then(stamps).flatten(), self.now());
        self.settle(held, ran, stamps.map(|stamps| (stamps, now)));
        now
    }

    /// Counts a command, unless another thread has. `stamps` come with the time of their reading.
    pub fn settle(self, held: &HeldCommand, ran: bool, stamps: Option<(Stamps, u64)>) {
        let command = held.command;
        let Some((device, known)) = self.device(Ordinal(command.ordinal.load(Relaxed))) else { return };
        let times = stamps.and_then(|(stamps, now)| place(held, known, stamps, now));
        if !held.settle() {
            return;
        }
        if let Some(action) = Action::from_code(command.action.load(Relaxed)).filter(|_| ran) {
            let counter = device.counter(Tag(command.regions.load(Relaxed)));
            let kernel = Kernel(command.kernel.load(Relaxed));
            Effect { action, bytes: command.bytes.load(Relaxed), kernel }.record(counter, times);
        }
        device.entry.completed.add(1);
        if let Some(((_, end), (stamps, _))) = times.zip(stamps) {
            command.floor.store(end, Release);
            command.device_end.store(stamps.end, Relaxed);
        }
    }

    /// Advances `complete_until`, at most so often that it takes a fiftieth of one thread's time.
    pub fn review(self, ordinal: Ordinal, now: u64) {
        let Some((device, known)) = self.device(ordinal) else { return };
        let take_turn = |due| (due <= now).then_some(now + REVIEW_PERIOD);
        if known.next_review.fetch_update(Relaxed, Relaxed, take_turn).is_err() {
            return;
        }
        let tracks = self.tracks().filter(|track| track.ordinal.load(Relaxed) == ordinal.0);
        let (earliest, asked) = tracks.fold((now, 0), |(earliest, asked), track| {
            let (start, more) = self.earliest_start(track, known, now);
            (earliest.min(start), asked + more)
        });
        device.entry.complete_until.raise(earliest);
        // By the work done and not by the clock, which also runs while this thread is descheduled.
        known.next_review.fetch_max(now.saturating_add(asked.saturating_mul(5000)), Relaxed);
    }

    /// A time before which none of a track's uncounted commands starts, and how many were looked at.
    fn earliest_start(self, track: &'static QueueCommands, known: &UsedDevice, now: u64) -> (u64, u64) {
        let (mut earliest, mut looked_at) = (now, 0);
        let shared_floor = track.floor.load(Acquire);
        for ticket in track.tickets() {
            looked_at += 1;
            let Some(command) = track.unfinished(ticket) else { continue };
            let mut floor = command.floor.load(Acquire).max(shared_floor);
            let leads = command.leads.load(Relaxed);
            if floor.saturating_add(STALE) < now
                && let Some(held) = track.hold_open(ticket)
            {
                let Some(status) = self.poll(&held) else { continue };
                if status == CL_RUNNING {
                    known.reports_running.store(true, Relaxed);
                } else if status == CL_QUEUED || status == CL_SUBMITTED && known.reports_running.load(Relaxed)
                {
                    // The margin covers the error in converting the start, when that comes.
                    floor = now - MILLISECOND;
                    command.floor.fetch_max(floor, Relaxed);
                }
            }
            earliest = earliest.min(floor);
            // If the place changed hands meanwhile, what was read is another command's.
            if leads && track.unfinished(ticket).is_some() {
                break;
            }
        }
        (earliest, looked_at)
    }
}

/// A command's times on the host's clock. A change of the offset never makes it overlap the one before.
fn place(held: &HeldCommand, known: &UsedDevice, stamps: Stamps, now: u64) -> Option<(u64, u64)> {
    let (start, end) = known.timer.convert(stamps, held.command.entered.load(Relaxed), now)?;
    let floor = held.track.floor.load(Acquire);
    let follows = stamps.start >= held.track.device_floor.load(Relaxed);
    let delay = if follows { floor.saturating_sub(start).min(now.saturating_sub(end)) } else { 0 };
    Some((start + delay, end + delay))
}
