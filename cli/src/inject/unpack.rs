//! Unpacks the shim to a lasting path named by its hash: processes may load it long after we end.

use std::env;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use super::{files, platforms};

pub const FILE_NAME: &str = "libgputally.so";
/// Where a package puts the shim.
const INSTALLED: &str = "/usr/lib/gputally/libgputally.so";

/// Where root's jobs get it, if root's home is closed to the users to whom they may change.
const FOR_ROOT: &str = "/usr/local/lib/gputally";

static SHIM: &[u8] = include_bytes!(env!("GPUTALLY_SHIM"));

/// The shim's path: the package's if that is the same shim, else in the first place that can hold it.
pub fn shim() -> Result<PathBuf> {
    if fs::read(INSTALLED).is_ok_and(|found| found == SHIM) {
        return Ok(INSTALLED.into());
    }
    let mut refusals = String::new();
    for directory in directories() {
        match unpack_under(&directory) {
            Ok(path) => return Ok(path),
            Err(error) => refusals += &format!("{}: {error}; ", directory.display()),
        }
    }
    bail!("cannot unpack the shim: {refusals}set XDG_DATA_HOME to a writable directory that allows programs")
}

/// Writes the shim, and what `LD_PRELOAD` needs beside it.
pub fn write(directory: &Path) -> io::Result<PathBuf> {
    let path = directory.join(FILE_NAME);
    files::write_file(&path, SHIM)?;
    platforms::write_beside_shim(directory)?;
    Ok(path)
}

/// The home comes first, since a job's other nodes usually share it. A cache and the temporary
/// directories come last, since they may be emptied while a job runs.
fn directories() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let in_home = |path| variable("HOME").map(|home| home.join(path));
    let own =
        |parents: [Option<PathBuf>; 2]| parents.into_iter().flatten().map(|parent| parent.join("gputally"));
    let shared = variable("TMPDIR").into_iter().chain(["/var/tmp", "/tmp", "/dev/shm"].map(PathBuf::from));

    let mut directories: Vec<_> = own([variable("XDG_DATA_HOME"), in_home(".local/share")]).collect();
    directories.extend(geteuid().is_root().then(|| FOR_ROOT.into()));
    directories.extend(own([variable("XDG_CACHE_HOME"), in_home(".cache")]));
    directories.extend(shared.map(|directory| directory.join(format!("gputally-{}", geteuid().as_raw()))));
    // Only root can change to another user and keep `LD_PRELOAD`.
    if geteuid().is_root() {
        directories.sort_by_key(|directory| !is_open_to_all(directory));
    }
    directories
}

fn is_open_to_all(directory: &Path) -> bool {
    let Some(existing) = directory.ancestors().find_map(|path| path.canonicalize().ok()) else {
        return false;
    };
    let mut on_the_way =
        directory.ancestors().chain(existing.ancestors()).filter_map(|path| path.metadata().ok());
    on_the_way.all(|found| found.mode() & 0o001 != 0)
}

/// Writes the shim to a directory of its version under this one, and gives its path.
pub fn unpack_under(directory: &Path) -> Result<PathBuf> {
    // The loader splits its list at spaces and colons, and expands `$LIB` and the like.
    let special = |byte: &u8| byte.is_ascii_whitespace() || b":$".contains(byte);
    ensure!(!directory.as_os_str().as_bytes().iter().any(special), "LD_PRELOAD cannot carry this path");

    // Root with a user's HOME must not leave directories there that the user cannot write to.
    let parent = directory.ancestors().find_map(|path| path.metadata().ok());
    let is_ours = |owner: u32| owner == geteuid().as_raw();
    ensure!(parent.is_some_and(|found| is_ours(found.uid()) || found.uid() == 0), "it is another user's");

    let hash: String = Sha256::digest(SHIM).iter().take(8).map(|byte| format!("{byte:02x}")).collect();
    let version = directory.join(hash);
    for directory in [directory, &version] {
        files::create_directory(directory)?;
        // Whoever can replace the file can run code in all of this user's jobs.
        let (name, target) = (directory.symlink_metadata()?, directory.metadata()?);
        ensure!(is_ours(name.uid()) && is_ours(target.uid()), "it is another user's");
        ensure!(target.mode() & 0o002 == 0, "every user can write to it");
    }
    let mount = rustix::fs::statvfs(&version)?.f_flag;
    ensure!(!mount.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");

    Ok(write(&version)?)
}
