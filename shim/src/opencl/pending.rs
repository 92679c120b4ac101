//! The commands of one queue that are yet to be accounted for, oldest first.
//!
//! A command's callback races with every thread that has waited for it, and none may wait for
//! another. So each holds the command while it reads the event, the first to settle it does the
//! counting, and the last to let go releases the event.

use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU16, AtomicU64, AtomicUsize};

use super::next::Next;
use crate::os::memory::{Lazy, Zeroed};

/// The most commands in flight on one queue.
const DEPTH: u64 = 1 << 17;
/// A queue that drains past this place starts again from the first, so that few pages are touched.
const REWIND: u64 = 512;

/// `QueueCommands::window` has the oldest ticket above these bits, and the number of tickets in them.
const LENGTH_BITS: u32 = 18;
/// `Command::state` has the ticket above these bits, and in them the flags and the holders.
const STATE_BITS: u32 = 18;
const WRITTEN: u64 = 1;
/// The command's call has returned, so any thread may ask after its event.
const OPEN: u64 = 2;
const SETTLED: u64 = 4;
const HOLDER: u64 = 8;
const HOLDERS: u64 = (1 << STATE_BITS) - HOLDER;

pub struct QueueCommands {
    window: AtomicU64,
    ring: Lazy<Ring>,
    pub ordinal: AtomicU16,
    pub is_in_order: AtomicBool,
    /// The end of a command that ran before all those left.
    pub floor: AtomicU64,
    /// The same moment on the device's timer.
    pub device_floor: AtomicU64,
}

#[allow(clippy::cast_possible_truncation)]
struct Ring([Command; DEPTH as usize]);

// SAFETY: atomics only.
unsafe impl Zeroed for QueueCommands {}
// SAFETY: atomics only.
unsafe impl Zeroed for Ring {}

#[repr(align(64))]
pub struct Command {
    state: AtomicU64,
    /// We own one reference to it. Null until the call returns, and if that fails.
    pub event: AtomicUsize,
    next: AtomicPtr<Next>,
    /// When its call began.
    pub entered: AtomicU64,
    /// The command does not start before this. Once it is counted, this is its end.
    pub floor: AtomicU64,
    pub device_end: AtomicU64,
    pub bytes: AtomicU64,
    pub ordinal: AtomicU16,
    /// The `Tag` of the regions that were open when its call began.
    pub regions: AtomicU16,
    /// The `Kernel` that it runs.
    pub kernel: AtomicU16,
    pub action: AtomicU8,
    /// The command runs before every command with a later ticket. Calls that overlap have no known order.
    pub leads: AtomicBool,
}

/// Keeps a command and its event from being reused.
pub struct HeldCommand {
    pub track: &'static QueueCommands,
    pub ticket: u64,
    pub command: &'static Command,
}

impl QueueCommands {
    #[inline]
    pub fn tickets(&self) -> Range<u64> {
        tickets(self.window.load(Acquire))
    }

