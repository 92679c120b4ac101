//! The optional part of a segment that tells which NCCL operations a process has entered.
//!
//! NCCL gives each communicator's identity, size and rank itself, and its operations end on the device, unseen.
//! So the part holds no members and no waits, but a long list of collectives: hosts run far ahead of devices.

// Unpacking takes bits out of words.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

use crate::layout::NAME_WORDS;
use crate::mpi::{MPI_PART, mpi_shape};
use crate::read::Format;
use crate::word::{AnyBits, Text, Word};

/// Places in the table of communicators.
pub const COMMUNICATORS: usize = 128;
/// The collectives that a communicator remembers.
pub const RECENT: usize = 512;

/// The index of the [`Tables`] among the header's parts. Its `claimed` word is the communicators' high-water mark.
pub const NCCL_PART: usize = MPI_PART + 1;

/// The whole part.
#[repr(C, align(4096))]
pub struct Tables {
    /// In the order in which they were made, until the table is full.
    pub communicators: [Communicator; COMMUNICATORS],
    /// For each communicator, collective `n` at `n` modulo the length.
    pub recent: [[Entry; RECENT]; COMMUNICATORS],
}

/// Bits of [`Communicator::flags`]. A place with none is being filled.
pub mod communicator_flag {
    /// The place holds a communicator.
    pub const READY: u64 = 1;
    /// The program has destroyed or aborted the communicator. Its place is taken once no other is left.
    pub const FREED: u64 = 1 << 1;
    /// Some of its operations are in graphs, whose replays are not counted.
    pub const CAPTURED: u64 = 1 << 2;
}

/// One rank of one communicator. NCCL lets one thread at a time use it.
#[repr(C, align(64))]
pub struct Communicator {
    /// Bits from [`communicator_flag`].
    pub flags: Word,
    /// NCCL's hash, which is the same for all members.
    pub id: Word,
    /// The number of members.
    pub size: Word,
    /// The rank in this communicator.
    pub rank: Word,
    /// The collectives that the rank has entered. It grows after their entries are written.
    pub entered: Word,
    /// When the rank last entered a collective, in ticks, or 0.
    pub last_collective: Word,
    /// When the rank last entered a send or a receive, in ticks, or 0.
    pub last_message: Word,
    spare: Word,
    /// NCCL's own count of each kind of collective, under the kind's name. Only the shim reads these.
    pub sequences: [Word; 8],
    /// The name that the program gave it.
    pub name: Text<8>,
}

/// Where a [`Collective`] is kept.
#[repr(transparent)]
pub struct Entry([Word; 3]);

/// One rank's part in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collective {
    /// The word of the segment's names that names the operation: `AllReduce`.
    pub operation: usize,
    /// The same for the elements' type: `ncclFloat32`.
    pub element: usize,
    /// The number of elements.
    pub count: u64,
    /// The root. It means nothing in an operation that has none.
    pub root: u32,
    /// When the rank entered the collective, in ticks.
    pub entered_at: u64,
}

impl Entry {
    /// Writes the collective.
    #[inline(always)]
    pub fn set(&self, Collective { operation, element, count, root, entered_at }: Collective) {
        self.0[0].set(u64::from(root) | (operation as u64) << 32 | (element as u64) << 48);
        self.0[1].set(count);
        self.0[2].set(entered_at);
    }

    /// Reads the collective.
    pub fn get(&self) -> Collective {
        let [what, count, entered_at] = self.0.each_ref().map(Word::peek);
        let [operation, element] = [32, 48].map(|shift| (what >> shift) as usize % NAME_WORDS);
        Collective { operation, element, count, root: what as u32, entered_at }
    }
}

/// The shape of the [`Tables`], which follow MPI's.
pub const fn nccl_shape(records: usize) -> [usize; 3] {
    let [start, size, _] = mpi_shape(records);
    [start + size, size_of::<Tables>(), 1]
}

impl Format {
    /// Where the [`Tables`] start, if the segment has them.
    pub fn nccl(&self) -> Option<usize> {
        (self.optional[1] == nccl_shape(self.records)).then_some(self.optional[1][0])
    }
}

// SAFETY: each is made of words alone.
unsafe impl AnyBits for Communicator {}
// SAFETY: as above.
unsafe impl AnyBits for Entry {}
