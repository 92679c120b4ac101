//! Which file is mapped at an address, and where in that file the address is.

use std::ops::Range;
use std::sync::Arc;

use gputally_model::process_facts::Place;

use super::names::bounded;
use super::protocol::MappedFile;
use crate::os::maps::Mapping;

/// A file's code in one process.
#[derive(Clone)]
pub(crate) struct MappedCode {
    pub(super) file: MappedFile,
    addresses: Range<u64>,
    /// The offset in the file of the first address.
    offset: u64,
    /// What to take from an address to get the one that `addr2line` wants.
    bias: u64,
    module: Arc<str>,
}

impl MappedCode {
    /// The code at an address, from the text of `/proc/PID/maps`.
    pub fn at(maps: &[u8], address: u64) -> Option<Self> {
        let mut first: Option<Mapping> = None;
        let mapping = Mapping::all(maps).find(|mapping| {
            if mapping.offset == 0 && mapping.inode != 0 {
                first = Some(mapping.clone());
            }
            mapping.addresses.contains(&address)
        });
        let mapping = mapping.filter(|mapping| mapping.inode != 0 && mapping.is_executable)?;
        let bias = match first.filter(|first| (first.device, first.inode) == (mapping.device, mapping.inode))
        {
            // The kernel loads nothing this low but a program that was linked for a fixed address.
            Some(first) if first.addresses.start <= u64::from(u32::MAX) => 0,
            Some(first) => first.addresses.start,
            None => mapping.addresses.start.wrapping_sub(mapping.offset),
        };
        let file = MappedFile::of(&mapping);
        let module = bounded(&file.path().file_name()?.to_string_lossy());
        Some(Self { file, addresses: mapping.addresses, offset: mapping.offset, bias, module })
    }

    /// The module and the address within it, unless the address is not in this code.
    pub fn place(&self, address: u64) -> Option<Place> {
        let place = || Place {
            module: Arc::clone(&self.module),
            address: address.wrapping_sub(self.bias),
            ..Place::default()
        };
        self.addresses.contains(&address).then(place)
    }

    /// The inverse of [`Self::place`].
    pub fn address(&self, place: &Place) -> Option<u64> {
        Some(place.address.wrapping_add(self.bias))
            .filter(|it| place.module == self.module && self.addresses.contains(it))
    }

    pub(super) fn file_offset(&self, address: u64) -> Option<u64> {
        self.offset.checked_add(address.checked_sub(self.addresses.start)?)
    }
}
