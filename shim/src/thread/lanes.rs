//! OpenMP's part of a thread: the waits between its pieces of work, and a worker's lane.
//!
//! A wait is held like a call, one level deep. So other runtimes' calls need not know of it.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::compiler_fence;

use gputally_abi::clock::Ticks;
use gputally_abi::codes::{Role, State};
use gputally_abi::layout::{Activity, Part, Slot};

use super::{Thread, Threads};
use crate::process::Process;

const IDLE: Activity = Activity::new(State::OpenMpSerialIdle, 0);

impl Thread {
    /// As [`Thread::current`], for a thread that is a lane of its own if it is new.
    pub fn worker() -> Option<&'static Self> {
        match Self::known() {
            Some(thread) if thread.slot().is_some() || thread.is_ignored.load(Relaxed) => Self::current(),
            _ => Self::attach(Role::Worker),
        }
    }

    /// Goes into one of OpenMP's states, or back to useful work. Inside a call it does nothing.
    pub fn switch(&self, state: State) {
        let was_waiting = self.is_waiting.load(Relaxed);
        let waits = state != State::Useful;
        let is_outermost = self.depth.load(Relaxed) == u32::from(was_waiting);
        let Some(slot) = self.slot().filter(|_| is_outermost && (waits || was_waiting)) else { return };
        self.depth.store(1, Relaxed);
        compiler_fence(SeqCst);
        slot.switch(Activity::new(state, 0), self.clock().ticks());
        self.is_waiting.store(waits, Relaxed);
        compiler_fence(SeqCst);
        self.depth.store(waits.into(), Relaxed);
    }

    /// Starts work in another thread's team, which has a number other than zero.
    pub fn join(&self, team: u64) {
        self.switch(State::Useful);
        self.slot().inspect(|slot| slot.dismissed.set(0));
        self.team.store(team, Relaxed);
    }

    /// Notes that the thread asks for a lock, and gives the time.
    pub fn ask_for_lock(&self) -> Ticks {
        let now = self.clock().ticks();
        self.asked_for_lock.store(now.0, Relaxed);
        now
    }

    /// When the thread asked for the lock that it has just got, if it was heard to ask.
    pub fn got_lock(&self) -> Option<Ticks> {
        let asked = self.asked_for_lock.load(Relaxed);
        self.asked_for_lock.store(0, Relaxed);
        (asked != 0).then_some(Ticks(asked))
    }

    /// Opens a worker's lane. It spans the process's whole time, and has been idle so far.
    pub(super) fn open_lane(&self, process: Process, slot: &Slot) {
        if slot.totals.calls[State::OpenMpSerialIdle as usize].get() == 0 {
            slot.enter(IDLE, process.header().lanes_began());
        }
        self.depth.store(1, Relaxed);
        self.is_waiting.store(true, Relaxed);
    }

    /// Leaves a worker's lane idle, until another worker takes it.
    pub(super) fn leave_lane(&self, slot: &Slot) {
        self.team.store(0, Relaxed);
        slot.switch(IDLE, self.clock().ticks());
    }
}

/// Whether the calling thread can read the clock. A thread with a slot has been checked already.
pub fn can_read_clock(process: Process) -> bool {
    Thread::known().is_some_and(|thread| thread.slot().is_some()) || process.clock().is_readable()
}

/// Tells a team's workers, who wait at its last barrier, that they are idle from now on.
pub fn dismiss(team: u64) {
    let Some(process) = Process::existing().filter(|&process| can_read_clock(process)) else { return };
    let now = process.clock().ticks();
    for thread in process.part::<Threads>().by_slot.iter().take(process.header().used(Part::Slots)) {
        if let Some(slot) = thread.slot().filter(|_| thread.team.load(Relaxed) == team) {
            slot.dismissed.set(now.0);
        }
    }
}
