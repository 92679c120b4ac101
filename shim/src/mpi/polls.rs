//! Gathers all that a thread has polled for in vain since its last progress.
//!
//! A request that was polled carries the stamp of the series of polls, so a poll that is repeated changes nothing.

use gputally_abi::mpi::operation_flag::INACTIVE;
use gputally_abi::mpi::poll_flag::{BEGAN, FAILED, NEEDS_ALL, REPEATED, STAMPED, UNKNOWN};
use gputally_abi::mpi::{Envelope, Kind, Operation, Status, Waiter, poll_stamp};

use super::arguments::Arguments;
use super::effects::{Effect, Of};
use super::library::Object;
use super::waits::{Recorder, operations};

/// A poll of more requests than this stamps them only once its series has lasted, since that costs ten times the poll.
const FEW_REQUESTS: u64 = 4;
/// How long that is, in ticks: some milliseconds.
const LASTING: u64 = 1 << 23;

impl Recorder {
    #[inline(always)]
    pub(super) fn before_poll(self, effect: Effect, arguments: Arguments) {
        let waiter = self.waiter;
        if self.status() != Some(Status::Polling) {
            self.open();
            waiter.operations.iter().for_each(|operation| operation.set(Operation::NOTHING));
            waiter.polls.set(waiter.since.get() & BEGAN);
            waiter.stamped.set(0);
            self.set_status(Status::Polling);
        }
        let differs = match effect {
            Effect::Test(of) => self.save_requests(arguments, of) != Some(false),
            Effect::GetStatus => self.save_only(arguments.handle(&self.rank.0.head, Object::Request, 0)),
            _ => {
                waiter.requests.length.set(0);
                true
            }
        };
        if differs {
            waiter.polls.set(waiter.polls.get() & !(REPEATED | STAMPED));
        }
    }

    /// Says whether the poll made progress. A test of a null or inactive request succeeds, but makes none.
    #[inline(always)]
    pub(super) fn after_poll(self, effect: Effect, name: usize, arguments: Arguments) -> bool {
        let probe = match operations(self.rank, effect, name, arguments) {
            Some([probe, _]) => probe,
            None => Operation::NOTHING,
        };
        if !arguments.found() {
            self.note_failure(effect, probe);
            return false;
        }
        let progressed = match effect {
            Effect::Test(of) => self.complete(of, arguments),
            Effect::GetStatus => self.saved().any(|handle| self.rank.note_complete(handle)),
            Effect::MatchedProbe(_) => {
                self.take_message(probe);
                true
            }
            _ => true,
        };
        if progressed || self.waiter.polls.get() & FAILED == 0 {
            self.set_status(Status::Idle);
        }
        progressed
    }

    #[inline(always)]
    fn note_failure(self, effect: Effect, probe: Operation) {
        let before = self.waiter.polls.get();
        let is_repeated = before & (NEEDS_ALL | REPEATED) == NEEDS_ALL | REPEATED;
        let needs_all = effect == Effect::Test(Of::All) && (before & FAILED == 0 || is_repeated);
        let mut polls = before & !NEEDS_ALL | FAILED | if needs_all { NEEDS_ALL } else { 0 };
        let is_modelled = match effect {
            Effect::Test(_) | Effect::GetStatus => {
                let is_due = self.waiter.requests.length.get() <= FEW_REQUESTS
                    || self.waiter.since.get().wrapping_sub(before & BEGAN) >= LASTING;
                polls |= REPEATED | if is_due { STAMPED } else { 0 };
                !is_due || before & STAMPED != 0 || self.stamp_saved()
            }
            Effect::Probe(_) | Effect::MatchedProbe(_) => self.widen(probe),
            _ => false,
        };
        self.waiter.polls.publish(if is_modelled { polls } else { polls | UNKNOWN });
    }

    /// False if a request is not modelled.
    #[inline(never)]
    fn stamp_saved(self) -> bool {
        let offset =
            core::ptr::from_ref(self.waiter).addr().wrapping_sub(self.rank.0.waiters.as_ptr().addr());
        let stamp = poll_stamp(offset / size_of::<Waiter>(), self.waiter.calls.get());
        let mut are_known = true;
        for handle in self.saved().filter(|&handle| !self.rank.is_empty(handle)) {
            let mut is_known = false;
            for entry in self.rank.entries(handle) {
                is_known = true;
                if entry.poller.get() != stamp && !entry.operation.get().has(INACTIVE) {
                    self.waiter.stamped.add_alone(1);
                    entry.poller.publish(stamp);
                }
            }
            are_known &= is_known;
        }
        are_known
    }

    /// Makes the series' probe cover `probe` too. False if no probe can.
    #[inline(always)]
    fn widen(self, probe: Operation) -> bool {
        let kept = &self.waiter.operations[0];
        let (old, new) = (kept.get().envelope, probe.envelope);
        if probe.kind() != Kind::Probe || old.0 != 0 && old.communicator() != new.communicator() {
            return false;
        }
        if old.0 == 0 {
            kept.set(probe);
        } else if old != new {
            let (peer, tag) = (
                new.peer().filter(|_| old.peer() == new.peer()),
                new.tag().filter(|_| old.tag() == new.tag()),
            );
            kept.set(Operation { envelope: Envelope::new(new.communicator(), peer, tag), ..kept.get() });
        }
        true
    }
}
