//! The rank's tables, and the counts of its messages and collectives.

use core::ffi::c_int;

use gputally_abi::Word;
use gputally_abi::mpi::communicator_flag::{UNCOUNTED, UNTRACKED, WILDCARDS};
use gputally_abi::mpi::{
    COMMUNICATORS, Communicator, Entry, Envelope, Kind, Operation, POOL_WORDS, Phase, RECEIVED, RECENT, Span,
    Tables, WORLD,
};

use super::arguments::Arguments;
use crate::process::Process;

/// Below `MPI_THREAD_MULTIPLE` one thread calls at a time, and no locked instruction is needed.
#[derive(Clone, Copy)]
pub struct Rank(pub &'static Tables);

/// Has the compiler put a branch aside, so that the other runs straight through.
#[cold]
#[inline(always)]
pub fn unlikely() {}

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
        self.0.head.thread_multiple.settled() != 0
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
        let head = &self.0.head;
        let unknown = Operation::new(Kind::Unknown, name, Envelope(0));
        let (Some(place), Some(peer), Some(tag)) =
            (self.place_at(arguments, communicator), arguments.int(peer), arguments.int(tag))
        else {
            return unknown;
        };
        let is = |value: c_int, constant: &Word| constant.settled() == value.cast_unsigned().into();
        let ([no_process, any_source, any_tag], takes_any) =
            (&head.constants, matches!(kind, Kind::Receive | Kind::Probe));
        let peer = match self.member(place, peer) {
            Some(peer) => Some(peer),
            None if is(peer, no_process) => return Operation::NOTHING,
            None if takes_any && is(peer, any_source) => None,
            None => return unknown,
        };
        let tag = match u32::try_from(tag) {
            Ok(tag) => Some(tag),
            Err(_) if takes_any && is(tag, any_tag) => None,
            Err(_) => return unknown,
        };
        Operation::new(kind, name, Envelope::new(place, peer, tag))
    }

    /// The place of the communicator that is at a position among the arguments.
    #[inline(always)]
    fn place_at(self, arguments: Arguments, position: usize) -> Option<usize> {
        self.place(arguments.communicator(&self.0.head, position)?)
    }

    #[inline(always)]
    fn member(self, place: usize, rank: c_int) -> Option<u32> {
        Some(rank.cast_unsigned()).filter(|&rank| u64::from(rank) < self.communicator(place).size.get())
    }

    /// Counts a message on one `side` of its channel, and gives it its number.
    #[inline(always)]
    pub fn count(self, message: Operation, side: usize) -> Operation {
        let envelope = message.envelope;
        if envelope.0 == 0 {
            return message;
        }
        if side == RECEIVED && (envelope.peer().is_none() || envelope.tag().is_none()) {
            self.flag(message, WILDCARDS);
            return message;
        }
        let Some(channel) = self.0.channels.find(envelope.0).or_else(|| self.open_channel(message)) else {
            return message;
        };
        let count = &channel.values()[side % 2];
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
        match self.place_at(arguments, communicator) {
            // The compiler makes shorter code for a constant place.
            Some(WORLD) => self.collective_on(WORLD, name, arguments, root),
            Some(place) => {
                unlikely();
                self.collective_on(place, name, arguments, root)
            }
            None => Operation::new(Kind::Unknown, name, Envelope(0)),
        }
    }

    #[inline(always)]
    fn collective_on(
        self,
        place: usize,
        name: usize,
        arguments: Arguments,
        root: Option<usize>,
    ) -> Operation {
        let root = root.and_then(|root| self.member(place, arguments.int(root)?));
        let communicator = self.communicator(place);
        let number = communicator.entered.get().wrapping_add(1);
        communicator.recent[usize::try_from(number).unwrap_or(0) % RECENT]
            .set(Operation::brief(name, root, number));
        communicator.entered.publish(number);
        Operation::new(Kind::Collective, name, Envelope::new(place, root, None)).numbered(number)
    }
}
