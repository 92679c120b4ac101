//! The optional part of a segment that adds up a process's calls by function and call site, and its kernels by name.
//!
//! Both tables only grow, and entry 0 of each takes whatever finds no room. One name may have several entries.

// Unpacking takes bits out of words.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

use crate::layout::NAME_WORDS;
use crate::nccl::{NCCL_PART, nccl_shape};
use crate::read::Format;
use crate::word::{AnyBits, Word, pack};

/// Entries in the table of calls.
pub const CALLS: usize = 4096;
/// Entries in the table of kernels.
pub const KERNELS: usize = 4096;
/// Words for the kernels' names.
pub const SYMBOL_WORDS: usize = 1 << 17;
/// The most bytes that are kept of a kernel's name.
pub const SYMBOL_BYTES: usize = 2048;

/// The index of the [`Tables`] among the header's parts. Its `claimed` word counts the call sites.
pub const COSTS_PART: usize = NCCL_PART + 1;

/// The whole part.
#[repr(C, align(4096))]
pub struct Tables {
    /// How much of each array is in use.
    pub head: Head,
    /// In the order of their first use.
    pub calls: [CallEntry; CALLS],
    /// The same.
    pub kernels: [KernelEntry; KERNELS],
    /// The kernels' names, each starting on a word.
    pub symbols: [Word; SYMBOL_WORDS],
}

/// The high-water marks, each of which can pass its array's length.
#[repr(C, align(64))]
pub struct Head {
    /// The last call entry that was claimed.
    pub calls: Word,
    /// The last kernel entry that was claimed.
    pub kernels: Word,
    /// The words of names that were claimed.
    pub symbols: Word,
}

/// Bits of [`CallEntry::flags`].
pub mod call_flag {
    /// The bytes of some call were known.
    pub const SIZED: u64 = 1;
    /// The bytes of some call were not known.
    pub const UNSIZED: u64 = 1 << 1;
}

/// The calls that one thread slot has made of one function from one place. Only that slot's thread writes it.
#[repr(C, align(64))]
pub struct CallEntry {
    /// As [`call_key`] gives it. Zero while the entry is being filled.
    pub key: Word,
    /// The calls' return address, or 0 where places are not told apart.
    pub caller: Word,
    /// Calls begun.
    pub count: Word,
    /// Ticks in calls that have ended.
    pub ticks: Word,
    /// The bytes of calls that have ended.
    pub bytes: Word,
    /// Bits from [`call_flag`].
    pub flags: Word,
    spare: [Word; 2],
}

/// Joins a call's [`Activity`](crate::layout::Activity) and a number that tells its thread from others, 0 for the first.
#[inline(always)]
pub const fn call_key(activity: u32, slot: usize) -> u64 {
    activity as u64 | (slot as u64) << 32
}

impl CallEntry {
    /// The word of the segment's names that names the function.
    pub fn name(&self) -> usize {
        (self.key.get() >> 8) as usize % NAME_WORDS
    }
}

/// The kernels of one name. Any thread may add to it.
#[repr(C)]
pub struct KernelEntry {
    /// The name's first word among the symbols, and from bit 32 up its bytes. Zero while the entry is being filled.
    symbol: Word,
    /// Kernels that have ended.
    pub count: Word,
    /// Their summed durations, in nanoseconds.
    pub nanos: Word,
    /// Those of them that have no duration.
    pub untimed: Word,
}

impl KernelEntry {
    /// The first word of the name, and its length in bytes.
    pub fn symbol(&self) -> (usize, usize) {
        let word = self.symbol.get();
        (word as u32 as usize % SYMBOL_WORDS, ((word >> 32) as usize).min(SYMBOL_BYTES))
    }
}

impl Tables {
    /// Enters a kernel's name, and gives the entry's index, or 0 if there is no room.
    pub fn add_kernel(&self, name: &[u8]) -> usize {
        let name = name.get(..SYMBOL_BYTES).unwrap_or(name);
        let count = name.len().div_ceil(size_of::<Word>());
        let first = self.head.symbols.add(count as u64) as usize;
        let Some(words) = self.symbols.get(first..first.saturating_add(count)) else { return 0 };
        let index = (self.head.kernels.add(1) as usize).wrapping_add(1);
        let Some(entry) = self.kernels.get(index) else { return 0 };
        pack(words, name);
        entry.symbol.publish(first as u64 | (name.len() as u64) << 32);
        index
    }
}

/// The shape of the [`Tables`], which follow NCCL's.
pub const fn costs_shape(records: usize) -> [usize; 3] {
    let [start, size, _] = nccl_shape(records);
    [start + size, size_of::<Tables>(), 1]
}

impl Format {
    /// Where the [`Tables`] start, if the segment has them.
    pub fn costs(&self) -> Option<usize> {
        (self.optional[2] == costs_shape(self.records)).then_some(self.optional[2][0])
    }
}

// SAFETY: each is made of words alone, and of padding that is never read.
unsafe impl AnyBits for Head {}
// SAFETY: as above.
unsafe impl AnyBits for CallEntry {}
// SAFETY: as above.
unsafe impl AnyBits for KernelEntry {}
