//! How operations and members are packed into words.

// Unpacking takes bits out of words.
#![allow(clippy::cast_possible_truncation)]

use super::COMMUNICATORS;
use crate::codes::codes;
use crate::layout::NAME_WORDS;
use crate::word::Word;

codes! {
    /// What an operation does.
    enum Kind {
        /// No operation, as with `MPI_PROC_NULL`.
        Nothing = 0,
        /// Something that is not modelled.
        Unknown = 1,
        /// A send that may complete before its receive is posted.
        Send = 2,
        /// A send that cannot.
        SynchronousSend = 3,
        /// A receive.
        Receive = 4,
        /// A probe.
        Probe = 5,
        /// A collective, or the creation of a communicator.
        Collective = 6,
    }
}

/// Bits of a request's [`Operation`].
pub mod operation_flag {
    /// The request outlives its completion.
    pub const PERSISTENT: u64 = 1 << 3;
    /// The request is not started, or is complete.
    pub const INACTIVE: u64 = 1 << 4;
    /// A wait for the handle may not need this operation: the request was cancelled, or shares its handle.
    pub const DOUBTFUL: u64 = 1 << 5;
    /// The request has a second operation.
    pub const PAIRED: u64 = 1 << 6;
}

const ANY_PEER: u32 = (1 << 22) - 1;
const NUMBER_SHIFT: u32 = 24;
const BRIEF_NUMBER_SHIFT: u32 = 35;

/// A communicator's place, a rank in that communicator and a tag. It is zero only for place 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Envelope(pub u64);

impl Envelope {
    /// `None` is a wildcard, or the lack of a root or a tag.
    #[inline(always)]
    pub fn new(communicator: usize, peer: Option<u32>, tag: Option<u32>) -> Self {
        let (peer, tag) = (u64::from(peer.unwrap_or(ANY_PEER)), u64::from(tag.unwrap_or(u32::MAX)));
        Self(peer | (communicator as u64) << 22 | tag << 32)
    }

    /// The place in the table of communicators.
    #[inline(always)]
    pub fn communicator(self) -> usize {
        (self.0 >> 22) as usize % COMMUNICATORS
    }

    /// The destination, the source or the root.
    #[inline(always)]
    pub fn peer(self) -> Option<u32> {
        Some(self.0 as u32 & ANY_PEER).filter(|&peer| peer != ANY_PEER)
    }

    /// The tag.
    #[inline(always)]
    pub fn tag(self) -> Option<u32> {
        Some((self.0 >> 32) as u32).filter(|&tag| tag != u32::MAX)
    }
}

/// One half of a message, or one rank's part in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Where the operation goes.
    pub envelope: Envelope,
    /// From the lowest bit: the [`Kind`], [flags](operation_flag), the call's name and the number's low bits.
    pub details: u64,
}

impl Operation {
    /// No operation.
    pub const NOTHING: Self = Self { envelope: Envelope(0), details: 0 };

    /// `name` is a word of the segment's names.
    #[inline(always)]
    pub fn new(kind: Kind, name: usize, envelope: Envelope) -> Self {
        Self { envelope, details: kind as u64 | (name as u64) << 8 }
    }

    /// What the operation does.
    #[inline(always)]
    pub fn kind(self) -> Kind {
        Kind::from_code(self.details & 7).unwrap_or(Kind::Unknown)
    }

    /// The word of the segment's names that names the call.
    #[inline(always)]
    pub fn name(self) -> usize {
        (self.details >> 8) as usize % NAME_WORDS
    }

    /// Whether any of these flags is set.
    #[inline(always)]
    pub fn has(self, flags: u64) -> bool {
        self.details & flags != 0
    }

    /// The operation with more flags.
    #[inline(always)]
    pub fn with(self, flags: u64) -> Self {
        Self { details: self.details | flags, ..self }
    }

    /// The operation without some flags.
    #[inline(always)]
    pub fn without(self, flags: u64) -> Self {
        Self { details: self.details & !flags, ..self }
    }

    /// The operation with its place on its communicator or in its channel.
    #[inline(always)]
    pub fn numbered(self, number: u64) -> Self {
        Self { details: self.details & ((1 << NUMBER_SHIFT) - 1) | number << NUMBER_SHIFT, ..self }
    }

    /// The whole number, given the count that it was taken from, as that is now.
    pub fn number(self, count: u64) -> Option<u64> {
        let later = count.wrapping_sub(self.details >> NUMBER_SHIFT) & u64::MAX >> NUMBER_SHIFT;
        count.checked_sub(later).filter(|&number| number > 0)
    }

    /// A collective in one word: its root, its name and its number's low bits.
    #[inline(always)]
    pub fn brief(name: usize, root: Option<u32>, number: u64) -> u64 {
        u64::from(root.unwrap_or(ANY_PEER)) | (name as u64) << 22 | number << BRIEF_NUMBER_SHIFT
    }

    /// The collective of that number on a communicator, if `brief` is of it.
    pub fn from_brief(brief: u64, communicator: usize, number: u64) -> Option<Self> {
        let envelope = Envelope::new(communicator, Envelope(brief).peer(), None);
        let operation = Self::new(Kind::Collective, (brief >> 22) as usize % NAME_WORDS, envelope);
        ((brief ^ number << BRIEF_NUMBER_SHIFT) >> BRIEF_NUMBER_SHIFT == 0)
            .then(|| operation.numbered(number))
    }
}

/// Where an [`Operation`] is kept.
#[repr(transparent)]
pub struct OperationWords(pub(super) [Word; 2]);

impl OperationWords {
    /// Reads the operation.
    #[inline(always)]
    pub fn get(&self) -> Operation {
        Operation { details: self.0[1].peek(), envelope: Envelope(self.0[0].peek()) }
    }

    /// Writes the operation.
    #[inline(always)]
    pub fn set(&self, operation: Operation) {
        self.0[0].set(operation.envelope.0);
        self.0[1].set(operation.details);
    }
}

/// The world ranks `first`, `first + stride` and so on. No number in it passes [`MAX_RANKS`](super::MAX_RANKS).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Run {
    pub first: i32,
    pub count: i32,
    pub stride: i32,
}

impl Run {
    /// The run as a word.
    pub fn encode(self) -> u64 {
        (i64::from(self.first) | i64::from(self.count) << 21 | i64::from(self.stride) << 42).cast_unsigned()
    }

    /// The run in a word.
    pub fn decode(word: u64) -> Self {
        let (word, mask) = (word.cast_signed(), i64::from(super::MAX_RANKS));
        Self { first: (word & mask) as i32, count: (word >> 21 & mask) as i32, stride: (word >> 42) as i32 }
    }
}
