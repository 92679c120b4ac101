//! A validated segment, mapped read-only.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use gputally_abi::Word;
use gputally_abi::layout::{Fixed, Part, RING_OFFSET};
use gputally_abi::read::{Format, Invalid};
use memmap2::{Mmap, MmapOptions};
use rustix::process::{Flock, FlockType};

const CACHE_LINE: usize = 64;

/// Reading an untouched page through a mapping allocates it. So only the header and the used
/// slots, devices and regions, with their sets, are read through [`Segment::fixed`], and the rest
/// through [`Segment::read`].
pub(crate) struct Segment {
    file: File,
    mapping: Mmap,
    pub format: Format,
}

impl Segment {
    /// Maps a file on tmpfs that is sealed against shrinking, and that passed [`Format::precheck`].
    pub(super) fn map(file: File, size: u64) -> io::Result<Result<Self, Invalid>> {
        // SAFETY: the file cannot shrink below the mapping, which is only ever read through atomics.
        let mapping = unsafe { MmapOptions::new().len(RING_OFFSET).map(&file) }?;
        Ok(Format::check(size, &view(&mapping).header).map(|format| Self { file, mapping, format }))
    }

    pub fn fixed(&self) -> &Fixed {
        view(&self.mapping)
    }

    /// Loads the first `bytes` of each slot in use. Another core wrote them last, and here they are all
    /// waited for at once rather than one by one.
    pub fn warm(&self, bytes: usize) {
        let fixed = self.fixed();
        for slot in &fixed.slots[..fixed.header.used(Part::Slots)] {
            for offset in (0..bytes.min(size_of_val(slot))).step_by(CACHE_LINE) {
                // SAFETY: the offset is that of a word in the slot.
                std::hint::black_box(
                    unsafe { &*std::ptr::from_ref(slot).byte_add(offset).cast::<Word>() }.get(),
                );
            }
        }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset as u64)
    }

    /// Whether the writer's lock is gone. An error counts as no.
    pub fn is_unlocked(&self) -> bool {
        matches!(rustix::process::fcntl_getlk(&self.file, &Flock::from(FlockType::ReadLock)), Ok(None))
    }
}

fn view(mapping: &Mmap) -> &Fixed {
    // SAFETY: the mapping is page-aligned and covers a `Fixed`, all of which is atomic words that
    // are valid with any bits. The daemon only loads from them.
    unsafe { &*mapping.as_ptr().cast() }
}
