//! Reads and corrects the symbol bindings of a loaded object.

use core::ffi::{CStr, c_char};
use core::ops::Range;
use core::{ptr, slice};

use super::libc::{self, ObjectInfo};
use super::symbols::{Index, Symbol, Symbols};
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
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: usize,
}

const LOAD: u32 = 1;
const DYNAMIC: u32 = 2;
const READ_ONLY_AFTER_RELOCATION: u32 = 0x6474_e552;

const CALL_RELOCATIONS_SIZE: usize = 2;
const HASH: usize = 4;
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS: usize = 7;
const RELOCATIONS_SIZE: usize = 8;
const SONAME: usize = 14;
const RPATH: usize = 15;
const CALL_RELOCATIONS: usize = 23;
const RUNPATH: usize = 29;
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

    /// From the object's first address to its last.
    pub fn extent(self) -> Range<usize> {
        let loaded = || self.headers.iter().filter(|header| header.kind == LOAD);
        let start = loaded().map(|header| header.address).min().unwrap_or(0);
        let end = loaded().map(|header| header.address.wrapping_add(header.size)).max().unwrap_or(0);
        self.base.wrapping_add(start)..self.base.wrapping_add(end)
    }

    /// Whether the object is the program itself.
    pub fn is_program(self) -> bool {
        const PROGRAM_HEADERS: core::ffi::c_ulong = 3;
        libc::getauxval(PROGRAM_HEADERS) == self.headers.as_ptr().addr() as u64
    }

    pub fn symbols(self) -> Option<Symbols<'a>> {
        // SAFETY: the dynamic section says which kind of table each is.
        let index = unsafe {
            self.table(GNU_HASH).map(|it| Index::gnu(it)).or_else(|| Some(Index::system_v(self.table(HASH)?)))
        };
        Some(Symbols { table: self.table(SYMBOLS)?, strings: self.table(STRINGS)?, index: index? })
    }

    /// The address of a function that this very object defines.
    pub fn function(self, name: &CStr) -> Option<usize> {
        let mut address = None;
        // SAFETY: the word is in the symbol table.
        self.symbols()?.each_function_named(name, |value| address = Some(unsafe { value.read_volatile() }));
        address.map(|value| self.base.wrapping_add(value))
    }

    /// Whether this very object defines a function or a variable.
    pub fn defines(self, name: &CStr) -> bool {
        self.symbols().is_some_and(|symbols| symbols.defines(name))
    }

    /// Each word that the loader fills with a symbol's address, and the symbol's name.
    pub fn references(self) -> impl Iterator<Item = (&'a CStr, *mut usize)> {
        // An address in data, one in the global offset table, and one for calls.
        const KINDS: [u32; 3] = if cfg!(target_arch = "x86_64") { [1, 6, 7] } else { [257, 1025, 1026] };
        let relocations = |place, size| {
            let count = self.value(size).unwrap_or(0) / size_of::<Relocation>();
            // SAFETY: the dynamic section gives the table's place and size.
            self.table(place)
                .map_or(&[][..], |first| unsafe { slice::from_raw_parts::<Relocation>(first, count) })
        };
        let (data, calls) = (
            relocations(RELOCATIONS, RELOCATIONS_SIZE),
            relocations(CALL_RELOCATIONS, CALL_RELOCATIONS_SIZE),
        );
        let (symbols, strings) = (self.table::<Symbol>(SYMBOLS), self.table::<c_char>(STRINGS));
        data.iter().chain(calls).filter(|it| KINDS.contains(&it.kind)).filter_map(move |relocation| {
            let place = ptr::with_exposed_provenance_mut::<usize>(self.base.wrapping_add(relocation.offset));
            // SAFETY: the loader has followed the same indices.
            let name = unsafe {
                libc::string(strings?.add((*symbols?.add(relocation.symbol as usize)).name as usize))
            };
            name.zip(place.is_aligned().then_some(place))
        })
    }

    /// The directories in which the loader looks for this object's own libraries, as the linker wrote them.
    pub fn search_path(self) -> impl Iterator<Item = &'a [u8]> {
        let entry = self.value(RUNPATH).or_else(|| self.value(RPATH)).zip(self.table::<c_char>(STRINGS));
        // SAFETY: the loader has read the same string.
        let list = entry.map(|(offset, strings)| unsafe { libc::bytes(strings.add(offset)) });
        list.unwrap_or_default().split(|&byte| byte == b':').filter(|directory| !directory.is_empty())
    }

    /// Makes the loader stop offering this object to those who ask for its soname.
    pub fn hide_soname(self) {
        if let Some(entry) = self.entry(SONAME) {
            // SAFETY: the name is now one letter shorter, and still a C string.
            unsafe { self.patch(entry, *entry + 1) };
        }
    }

    /// Makes the loader offer this object to those who ask for `name`, in place of its soname.
    pub fn set_soname(self, name: &'static CStr) {
        if let Some((entry, strings)) = self.entry(SONAME).zip(self.table::<c_char>(STRINGS)) {
            // SAFETY: the loader adds the entry to the address of the strings, and finds a C string there.
            unsafe { self.patch(entry, name.as_ptr().addr().wrapping_sub(strings.addr())) };
        }
    }

    /// Writes a word of the object, even a read-only one.
    ///
    /// # Safety
    /// The word is aligned, and the object works with the new value.
    pub unsafe fn patch(self, place: *mut usize, value: usize) {
        // SAFETY: the word is writable meanwhile, and the caller vouches for it.
        self.while_writable(place.addr()..place.wrapping_add(1).addr(), || unsafe {
            place.write_volatile(value)
        });
    }

    /// Runs `write` while some bytes of one segment are writable, and then restores their protection.
    /// Gives false if they cannot be made writable.
    pub fn while_writable(self, bytes: Range<usize>, write: impl FnOnce()) -> bool {
        const WRITE: usize = 2;
        const PAGE_SIZE: core::ffi::c_ulong = 6;
        let page_of = |address: usize| {
            address & usize::try_from(libc::getauxval(PAGE_SIZE)).unwrap_or(0).wrapping_neg()
        };
        let page = page_of(bytes.start);
        let Some(segment) = self.segment_around(bytes.start) else { return false };
        let is_frozen =
            self.headers.iter().filter(|header| header.kind == READ_ONLY_AFTER_RELOCATION).any(|header| {
                let start = self.base.wrapping_add(header.address);
                (page_of(start)..page_of(start.wrapping_add(header.size))).contains(&page)
            });
        // ELF numbers read, write and execute the other way round from `mprotect`.
        let protection = (segment.flags.reverse_bits() >> 29) as usize & if is_frozen { !WRITE } else { !0 };
        let protect = |rights| {
            // SAFETY: the pages never lose a right that they had.
            protection & WRITE != 0
                || unsafe { call(syscall::MPROTECT, [page, bytes.end.wrapping_sub(page), rights]) }.is_ok()
        };
        let is_writable = protect(protection | WRITE);
        if is_writable {
            write();
            protect(protection);
        }
        is_writable
    }

    fn segment_around(self, address: usize) -> Option<&'a ProgramHeader> {
        let offset = address.wrapping_sub(self.base);
        self.headers
            .iter()
            .find(|header| header.kind == LOAD && offset.wrapping_sub(header.address) < header.size)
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
