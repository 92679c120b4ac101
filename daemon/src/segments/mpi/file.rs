//! Reads one rank's segment with no daemon, as the shim's tests do.

use std::fs::File;
use std::io;
use std::sync::Arc;

use gputally_model::process_facts::ExitStatus;

use super::MpiReading;
use crate::segments::admit::check_file;
use crate::segments::mapping::Segment;
use crate::segments::registry::Refused;

/// A segment that is read for its MPI calls alone.
pub struct RankFile(Segment);

impl RankFile {
    /// Checks a memfd as the daemon does, except for whose it is.
    pub fn open(file: File) -> io::Result<Self> {
        let size = check_file(&file).map_err(|Refused(_, reason)| io::Error::other(reason))?.len();
        Segment::map(file, size)?.map(Self).map_err(io::Error::other)
    }

    /// What the rank has posted and waits for, or the end of a sentence that says why that is unknown.
    pub fn mpi(&self) -> Result<MpiReading, &'static str> {
        self.0.find_slots();
        self.0.mpi()
    }

    /// The name of the rank's latest MPI call.
    pub fn last_mpi_call(&self) -> Option<Arc<str>> {
        self.0.last_mpi_call()
    }

    /// How the rank said that it would end.
    pub fn declared_exit(&self) -> Option<ExitStatus> {
        self.0.declared_exit()
    }
}
