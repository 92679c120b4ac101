//! Fixed storage that any thread may use at any time, without a lock.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::os::memory::Zeroed;

const FREE: usize = 0;
const RESERVED: usize = 1;

/// Values by address, searched in order up to the most that were ever in use at once.
///
/// A value keeps what its last user left in it.
pub struct Table<T, const N: usize> {
    used: AtomicUsize,
    keys: [AtomicUsize; N],
    pub values: [T; N],
}

// SAFETY: no entry in use, and zeroed values.
unsafe impl<T: Zeroed, const N: usize> Zeroed for Table<T, N> {}

/// A place in a [`Table`].
pub struct Entry<'a, T> {
    pub index: usize,
    pub value: &'a T,
    key: &'a AtomicUsize,
    seen: usize,
}

impl<T, const N: usize> Table<T, N> {
    /// Every place that was ever used, free or not.
    #[inline]
    pub fn places(&self) -> impl Iterator<Item = Entry<'_, T>> {
        let places = self.keys.iter().zip(&self.values).take(self.used.load(Acquire)).enumerate();
        places.map(|(index, (key, value))| Entry { index, value, key, seen: key.load(Acquire) })
    }

    #[inline]
    pub fn all(&self, key: usize) -> impl Iterator<Item = Entry<'_, T>> {
        self.places().filter(move |entry| entry.key() == Some(key))
    }

    #[inline]
    pub fn find(&self, key: usize) -> Option<Entry<'_, T>> {
        self.all(key).next()
    }

    /// Takes a free place that is `usable`, or else a new one. Nobody finds it until it is published.
    pub fn reserve(&self, usable: impl Fn(&T) -> bool) -> Option<Entry<'_, T>> {
        loop {
            let mut free = self.places().filter(|entry| entry.seen == FREE && usable(entry.value));
            if let Some(entry) = free.find_map(Entry::take) {
                return Some(entry);
            }
            self.used.fetch_update(AcqRel, Acquire, |used| (used < N).then_some(used + 1)).ok()?;
        }
    }
}

impl<T> Entry<'_, T> {
    pub fn key(&self) -> Option<usize> {
        (self.seen > RESERVED).then_some(self.seen)
    }

    /// Reserves the place, if it has not changed hands since it was found.
    pub fn take(self) -> Option<Self> {
        let is_ours =
            self.seen != RESERVED && self.key.compare_exchange(self.seen, RESERVED, AcqRel, Relaxed).is_ok();
        is_ours.then_some(Self { seen: RESERVED, ..self })
    }

    /// Lets a reserved place be found.
    pub fn publish(&self, key: usize) {
        self.key.store(key, Release);
    }

    /// Frees the place. False if another thread did so first.
    pub fn free(&self) -> bool {
        self.key.compare_exchange(self.seen, FREE, AcqRel, Relaxed).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::memory::Lazy;

    struct Nothing;
    // SAFETY: it has no bytes.
    unsafe impl Zeroed for Nothing {}

    #[test]
    fn a_full_table_refuses_until_a_place_is_freed() {
        let table = Lazy::<Table<Nothing, 2>>::new().get().unwrap();
        for key in [0x10, 0x20] {
            table.reserve(|_| true).unwrap().publish(key);
        }
        assert!(table.reserve(|_| true).is_none());

        let (once, again) = (table.find(0x20).unwrap(), table.find(0x20).unwrap());
        assert!(once.free() && !again.free());
        assert!(table.reserve(|_| false).is_none());
        assert_eq!(table.reserve(|_| true).unwrap().index, 1);
        assert!(table.find(0x20).is_none() && table.find(RESERVED).is_none());
    }
}
