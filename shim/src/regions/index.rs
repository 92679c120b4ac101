//! Numbers things in the order of their first use, without a lock.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicU16, AtomicU64};

/// A thing is known by its hash alone. Among a few thousand, no two share one by chance.
#[derive(Clone, Copy)]
pub struct Hash(u64);

impl Hash {
    #[inline(always)]
    pub fn of_words(words: impl IntoIterator<Item = u64>) -> Self {
        Self(words.into_iter().fold(0x243f_6a88_85a3_08d3, mix).max(1))
    }

    #[inline(always)]
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let (whole, rest) = bytes.as_chunks();
        // A 1 and then the remaining bytes, as a big-endian number. Two reads that overlap take four or more.
        let last = match (rest.first_chunk(), rest.last_chunk()) {
            (Some(&first), Some(&last)) => {
                (1 << 32 | u64::from(u32::from_be_bytes(first))) << (8 * (rest.len() - 4))
                    | u64::from(u32::from_be_bytes(last))
            }
            _ => rest.iter().fold(1, |word, &byte| word << 8 | u64::from(byte)),
        };
        Self::of_words(whole.iter().map(|&chunk| u64::from_le_bytes(chunk)).chain([last]))
    }

    pub fn bits(self) -> u64 {
        self.0
    }
}

#[inline(always)]
#[allow(clippy::cast_possible_truncation)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Room for `N` things. `HINTS` is a few times that. It starts as zeros.
#[repr(C)]
pub struct Index<const N: usize, const HINTS: usize> {
    /// A hash table of numbers plus one. A thing is here once its entry is written.
    hints: [AtomicU16; HINTS],
    /// Filled from the start, so that threads that race for one thing get one number.
    hashes: [AtomicU64; N],
}

impl<const N: usize, const HINTS: usize> Index<N, HINTS> {
    #[inline(always)]
    fn probes(&self, hash: Hash) -> impl Iterator<Item = &AtomicU16> {
        let first = usize::try_from(hash.0 % HINTS as u64).unwrap_or(0);
        (first..first + HINTS).map(|at| &self.hints[at % HINTS])
    }

    #[inline(always)]
    pub fn find(&self, hash: Hash) -> Option<usize> {
        let mut numbers = self.probes(hash).map_while(|hint| usize::from(hint.load(Acquire)).checked_sub(1));
        numbers.find(|&number| self.hashes.get(number).is_some_and(|known| known.load(Relaxed) == hash.0))
    }

    /// The thing's number, or `None` if there is no room. `write` fills in its entry first, and is
    /// told whether it is the first to do so: each thread that races here writes the same.
    #[inline(always)]
    pub fn find_or_add(&self, hash: Hash, write: impl FnOnce(usize, bool)) -> Option<usize> {
        self.find(hash).or_else(|| self.add(hash, write))
    }

    #[cold]
    fn add(&self, hash: Hash, write: impl FnOnce(usize, bool)) -> Option<usize> {
        let (number, is_first) = self.hashes.iter().enumerate().find_map(|(number, place)| {
            let before = match place.load(Acquire) {
                0 => place.compare_exchange(0, hash.0, AcqRel, Acquire).unwrap_or_else(|other| other),
                other => other,
            };
            (before == 0 || before == hash.0).then_some((number, before == 0))
        })?;
        write(number, is_first);
        let own = u16::try_from(number + 1).ok()?;
        let is_placed = |hint: &AtomicU16| {
            hint.compare_exchange(0, own, AcqRel, Acquire).err().is_none_or(|at| at == own)
        };
        self.probes(hash).any(is_placed).then_some(number)
    }
}
