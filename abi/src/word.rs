//! The only two types that live in shared memory. Every bit pattern of both is valid.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(not(test))]
pub(crate) use core::sync::atomic::{AtomicU64, fence};

#[cfg(test)]
pub(crate) use loom::sync::atomic::{AtomicU64, fence};

/// One 64-bit value, never seen half written.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

/// A type that can be copied out of a segment as bytes.
///
/// # Safety
/// Every bit pattern is a valid value.
#[allow(unsafe_code)]
pub unsafe trait AnyBits {}

#[allow(unsafe_code)]
// SAFETY: a word is an integer.
unsafe impl AnyBits for Word {}

impl Word {
    /// Reads the value, and with it all that was written before a [`Word::publish`] of it.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    #[inline]
    pub(crate) fn peek(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Reads a value that no other thread writes meanwhile. The compiler may share or drop such reads.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn settled(&self) -> u64 {
        #[cfg(test)]
        return self.peek();
        #[cfg(not(test))]
        // SAFETY: the word is an aligned integer, and no write races with the read.
        unsafe {
            self.0.as_ptr().read()
        }
    }

    /// Writes the value, in no particular order with other writes.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Writes the value after all earlier writes.
    #[inline]
    pub fn publish(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// Adds after all earlier writes, among any number of writers. Gives the value before.
    #[inline]
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, AcqRel)
    }

    /// As [`Word::add`] but with no locked instruction, for a word that has one writer.
    #[inline]
    pub fn add_alone(&self, amount: u64) {
        self.publish(self.peek().wrapping_add(amount));
    }

    /// Raises the value to at least `floor`, after all earlier writes.
    #[inline]
    pub fn raise(&self, floor: u64) {
        self.0.fetch_max(floor, AcqRel);
    }

    /// Changes the value in one step, among any number of writers. `change` may be asked again.
    #[inline]
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) {
        let _ = self.0.fetch_update(AcqRel, Acquire, |value| Some(change(value)));
    }

    /// Writes `new` if the value is `old`, among any number of writers, and says whether it was.
    #[inline]
    pub fn replace(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, AcqRel, Acquire).is_ok()
    }

    /// Sets bits, after all earlier writes.
    #[inline]
    pub fn flag(&self, bits: u64) {
        self.0.fetch_or(bits, AcqRel);
    }

    /// Makes a change under the sequence lock that this word is. It is odd meanwhile.
    #[inline(always)]
    pub(crate) fn guard<T>(&self, change: impl FnOnce() -> T) -> T {
        let sequence = self.peek();
        self.set(sequence.wrapping_add(1));
        fence(Release);
        let result = change();
        self.publish(sequence.wrapping_add(2));
        result
    }

    /// Adds without a locked instruction, for a word that has one writer.
    #[inline]
    pub(crate) fn grow(&self, amount: u64) {
        self.set(self.peek().wrapping_add(amount));
    }
}

/// Up to `8 * WORDS` bytes, padded with NULs, in no promised encoding.
#[repr(transparent)]
pub struct Text<const WORDS: usize>([Word; WORDS]);

/// A private copy of a [`Text`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextCopy<const WORDS: usize>([[u8; 8]; WORDS]);

impl<const WORDS: usize> Text<WORDS> {
    /// Stores as much of `bytes` as fits.
    pub fn set(&self, bytes: &[u8]) {
        pack(&self.0, bytes);
    }

    /// Copies the text out.
    pub fn copy(&self) -> TextCopy<WORDS> {
        TextCopy(self.0.each_ref().map(|word| word.peek().to_ne_bytes()))
    }
}

impl<const WORDS: usize> TextCopy<WORDS> {
    /// The bytes before the first NUL.
    pub fn bytes(&self) -> &[u8] {
        until_nul(self.padded())
    }

    /// Every byte, for a value that may hold NULs.
    pub fn padded(&self) -> &[u8] {
        self.0.as_flattened()
    }
}

pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Fills `words` with `bytes`, then NULs.
pub(crate) fn pack(words: &[Word], bytes: &[u8]) {
    let mut bytes = bytes.iter().copied();
    for word in words {
        word.set(u64::from_ne_bytes(core::array::from_fn(|_| bytes.next().unwrap_or(0))));
    }
}
