//! Looks names up in one loaded object's symbol table. Unlike `dlsym`, this takes no memory, leaves
//! no error behind and does not go on to other objects.

use core::ffi::{CStr, c_char};
use core::ops::Range;
use core::slice;

use super::libc;

#[repr(C)]
pub struct Symbol {
    pub name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

/// The hash by which GNU's tables find a name.
pub const fn hash(name: &[u8]) -> u32 {
    let (mut hash, mut rest) = (5381_u32, name);
    while let [byte, tail @ ..] = rest {
        (hash, rest) = (hash.wrapping_mul(33).wrapping_add(*byte as u32), tail);
    }
    hash
}

/// The hash by which the older System V tables find a name.
fn system_v_hash(name: &[u8]) -> u32 {
    let step = |hash: u32, &byte: &u8| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
    };
    name.iter().fold(0, step)
}

#[derive(Clone, Copy)]
pub enum Index<'a> {
    Gnu { filter: &'a [u64], shift: u32, buckets: &'a [u32], first: u32, chains: *const u32 },
    SystemV { buckets: &'a [u32], chains: &'a [u32] },
}

impl Index<'_> {
    /// # Safety
    /// `table` is a loaded object's `DT_GNU_HASH`.
    pub unsafe fn gnu(table: *const u32) -> Self {
        // SAFETY: the caller's promise, and that is the table's format.
        unsafe {
            let [buckets, first, words, shift] = table.cast::<[u32; 4]>().read();
            let filter = slice::from_raw_parts(table.add(4).cast::<u64>(), words as usize);
            let buckets = slice::from_raw_parts(filter.as_ptr_range().end.cast::<u32>(), buckets as usize);
            Self::Gnu { filter, shift, buckets, first, chains: buckets.as_ptr_range().end }
        }
    }

    /// # Safety
    /// `table` is a loaded object's `DT_HASH`.
    pub unsafe fn system_v(table: *const u32) -> Self {
        // SAFETY: the caller's promise, and that is the table's format.
        unsafe {
            let buckets = slice::from_raw_parts(table.add(2), *table as usize);
            let chains = slice::from_raw_parts(buckets.as_ptr_range().end, *table.add(1) as usize);
            Self::SystemV { buckets, chains }
        }
    }
}

/// The symbol table of an object that stays loaded for `'a`.
#[derive(Clone, Copy)]
pub struct Symbols<'a> {
    pub(super) table: *const Symbol,
    pub(super) strings: *const c_char,
    pub(super) index: Index<'a>,
}

impl Symbols<'_> {
    /// A quick test that rules out most names which the object does not define.
    #[inline]
    pub fn may_define(&self, hash: u32) -> bool {
        let Index::Gnu { filter, shift, .. } = self.index else { return true };
        let bits = 1 << (hash % 64) | 1 << (hash.wrapping_shr(shift) % 64);
        filter
            .get((hash / 64) as usize & filter.len().wrapping_sub(1))
            .is_some_and(|word| word & bits == bits)
    }

    /// Shows `found` the value's place for each version of a function that the object defines.
    pub fn each_function_named(&self, name: &CStr, found: impl FnMut(*mut usize)) {
        self.each_function(hash(name.to_bytes()), || name.to_bytes(), found);
    }

    /// The same, for a name that is spelled out only if its [`hash`] matches.
    pub fn each_function<Name: AsRef<[u8]>>(
        &self,
        hash: u32,
        name: impl Fn() -> Name,
        found: impl FnMut(*mut usize),
    ) {
        const FUNCTION: u8 = 2;
        self.each(hash, name, |kind| kind == FUNCTION, found);
    }

    /// Whether the object defines a function or a variable of that name.
    pub fn defines(&self, name: &CStr) -> bool {
        let (hash, mut is_defined) = (hash(name.to_bytes()), false);
        if self.may_define(hash) {
            self.each(hash, || name.to_bytes(), |_| true, |_| is_defined = true);
        }
        is_defined
    }

    fn each<Name: AsRef<[u8]>>(
        &self,
        hash: u32,
        name: impl Fn() -> Name,
        is_wanted: fn(u8) -> bool,
        mut found: impl FnMut(*mut usize),
    ) {
        // SAFETY: the index is from the hash table, and the name's offset from the symbol.
        let mut consider = |index: usize, name: &Name| unsafe {
            let symbol = self.table.add(index).cast_mut();
            let is_named = || libc::bytes(self.strings.add((*symbol).name as usize)) == name.as_ref();
            if (*symbol).section != 0 && is_wanted((*symbol).info & 0xf) && is_named() {
                found(&raw mut (*symbol).value);
            }
        };
        let bucket =
            |buckets: &[u32], hash: u32| buckets.get((hash as usize).checked_rem(buckets.len())?).copied();
        match self.index {
            Index::Gnu { buckets, .. } => {
                let chain = self.gnu_chain(bucket(buckets, hash).unwrap_or(0));
                chain
                    .filter(|(_, theirs)| theirs | 1 == hash | 1)
                    .for_each(|(index, _)| consider(index, &name()));
            }
            Index::SystemV { buckets, chains } => {
                let name = name();
                let first = bucket(buckets, system_v_hash(name.as_ref()));
                let chain = core::iter::successors(first, |&index| chains.get(index as usize).copied());
                chain.take_while(|&index| index != 0).for_each(|index| consider(index as usize, &name));
            }
        }
    }

    /// The addresses that the table takes up.
    pub fn bytes(&self) -> Range<usize> {
        // Only the hash table tells where the symbols end.
        let count = match self.index {
            Index::Gnu { buckets, .. } => {
                let last = self.gnu_chain(buckets.iter().copied().max().unwrap_or(0)).last();
                last.map_or(0, |(index, _)| index.wrapping_add(1))
            }
            Index::SystemV { chains, .. } => chains.len(),
        };
        self.table.addr()..self.table.wrapping_add(count).addr()
    }

    /// The index and hash of each symbol of the chain that starts at an index. The last hash is odd.
    fn gnu_chain(&self, start: u32) -> impl Iterator<Item = (usize, u32)> {
        let index = self.index;
        let link = move |symbol: u32| {
            let Index::Gnu { first, chains, .. } = index else { return None };
            // SAFETY: the table has a word for each symbol from `first` on.
            Some((symbol, unsafe { *chains.add(symbol.checked_sub(first)? as usize) }))
        };
        let next =
            move |&(symbol, hash): &(u32, u32)| (hash & 1 == 0).then(|| link(symbol.wrapping_add(1)))?;
        let chain = core::iter::successors((start != 0).then(|| link(start)).flatten(), next);
        chain.map(|(symbol, hash)| (symbol as usize, hash))
    }
}
