//! Gives each kernel's name its entry in the segment, for every GPU adapter.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gputally_abi::costs::KERNELS;

use crate::os::memory::Zeroed;
use crate::process::{Process, ProcessPart};

/// Twice the entries, so that a search always meets a free place.
const PLACES: usize = 2 * KERNELS;
const INDEX_MASK: u64 = u16::MAX as u64;

/// A hash table whose words have a name's hash above the index of its entry.
struct KernelIndex([AtomicU64; PLACES]);

// SAFETY: zeros are free places, and no other part has that index.
unsafe impl Zeroed for KernelIndex {}
// SAFETY: as above.
unsafe impl ProcessPart for KernelIndex {
    const INDEX: usize = 4;
}

/// The index of a name's entry in the segment's table of kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kernel(pub u16);

pub fn hash(name: &[u8]) -> u64 {
    let mix = |hash: u64, word: u64| (hash ^ hash >> 29 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (words, rest) = name.as_chunks();
    let last = rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    mix(mix(words.iter().map(|&word| u64::from_ne_bytes(word)).fold(name.len() as u64, mix), last), 0)
}

impl Kernel {
    /// Takes the kernels that have no name, and those that find no room.
    pub const OTHER: Self = Self(0);

    /// Threads that race here give one name two entries, which the daemon adds up.
    pub fn named(process: Process, name: &[u8]) -> Self {
        let Some(tables) = process.cost_tables().filter(|_| !name.is_empty()) else { return Self::OTHER };
        let (places, hash) = (&process.part::<KernelIndex>().0, hash(name) & !INDEX_MASK);
        #[allow(clippy::cast_possible_truncation)]
        let mut place = (hash >> (64 - PLACES.ilog2())) as usize;
        loop {
            let known = places[place % PLACES].load(Acquire);
            if known == 0 {
                break;
            }
            if known & !INDEX_MASK == hash {
                return Self(u16::try_from(known & INDEX_MASK).unwrap_or(0));
            }
            place = place.wrapping_add(1);
        }
        let Ok(index @ 1..) = u16::try_from(tables.add_kernel(name)) else { return Self::OTHER };
        while places[place % PLACES].compare_exchange(0, hash | u64::from(index), Release, Relaxed).is_err() {
            place = place.wrapping_add(1);
        }
        Self(index)
    }
}