    #[inline]
    fn command(&self, ticket: u64) -> Option<&'static Command> {
        self.ring.existing()?.0.get(usize::try_from(ticket % DEPTH).ok()?)
    }

    /// Appends a command, before the runtime is given it. `None` if there is no room.
    #[inline]
    pub fn push(&'static self, next: &'static Next, ordinal: u16, entered: u64) -> Option<HeldCommand> {
        self.ring.get()?;
        let longer = |window| (window & ((1 << LENGTH_BITS) - 1) < DEPTH).then(|| window + 1);
        let ticket = tickets(self.window.fetch_update(AcqRel, Acquire, longer).ok()?).end;
        let command = self.command(ticket)?;
        command.event.store(0, Relaxed);
        command.next.store(core::ptr::from_ref(next).cast_mut(), Relaxed);
        command.entered.store(entered, Relaxed);
        command.floor.store(entered, Relaxed);
        command.device_end.store(0, Relaxed);
        command.ordinal.store(ordinal, Relaxed);
        command.leads.store(false, Relaxed);
        command.state.store(ticket << STATE_BITS | WRITTEN | HOLDER, Release);
        Some(HeldCommand { track: self, ticket, command })
    }

    /// A command that has been written, and that is unsettled or still held.
    #[inline]
    pub fn unfinished(&self, ticket: u64) -> Option<&'static Command> {
        self.command(ticket).filter(|command| {
            let state = command.state.load(Acquire);
            is_of(state, ticket) && !is_finished(state)
        })
    }

    /// Holds an unsettled command, for its own callback.
    #[inline]
    pub fn hold(&'static self, ticket: u64) -> Option<HeldCommand> {
        self.hold_with(ticket, 0)
    }

    /// Holds an unsettled command whose call has returned.
    #[inline]
    pub fn hold_open(&'static self, ticket: u64) -> Option<HeldCommand> {
        self.hold_with(ticket, OPEN)
    }

    #[inline]
    fn hold_with(&'static self, ticket: u64, flags: u64) -> Option<HeldCommand> {
        let command = self.command(ticket)?;
        let held = |state| {
            let may =
                is_of(state, ticket) && state & (flags | SETTLED) == flags && state & HOLDERS != HOLDERS;
            may.then(|| state + HOLDER)
        };
        command.state.fetch_update(AcqRel, Acquire, held).ok()?;
        Some(HeldCommand { track: self, ticket, command })
    }

    /// Frees the places of the oldest commands, as far as they are finished.
    fn retire(&self) {
        loop {
            // A write, so that of two threads that finish neighbours at once, one sees the other's.
            let window = self.window.fetch_add(0, AcqRel);
            let Range { start, end } = tickets(window);
            let Some(oldest) = self.command(start).filter(|_| start < end) else { return };
            let state = oldest.state.load(Acquire);
            if !is_of(state, start) || !is_finished(state) {
                return;
            }
            let (floor, device_end) = (oldest.floor.load(Relaxed), oldest.device_end.load(Relaxed));
            let bounds_the_rest = oldest.leads.load(Relaxed) && device_end != 0;
            let left = end - start - 1;
            let first = if left == 0 && end % DEPTH >= REWIND { (end | (DEPTH - 1)) + 1 } else { start + 1 };
            if self.window.compare_exchange(window, first << LENGTH_BITS | left, AcqRel, Relaxed).is_ok() {
                if bounds_the_rest {
                    self.device_floor.store(device_end, Relaxed);
                    self.floor.store(floor, Release);
                }
                if left == 0 {
                    return;
                }
            }
        }
    }
}

impl HeldCommand {
    /// The loader through which the command came.
    pub fn next(&self) -> &'static Next {
        // SAFETY: `push` stored a `&'static Next` before the command could be held.
        unsafe { &*self.command.next.load(Relaxed) }
    }

    pub fn open(&self) {
        self.command.state.fetch_or(OPEN, AcqRel);
    }

    /// True for the one holder that is to count the command.
    pub fn settle(&self) -> bool {
        self.command.state.fetch_or(SETTLED, AcqRel) & SETTLED == 0
    }
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        let (next, event) = (self.next(), self.command.event.load(Acquire));
        if is_finished(self.command.state.fetch_sub(HOLDER, AcqRel) - HOLDER) {
            self.track.retire();
            if event != 0 {
                // SAFETY: the reference is ours, and nobody can hold the command again.
                unsafe { next.clReleaseEvent(event) };
            }
        }
    }
}

fn tickets(window: u64) -> Range<u64> {
    let oldest = window >> LENGTH_BITS;
    oldest..oldest + (window & ((1 << LENGTH_BITS) - 1))
}

fn is_of(state: u64, ticket: u64) -> bool {
    state & WRITTEN != 0 && state >> STATE_BITS == ticket
}

fn is_finished(state: u64) -> bool {
    state & (SETTLED | HOLDERS) == SETTLED
}

#[cfg(test)]
mod tests {
    use super::super::next::LOADERS;
    use super::*;

    fn track() -> &'static QueueCommands {
        Lazy::<QueueCommands>::new().get().unwrap()
    }

    #[test]
    fn a_full_track_refuses_until_its_oldest_command_ends() {
        let track = track();
        (0..DEPTH).for_each(|_| drop(track.push(&LOADERS[0], 0, 0).unwrap()));
        assert!(track.hold(1).unwrap().settle());
        assert!(track.push(&LOADERS[0], 0, 0).is_none());
        assert!(track.hold(0).unwrap().settle());
        assert_eq!(track.tickets(), 2..DEPTH);
        assert_eq!(track.push(&LOADERS[0], 0, 0).unwrap().ticket, DEPTH);
        assert!(track.hold(0).is_none(), "a late callback must not take the place's next command");
    }

    #[test]
    fn racing_threads_settle_each_command_once_and_leave_none_behind() {
        let (track, settled) = (track(), AtomicU64::new(0));
        let work = || {
            for _ in 0..20_000 {
                track.push(&LOADERS[0], 0, 0).unwrap().open();
                for held in track.tickets().filter_map(|ticket| track.hold_open(ticket)) {
                    settled.fetch_add(held.settle().into(), Relaxed);
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
        assert_eq!(settled.into_inner(), 80_000);
        assert!(track.tickets().is_empty());
    }
}
