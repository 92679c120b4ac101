//! The messages between the daemon and a lookup's child process, each a line of JSON.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use gputally_model::process_facts::Place;
use serde::{Deserialize, Serialize};

use crate::os::ProcessKey;
use crate::os::maps::Mapping;

/// A file as `/proc/PID/maps` names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct MappedFile {
    pub device: (u32, u32),
    pub inode: u64,
    path: OsString,
}

impl MappedFile {
    pub fn of(mapping: &Mapping) -> Self {
        let path = mapping.path.as_os_str().as_bytes();
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Self { device: mapping.device, inode: mapping.inode, path }
    }

    pub fn is_in(&self, mapping: &Mapping) -> bool {
        (mapping.device, mapping.inode) == (self.device, self.inode)
    }

    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub process: ProcessKey,
    pub file: MappedFile,
    /// The offsets in the file to look up.
    pub offsets: Vec<u64>,
    /// Where the process's file system may have separate debug files.
    pub debug_paths: Vec<OsString>,
}

/// The child answers once from the symbol tables and again from the debug information, which may exceed its limits.
#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    /// One for each offset. `None` if the file is no ELF file, or does not load that offset.
    pub places: Vec<Option<SourceLocation>>,
    /// The debug files that would tell more. The child cannot open them once it has begun to parse.
    pub debug_paths: Vec<OsString>,
}

/// A [`Place`] without its module.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SourceLocation {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: Option<u32>,
    pub address: u64,
    /// The calls by which the function was inlined, from the innermost.
    pub inlined_into: Vec<SourceLocation>,
}

impl SourceLocation {
    pub fn with_callers(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.inlined_into)
    }

    pub fn in_module(&self, module: Arc<str>) -> Place {
        let Self { function, file, line, address, .. } = self.clone();
        Place { function, file, line, module, address }
    }
}
