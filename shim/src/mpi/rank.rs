//! The rank's tables, and the counts of its messages and collectives.

use core::ffi::c_int;

use gputally_abi::Word;
use gputally_abi::mpi::communicator_flag::{UNCOUNTED, UNTRACKED, WILDCARDS};
use gputally_abi::mpi::{
    COMMUNICATORS, Communicator, Entry, Envelope, Kind, Operation, POOL_WORDS, Phase, RECEIVED, RECENT, SENT,
    Span, Tables,
};

use super::arguments::Arguments;
use crate::process::Process;

/// Below `MPI_THREAD_MULTIPLE` one thread calls at a time, and no locked instruction is needed.
#[derive(Clone, Copy)]
pub struct Rank(pub &'static Tables);

impl Rank {
    /// The process's tables, while they are kept.
    pub fn running() -> Option<Self> {
        Process::existing()?.mpi_tables().map(Self).filter(|rank| rank.is_running())
    }

    #[inline(always)]
    pub fn is_running(self) -> bool {
        self.0.head.phase.get() == Phase::Running as u64
    }

    /// Stops keeping the tables.
    #[cold]
    pub fn give_up(self, reason: Phase) {
        self.0.head.phase.replace(Phase::Running as u64, reason as u64);
    }

    #[inline(always)]
    pub fn is_shared(self) -> bool {
        self.0.head.thread_multiple.get() != 0
    }

    #[inline(always)]
    pub fn communicator(self, place: usize) -> &'static Communicator {
        &self.0.communicators[place % COMMUNICATORS]
    }

    /// Sets flags of an operation's communicator.
    #[inline(always)]
    pub fn flag(self, operation: Operation, bits: u64) {
        let place = operation.envelope.communicator();
        let flags = &self.communicator(place).flags;
        if place != 0 && flags.get() & bits != bits {
            flags.flag(bits);
        }
    }

    /// Owns up to an operation that may or may not have been posted, and may or may not be over.
    #[cold]
    pub fn distrust(self, operation: Operation) {
        self.flag(operation, UNCOUNTED | UNTRACKED);
    }

    /// The words of a span that are in use.
    #[inline(always)]
    pub fn words(self, span: &Span) -> &'static [Word] {
        let [start, length] =
            [&span.start, &span.length].map(|word| usize::try_from(word.get()).unwrap_or(0));
        self.0.pool.get(start..start.wrapping_add(length)).unwrap_or_default()
    }

    /// Gives a span a length, or 0 if the pool has no room. Its words stay only if it need not grow.
    #[inline(always)]
    pub fn resize(self, span: &Span, length: usize) -> bool {
        let fits = length as u64 <= span.capacity.get() || self.grow(span, length);
        span.length.set(if fits { length as u64 } else { 0 });
        fits
    }

    #[cold]
    fn grow(self, span: &Span, length: usize) -> bool {
        let (used, capacity) = (&self.0.head.pool, length.min(POOL_WORDS).next_power_of_two().max(8) as u64);
        let has_room = |start: u64| start.saturating_add(capacity) <= POOL_WORDS as u64;
        // One call that is too large leaves the rest of the pool to others.
        let start = (length <= POOL_WORDS / 4 && has_room(used.get())).then(|| used.add(capacity));
        let Some(start) = start.filter(|&start| has_room(start)) else { return false };
        span.start.set(start);
        span.capacity.set(capacity);
        true
    }

    /// The send, receive or probe whose peer, tag and communicator are at these positions. It is not counted yet.
    #[inline(always)]
    pub fn message(
        self,
        kind: Kind,
        name: usize,
        arguments: Arguments,
        [peer, tag, communicator]: [usize; 3],
    ) -> Operation {
        let known = || {
            let place = self.place(arguments.communicator(&self.0.head, communicator)?)?;
            let (peer, tag) = (arguments.int(peer)?, arguments.int(tag)?);
            let is = |value: c_int, constant: usize| {
                self.0
                    .head
                    .constants
                    .get(constant)
                    .is_some_and(|word| word.get() == value.cast_unsigned().into())
            };
            let takes_any = matches!(kind, Kind::Receive | Kind::Probe);
            let peer = match self.member(place, peer) {
                Some(peer) => Some(peer),
                None if is(peer, 0) => return Some(Operation::NOTHING),
                None => (takes_any && is(peer, 1)).then_some(None)?,
            };
            let tag = if tag >= 0 {
                Some(tag.cast_unsigned())
            } else {
                (takes_any && is(tag, 2)).then_some(None)?
            };
            Some(Operation::new(kind, name, Envelope::new(place, peer, tag)))
        };
        known().unwrap_or(Operation::new(Kind::Unknown, name, Envelope(0)))
    }

    #[inline(always)]
    fn member(self, place: usize, rank: c_int) -> Option<u32> {
        Some(rank.cast_unsigned()).filter(|&rank| u64::from(rank) < self.communicator(place).size.get())
    }

    /// Counts a message in its channel, and gives it its number. A probe counts as the receive that it stands for.
    #[inline(always)]
    pub fn count(self, message: Operation) -> Operation {
        let envelope = message.envelope;
        let side = match message.kind() {
            Kind::Send | Kind::SynchronousSend => SENT,
            Kind::Receive | Kind::Probe if envelope.peer().is_some() && envelope.tag().is_some() => RECEIVED,
            Kind::Receive | Kind::Probe => {
                self.flag(message, WILDCARDS);
                return message;
            }
            _ => return message,
        };
        let Some(channel) = self.0.channels.find(envelope.0).or_else(|| self.open_channel(message)) else {
            return message;
        };
        let count = &channel.values()[side];
        if self.is_shared() {
            return message.numbered(count.add(1).wrapping_add(1));
        }
        let number = count.get().wrapping_add(1);
        count.set(number);
        message.numbered(number)
    }

    #[cold]
    fn open_channel(self, message: Operation) -> Option<&'static Entry> {
        if self.communicator(message.envelope.communicator()).flags.get() & UNCOUNTED != 0 {
            return None;
        }
        let channel = self.0.channels.claim(message.envelope.0, self.is_shared());
        if channel.is_none() {
            self.flag(message, UNCOUNTED);
        }
        channel
    }

    /// Counts the collective whose communicator and root are at these positions. MPI lets only one thread at a
    /// time enter a communicator's collectives.
    #[inline(always)]
    pub fn collective(
        self,
        name: usize,
        arguments: Arguments,
        communicator: usize,
        root: Option<usize>,
    ) -> Operation {
        let Some(place) =
            arguments.communicator(&self.0.head, communicator).and_then(|handle| self.place(handle))
        else {
            return Operation::new(Kind::Unknown, name, Envelope(0));
        };
        let root = root.and_then(|root| self.member(place, arguments.int(root)?));
        let communicator = self.communicator(place);
        let number = communicator.entered.get().wrapping_add(1);
        communicator.recent[usize::try_from(number).unwrap_or(0) % RECENT]
            .set(Operation::brief(name, root, number));
        communicator.entered.publish(number);
        Operation::new(Kind::Collective, name, Envelope::new(place, root, None)).numbered(number)
    }
}
