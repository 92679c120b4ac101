//! Finds the private daemons of the user's own `gputally run`s.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gputally_daemon::API_SOCKET;
use itertools::Itertools;

/// How the name of a run's private directory starts.
pub const DIRECTORY_PREFIX: &str = "gputally-";

/// The runs' API sockets. The kernel lists them, whatever `TMPDIR` each run had.
pub fn sockets() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let paths = table.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    paths.filter(|socket| is_own(socket)).unique().map(Path::to_owned).collect()
}

/// Only the user can have made a socket in a directory of theirs that is closed to others.
fn is_own(socket: &Path) -> bool {
    let is_private = |directory: &Path| {
        directory.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DIRECTORY_PREFIX))
            && directory.symlink_metadata().is_ok_and(|it| {
                it.is_dir() && it.uid() == rustix::process::geteuid().as_raw() && it.mode() & 0o077 == 0
            })
    };
    socket.ends_with(API_SOCKET) && socket.parent().is_some_and(is_private)
}
