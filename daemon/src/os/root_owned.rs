//! Reads a file that a job has named, if root has made it for all to read.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::reader::{Lock, guarded};

const MAX_BYTES: u64 = 16 << 20;

/// The file's text. No step of its path may be another user's, who could put a FIFO or a file system there.
pub(crate) fn read_root_owned(path: &str) -> Option<String> {
    let path = PathBuf::from(path);
    guarded(Lock::Files, move || read(&path)).ok()
}

fn read(path: &Path) -> io::Result<String> {
    let mut reached = PathBuf::from("/");
    for name in path.strip_prefix("/").map_err(io::Error::other)? {
        reached.push(name);
        let found = reached.symlink_metadata()?;
        let is_safe = match found.is_dir() {
            // Only root can replace its own entry of a sticky directory.
            true => found.mode() & 0o001 != 0 && (found.mode() & 0o022 == 0 || found.mode() & 0o1000 != 0),
            false => found.is_file() && found.mode() & 0o004 != 0 && (1..=MAX_BYTES).contains(&found.len()),
        };
        if found.uid() != 0 || !is_safe || reached.starts_with("/sys") || reached.starts_with("/proc") {
            return Err(ErrorKind::PermissionDenied.into());
        }
    }
    std::fs::read_to_string(reached)
}
