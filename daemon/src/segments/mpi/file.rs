//! Reads one rank's segment with no daemon, as the shim's tests do.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gputally_abi::read::Format;
use gputally_model::process_facts::ExitStatus;
use rustix::fs::SealFlags;

use super::MpiReading;
use crate::segments::mapping::Segment;

/// A segment that is read for its MPI calls alone.
pub struct RankFile(Segment);

impl RankFile {
    /// Checks a memfd, but not whose it is.
    pub fn open(file: File) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the file is not sealed against shrinking"));
        }
        let (size, mut start) = (file.metadata()?.len(), [0; 16]);
        file.read_at(&mut start, 0)?;
        Format::precheck(size, start).map_err(io::Error::other)?;
        Segment::map(file, size)?.map(Self).map_err(io::Error::other)
    }

    /// What the rank has posted and waits for, or the end of a sentence that says why that is unknown.
    pub fn mpi(&self) -> Result<MpiReading, &'static str> {
        self.0.mpi()
    }

    /// The rank's latest MPI call, and its return address.
    pub fn last_mpi_call(&self) -> Option<Arc<str>> {
        self.0.last_mpi_call()
    }

    /// How the rank said that it would end.
    pub fn declared_exit(&self) -> Option<ExitStatus> {
        self.0.declared_exit()
    }
}
