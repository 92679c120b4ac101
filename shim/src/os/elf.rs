//! Reads and corrects the symbol bindings of a loaded object.

use core::ffi::{CStr, c_char};
use core::{ptr, slice};

use super::libc::{self, ObjectInfo};
use super::syscall::{self, call};

#[repr(C)]
pub struct ProgramHeader {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: usize,
}

const LOAD: u32 = 1;
const DYNAMIC: u32 = 2;
const READ_ONLY_AFTER_RELOCATION: u32 = 0x6474_e552;

const HASH: usize = 4;
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS: usize = 7;
const RELOCATIONS_SIZE: usize = 8;
const SONAME: usize = 14;
const GNU_HASH: usize = 0x6fff_fef5;

/// An object that stays loaded for `'a`.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    base: usize,
    headers: &'a [ProgramHeader],
}

impl<'a> Image<'a> {
    /// # Safety
    /// The loader described the object so, and it stays loaded for `'a`.
    pub unsafe fn new(info: &ObjectInfo) -> Self {
        // SAFETY: the caller's promise.
        let headers = unsafe { slice::from_raw_parts(info.headers, info.header_count.into()) };
        Self { base: info.base, headers }
    }

    pub fn base(self) -> usize {
        self.base
    }

    /// Whether the object's code or data holds an address.
    pub fn contains(self, address: usize) -> bool {
        self.segment_around(address).is_some()
    }

    /// Each weak reference to another object: its name, and the word that the loader filled in.
    pub fn weak_imports(self) -> impl Iterator<Item = (&'a CStr, *mut usize)> {
        const WEAK: u8 = 2;
        let count = self.value(RELOCATIONS_SIZE).unwrap_or(0) / size_of::<Relocation>();
        // SAFETY: the dynamic section gives the table's place and size.
        let table =
            self.table(RELOCATIONS).map(|first| unsafe { slice::from_raw_parts::<Relocation>(first, count) });
        let (symbols, strings) = (self.table::<Symbol>(SYMBOLS), self.table::<c_char>(STRINGS));
        table.unwrap_or_default().iter().filter_map(move |relocation| {
            // SAFETY: the loader has followed the same indices.
            let symbol = unsafe { &*symbols?.add(relocation.symbol as usize) };
            let place = ptr::with_exposed_provenance_mut::<usize>(self.base.wrapping_add(relocation.offset));
            (symbol.info >> 4 == WEAK && symbol.section == 0 && place.is_aligned()).then_some(())?;
            // SAFETY: as above.
            Some((unsafe { libc::string(strings?.add(symbol.name as usize)) }?, place))
        })
    }

    /// Each symbol that the object defines: its name, and its value in the symbol table. The loader
    /// passes over a symbol whose value is zero.
    pub fn exports(self) -> impl Iterator<Item = (&'a CStr, *mut usize)> {
        let (symbols, strings) = (self.table::<Symbol>(SYMBOLS), self.table::<c_char>(STRINGS));
        (0..self.symbol_count().unwrap_or(0)).filter_map(move |index| {
            // SAFETY: the index is within the table, and the name within the strings.
            unsafe {
                let symbol = symbols?.add(index).cast_mut();
                let name = libc::string(strings?.add((*symbol).name as usize))?;
                ((*symbol).section != 0).then_some((name, &raw mut (*symbol).value))
            }
        })
    }

    /// Makes the loader stop offering this object to those who ask for its soname.
    pub fn hide_soname(self) {
        if let Some(entry) = self.entry(SONAME) {
            // SAFETY: the name is now one letter shorter, and still a C string.
            unsafe { self.patch(entry, *entry + 1) };
        }
    }

    /// Writes a word of the object, even a read-only one, and leaves its page's protection as it was.
    ///
    /// # Safety
    /// The word is aligned, and the object works with the new value.
    pub unsafe fn patch(self, place: *mut usize, value: usize) -> bool {
        const WRITE: usize = 2;
        const PAGE_SIZE: core::ffi::c_ulong = 6;
        let page_of = |address: usize| {
            address & usize::try_from(libc::getauxval(PAGE_SIZE)).unwrap_or(0).wrapping_neg()
        };
        let page = page_of(place.addr());
        let Some(segment) = self.segment_around(place.addr()) else { return false };
        let is_frozen =
            self.headers.iter().filter(|header| header.kind == READ_ONLY_AFTER_RELOCATION).any(|header| {
                let start = self.base.wrapping_add(header.address);
                (page_of(start)..page_of(start.wrapping_add(header.size))).contains(&page)
            });
        // ELF numbers read, write and execute the other way round from `mprotect`.
        let protection = (segment.flags.reverse_bits() >> 29) as usize & if is_frozen { !WRITE } else { !0 };
        // SAFETY: the page never loses a right that it had, and the caller vouches for the word.
        unsafe {
            let protect =
                |rights| protection & WRITE != 0 || call(syscall::MPROTECT, [page, 1, rights]).is_ok();
            protect(protection | WRITE) && {
                place.write_volatile(value);
                protect(protection)
            }
        }
    }

    fn segment_around(self, address: usize) -> Option<&'a ProgramHeader> {
        let offset = address.wrapping_sub(self.base);
        self.headers
            .iter()
            .find(|header| header.kind == LOAD && offset.wrapping_sub(header.address) < header.size)
    }

    /// Only a hash table tells where the symbol table ends.
    fn symbol_count(self) -> Option<usize> {
        // SAFETY: the loader reads both kinds of table in the same way.
        unsafe {
            if let Some(table) = self.table::<u32>(HASH) {
                return Some(*table.add(1) as usize);
            }
            let table = self.table::<u32>(GNU_HASH)?;
            let [buckets, first, filter_words] = table.cast::<[u32; 3]>().read().map(|word| word as usize);
            let starts = slice::from_raw_parts(table.add(4 + 2 * filter_words), buckets);
            let last_chain = starts.iter().max()?.checked_sub(u32::try_from(first).ok()?)? as usize;
            let ends_chain = |&index: &usize| *starts.as_ptr().add(buckets + index) & 1 != 0;
            Some(first + (last_chain..usize::MAX).find(ends_chain)? + 1)
        }
    }

    /// Where the dynamic section keeps a tag's value.
    fn entry(self, tag: usize) -> Option<*mut usize> {
        let section = self.headers.iter().find(|header| header.kind == DYNAMIC)?;
        let first = ptr::with_exposed_provenance_mut::<usize>(self.base.wrapping_add(section.address));
        let tags = (0..section.size / 16).map(|index| first.wrapping_add(2 * index));
        // SAFETY: the program header gives the section's place and size.
        unsafe {
            tags.take_while(|&entry| *entry != 0).find(|&entry| *entry == tag).map(|entry| entry.add(1))
        }
    }

    fn value(self, tag: usize) -> Option<usize> {
        // SAFETY: it lies in the dynamic section.
        self.entry(tag).map(|entry| unsafe { *entry })
    }

    /// glibc adds the base to most entries in place, and musl to none.
    fn table<T>(self, tag: usize) -> Option<*const T> {
        let entry = self.value(tag)?;
        let address =
            [entry, self.base.wrapping_add(entry)].into_iter().find(|&address| self.contains(address))?;
        Some(ptr::with_exposed_provenance(address))
    }
}
