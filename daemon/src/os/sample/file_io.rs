//! Tells data from logs and monitoring in the kernel's I/O counters, by the size of the calls.
//!
//! The counters name no file, and a file that is opened and closed between two samples leaves no other trace.

use std::io;

use gputally_model::Additive;

use super::descriptors::ProcDir;
use crate::os::tasks::number;

/// What a write of a log line or a progress bar stays under.
const LINE_BYTES: u64 = 1 << 10;
/// What a read of a file in `/proc` or `/sys` stays under.
const STATUS_BYTES: u64 = 8 << 10;
/// What one short write may make dirty, with large pages and the file system's own blocks.
const DIRTIED_BYTES: u64 = 64 << 10;

/// The lines of `/proc/PID/io`.
const NAMES: [&str; 6] = ["rchar:", "wchar:", "syscr:", "syscw:", "read_bytes:", "write_bytes:"];

/// The counters, in the order of [`NAMES`].
#[derive(Clone, Copy, Default)]
pub(super) struct IoCounters([u64; 6]);

impl Additive for IoCounters {
    fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].plus(other.0[index])))
    }

    fn minus(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].minus(other.0[index])))
    }
}

impl IoCounters {
    pub fn read(directory: &ProcDir) -> io::Result<Self> {
        let text = directory.text("io")?;
        Ok(Self(NAMES.map(|name| number(&text, name).unwrap_or(0))))
    }

    /// The bytes that calls have read and written.
    pub fn all_bytes(self) -> u64 {
        self.0[0].plus(self.0[1])
    }

    /// The calls that have read.
    pub fn reads(self) -> u64 {
        self.0[2]
    }

    /// The calls that have written.
    pub fn writes(self) -> u64 {
        self.0[3]
    }

    /// The bytes beyond what the calls would move for logs and monitoring. Storage's own counts cover mappings.
    pub fn data_bytes(self) -> u64 {
        let [read, written, reads, writes, fetched, dirtied] = self.0;
        let beyond = |bytes: u64, calls: u64, each| bytes.minus(calls.saturating_mul(each));
        let input = beyond(read, reads, STATUS_BYTES).max(fetched);
        input.plus(beyond(written, writes, LINE_BYTES).max(beyond(dirtied, writes, DIRTIED_BYTES)))
    }
}
