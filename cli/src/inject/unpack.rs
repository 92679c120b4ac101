//! Unpacks the shim to a lasting path named by its hash: processes may load it long after we end.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

pub const FILE_NAME: &str = "libgputally.so";
/// Where a package puts the shim.
const INSTALLED: &str = "/usr/lib/gputally/libgputally.so";

pub static SHIM: &[u8] = include_bytes!(env!("GPUTALLY_SHIM"));

/// The shim's path: the package's if that is the same shim, else in the first place that can hold it.
pub fn shim() -> Result<PathBuf> {
    if fs::read(INSTALLED).is_ok_and(|found| found == SHIM) {
        return Ok(INSTALLED.into());
    }
    let mut refusals = String::new();
    for folder in folders() {
        match unpack_under(&folder) {
            Ok(path) => return Ok(path),
            Err(error) => refusals += &format!("{}: {error}; ", folder.display()),
        }
    }
    bail!("cannot unpack the shim: {refusals}set XDG_CACHE_HOME to a writable folder that allows programs")
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = [variable("XDG_CACHE_HOME"), variable("HOME").map(|home| home.join(".cache"))];
    let shared = variable("TMPDIR").into_iter().chain(["/var/tmp", "/tmp", "/dev/shm"].map(PathBuf::from));
    let own = caches.into_iter().flatten().map(|cache| cache.join("gputally"));
    own.chain(shared.map(|folder| folder.join(format!("gputally-{}", geteuid().as_raw()))))
}

fn unpack_under(folder: &Path) -> Result<PathBuf> {
    // The loader splits its list at spaces and colons, and expands `$LIB` and the like.
    let special = |byte: &u8| byte.is_ascii_whitespace() || b":$".contains(byte);
    ensure!(!folder.as_os_str().as_bytes().iter().any(special), "LD_PRELOAD cannot carry this path");

    // Root with a user's HOME must not leave folders there that the user cannot write to.
    let parent = folder.ancestors().find_map(|path| path.metadata().ok());
    let is_ours = |owner: u32| owner == geteuid().as_raw();
    ensure!(parent.is_some_and(|found| is_ours(found.uid()) || found.uid() == 0), "it is another user's");

    let hash: String = Sha256::digest(SHIM).iter().take(8).map(|byte| format!("{byte:02x}")).collect();
    let version = folder.join(hash);
    for folder in [folder, &version] {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        // Whoever can replace the file can run code in all of this user's jobs.
        let (name, target) = (folder.symlink_metadata()?, folder.metadata()?);
        ensure!(is_ours(name.uid()) && is_ours(target.uid()), "it is another user's");
        ensure!(target.mode() & 0o002 == 0, "every user can write to it");
    }
    let mount = rustix::fs::statvfs(&version)?.f_flag;
    ensure!(!mount.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");

    let path = version.join(FILE_NAME);
    if !fs::read(&path).is_ok_and(|found| found == SHIM) {
        replace(&version, &path)?;
    }
    Ok(path)
}

/// By renaming, so that a process that is loading the file, or has it mapped, sees a whole one.
fn replace(folder: &Path, path: &Path) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(SHIM)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
