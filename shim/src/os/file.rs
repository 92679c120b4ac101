//! Descriptors that stay out of the host's way.

use core::ffi::CStr;

use super::syscall::{self, Errno, call, input, output};

pub const CLOSE_ON_EXEC: usize = 0o2_000_000;
pub const CURRENT_DIRECTORY: usize = 100_usize.wrapping_neg();

/// A descriptor, closed on drop.
pub struct Descriptor(usize);

impl Descriptor {
    /// Takes the result of a call that opens a descriptor, and moves it to `lowest` or above. A host
    /// that has closed its standard streams counts on getting those numbers again.
    pub fn adopt(opened: Result<usize, Errno>, lowest: usize) -> Result<Self, Errno> {
        const DUPLICATE_CLOSE_ON_EXEC: usize = 1030;
        let descriptor = Self(opened?);
        if descriptor.0 >= lowest {
            return Ok(descriptor);
        }
        descriptor.control(DUPLICATE_CLOSE_ON_EXEC, lowest).map(Self)
    }

    pub fn number(&self) -> usize {
        self.0
    }

    /// `fcntl`, for commands that write to no memory.
    pub fn control(&self, command: usize, argument: usize) -> Result<usize, Errno> {
        // SAFETY: the descriptor is ours.
        unsafe { call(syscall::FCNTL, [self.0, command, argument]) }
    }

    /// Leaves it open and never uses it again, since the host may close it or reuse its number.
    pub fn abandon(self) {
        core::mem::forget(self);
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(syscall::CLOSE, [self.0]) };
    }
}

/// The start of a file under `/proc` or `/sys`, or nothing if it cannot be read.
pub fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> &'a [u8] {
    // SAFETY: the path is a C string, and the file is opened for reading.
    let opened = unsafe { call(syscall::OPENAT, [CURRENT_DIRECTORY, input(path), CLOSE_ON_EXEC]) };
    let length = Descriptor::adopt(opened, 3).and_then(|file| {
        // SAFETY: the buffer has that length.
        unsafe { call(syscall::READ, [file.0, output(buffer), buffer.len()]) }
    });
    buffer.get(..length.unwrap_or(0)).unwrap_or_default()
}

pub fn write_to_stderr(bytes: &[u8]) {
    // SAFETY: the buffer has that length.
    let _ = unsafe { call(syscall::WRITE, [2, input(bytes), bytes.len()]) };
}
