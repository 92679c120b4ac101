//! What a segment's thread slots prove of a process's progress.

use std::time::Duration;

use gputally_abi::codes::State;

use crate::Nanos;

/// Whether a thread in this state is in MPI.
pub fn is_mpi(state: State) -> bool {
    matches!(state, State::Mpi | State::MpiSetup)
}

/// Whether a thread in this state waits for a device. A launch may be compiling instead.
pub fn is_device_wait(state: State) -> bool {
    matches!(state, State::GpuSync | State::GpuCopy)
}

/// Whether a thread in this state does nothing for the job, however much CPU time it burns.
pub fn may_spin(state: State) -> bool {
    use State::{OpenMpBarrier, OpenMpLock, OpenMpSerialIdle, StartupLock};
    is_mpi(state)
        || is_device_wait(state)
        || matches!(state, OpenMpSerialIdle | OpenMpBarrier | OpenMpLock | StartupLock)
}

/// One thread's slot at one moment. Values in ticks are only ever compared with each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotSample {
    /// The thread's ID in its PID namespace, or 0 if the slot is free.
    pub thread: u32,
    /// The call that the thread is in, and the tick at which it began.
    pub open: Option<(State, u64)>,
    /// When that call began.
    pub open_since: Nanos,
    /// The tick at which a call last achieved anything. A poll that finds nothing does not move it.
    pub achieved: u64,
    /// When that was.
    pub achieved_at: Nanos,
    /// The ticks in calls of MPI, in launches and in copies, once they have returned.
    pub work_ticks: u64,
    /// The tick at which the last blocking wait for a device began, of those that have returned. A query is none.
    pub waited: u64,
    /// The launches that were begun.
    pub launches: u64,
    /// The copies that were begun.
    pub copies: u64,
    /// The calls of MPI that have returned.
    pub mpi_calls: u64,
    /// The waits for a device, and polls of one, that have returned.
    pub sync_calls: u64,
    /// The time in both kinds of calls, the open one included.
    pub time_in_calls: Duration,
    /// The time in waits for a device and in copies, the open one included.
    pub time_on_device: Duration,
}

/// Dates a process's last progress.
///
/// A watchdog's query achieves something too. So a slot's date counts only if the thread has also been in
/// MPI, or has launched or copied.
#[derive(Default)]
pub struct ProgressTracker {
    /// For each slot: its date and its ticks of work, and whether each had just changed.
    slots: Vec<([u64; 2], [bool; 2])>,
}

impl ProgressTracker {
    /// The latest progress since the last call. Where the work on its devices is not `traced`, every return
    /// from a blocking wait for them is progress, in a thread that has given them work.
    pub fn update(&mut self, slots: &[SlotSample], is_traced: bool) -> Option<Nanos> {
        self.slots.resize(slots.len().max(self.slots.len()), Default::default());
        let dates = self.slots.iter_mut().zip(slots).filter_map(|((before, had_changed), slot)| {
            let waited = if is_traced || slot.launches == 0 && slot.copies == 0 { 0 } else { slot.waited };
            let now = [slot.achieved, slot.work_ticks.wrapping_add(waited)];
            let changed = [now[0] != before[0], now[1] != before[1]];
            // A reading can fall between the writes of the two, so a change holds for the next one as well.
            let is_progress = (changed[0] || had_changed[0]) && (changed[1] || had_changed[1]);
            (*before, *had_changed) = (now, changed);
            is_progress.then_some(slot.achieved_at)
        });
        dates.max()
    }
}
