//! A hash table that takes no lock, and whose memory grows with its contents.
//!
//! The table has levels, each four times the size of the last. A key has one bucket of four entries in each
//! level, and takes the first with room. A small job therefore touches only the first level's page.

use super::operation::OperationWords;
use crate::word::Word;

const BUCKET: usize = 4;
const FIRST_LEVEL_BITS: u32 = 5;

/// The entries of so many levels.
pub const fn entries_in(levels: u32) -> usize {
    (BUCKET << FIRST_LEVEL_BITS) * (((1 << (2 * levels)) - 1) / 3)
}

/// A key and its values.
#[repr(C)]
pub struct Entry {
    /// Zero while the entry is vacant.
    pub key: Word,
    /// A request's operation.
    pub operation: OperationWords,
    /// The stamp of the series of polls that last tested the request in vain.
    pub poller: Word,
}

impl Entry {
    /// The words of `operation`, in a table whose values are plain numbers.
    #[inline(always)]
    pub fn values(&self) -> &[Word; 2] {
        &self.operation.0
    }
}

/// How much of a [`Table`] is in use.
#[repr(C, align(128))]
pub struct TableHead {
    /// The entries that are taken beyond the first level.
    spilled: Word,
    /// The last level that was ever used, from 0.
    last_level: Word,
}

impl TableHead {
    /// How many of a table's `capacity` entries have ever been within reach.
    pub fn used(&self, capacity: usize) -> usize {
        entries_in(u32::try_from(self.last_level.get().min(8)).unwrap_or(0) + 1).min(capacity)
    }
}

/// `N` entries. The bits `EXTRA` of an entry's key are its owner's, and no part of the key.
#[repr(C)]
pub struct Table<const N: usize, const EXTRA: u64> {
    /// How much is in use.
    pub head: TableHead,
    /// The levels, one after the other.
    pub entries: [Entry; N],
}

impl<const N: usize, const EXTRA: u64> Table<N, EXTRA> {
    /// Empty for a level that the table lacks.
    #[inline(always)]
    fn bucket(&self, key: u64, level: u32) -> &[Entry] {
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = usize::try_from(hash >> (64 - FIRST_LEVEL_BITS - 2 * level)).unwrap_or(0);
        let first = entries_in(level) + place * BUCKET;
        self.entries.get(first..first + BUCKET).unwrap_or_default()
    }

    #[inline(always)]
    fn find_in(&self, key: u64, level: u32) -> Option<&Entry> {
        self.bucket(key, level).iter().find(|entry| entry.key.get() & !EXTRA == key)
    }

    /// The first entry of a key's first bucket, where most keys are.
    #[inline(always)]
    pub fn likeliest(&self, key: u64) -> &Entry {
        self.bucket(key, 0).first().unwrap_or(&self.entries[0])
    }

    /// Whether the key's whole bucket is vacant, and it cannot be elsewhere. The table has one writer.
    #[inline(always)]
    pub fn is_bucket_vacant(&self, key: u64) -> bool {
        self.bucket(key, 0).iter().fold(self.head.spilled.settled(), |any, entry| any | entry.key.settled())
            == 0
    }

    fn later_levels() -> impl Iterator<Item = u32> {
        (1..8).take_while(|&level| entries_in(level) < N)
    }

    /// The entry of a key, which is not zero.
    #[inline(always)]
    pub fn find(&self, key: u64) -> Option<&Entry> {
        self.find_in(key, 0).or_else(|| (self.head.spilled.get() != 0).then(|| self.find_spilled(key))?)
    }

    #[inline(never)]
    fn find_spilled(&self, key: u64) -> Option<&Entry> {
        let used = Self::later_levels().take_while(|&level| u64::from(level) <= self.head.last_level.get());
        used.filter_map(|level| self.find_in(key, level)).next()
    }

    /// Takes an entry for a key that was not found, with the values that its last key left. If other threads
    /// may write too, the table `is_shared`, and those that claim one key at once get the same entry.
    #[inline(always)]
    pub fn claim(&self, key: u64, is_shared: bool) -> Option<&Entry> {
        if !is_shared && let Some(entry) = self.bucket(key, 0).iter().find(|entry| entry.key.get() == 0) {
            entry.key.set(key);
            return Some(entry);
        }
        self.claim_anywhere(key)
    }

    #[inline(never)]
    fn claim_anywhere(&self, key: u64) -> Option<&Entry> {
        let take = |entry: &&Entry| {
            entry.key.get() == 0 && entry.key.replace(0, key) || entry.key.get() & !EXTRA == key
        };
        self.bucket(key, 0).iter().find(take).or_else(|| {
            // Too high a count only slows searches, and too low a one would hide entries.
            self.head.spilled.add(1);
            Self::later_levels().find_map(|level| {
                self.head.last_level.raise(level.into());
                self.bucket(key, level).iter().find(take)
            })
        })
    }

    /// Vacates an entry, unless another thread has changed its key word from `word`.
    #[inline(always)]
    pub fn remove(&self, entry: &Entry, word: u64, is_shared: bool) -> bool {
        if !is_shared {
            entry.key.set(0);
        } else if !entry.key.replace(word, 0) {
            return false;
        }
        if core::ptr::from_ref(entry) >= self.entries.as_ptr().wrapping_add(entries_in(1)) {
            self.head.spilled.add(u64::MAX);
        }
        true
    }

    /// Every entry that is taken.
    pub fn taken(&self) -> impl Iterator<Item = &Entry> {
        let reach = if self.head.spilled.get() == 0 { entries_in(1) } else { self.head.used(N) };
        self.entries.iter().take(reach).filter(|entry| entry.key.get() != 0)
    }
}
