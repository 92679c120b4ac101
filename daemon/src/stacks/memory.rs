//! Reads a process's ordinary memory through `/proc/PID/mem`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::os::maps::Mapping;

pub(super) struct Memory {
    pub file: File,
    /// In the order of their addresses.
    pub mappings: Vec<Mapping>,
}

impl Memory {
    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let next = self.mappings.partition_point(|mapping| mapping.addresses.end <= address);
        self.mappings.get(next).filter(|mapping| mapping.addresses.contains(&address))
    }

    /// Refuses a device's memory, where a read can have effects.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (mut next, end) = (address, address.saturating_add(bytes.len() as u64));
        while next < end {
            let is_ordinary = |it: &&Mapping| !it.path.starts_with("/dev") && !it.path.starts_with("/sys");
            next =
                self.mapping_at(next).filter(is_ordinary).ok_or(io::ErrorKind::InvalidInput)?.addresses.end;
        }
        self.file.read_exact_at(bytes, address)
    }

    /// Up to `count` words from an address, within its mapping.
    pub fn words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        let room = usize::try_from(self.mapping_at(address)?.addresses.end - address).ok()?;
        let mut bytes = vec![0; room.min(8 * count)];
        self.read(address, &mut bytes).ok()?;
        Some(words(&bytes))
    }
}

pub(super) fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}
