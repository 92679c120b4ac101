//! Finds, lists and protects the spool's directory.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::settings::Settings;

/// The spool of a runtime directory. The spool is beside it, since the daemon's user may write within.
pub fn location(settings: &Settings, runtime_dir: &Path) -> PathBuf {
    settings.slurm.spool_dir.clone().unwrap_or_else(|| {
        let mut name = runtime_dir.components().as_path().as_os_str().to_owned();
        name.push("-slurm");
        name.into()
    })
}

/// The notes' paths, in the order of their names. A spool that does not exist has none.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::metadata(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        found => check_owner(&found?)?,
    }
    let paths = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "json")).collect();
    paths.sort();
    Ok(paths)
}

/// Makes the spool and its files readable by root alone. A directory that holds other things too, such as `/run`,
/// keeps its mode.
pub fn make_private(directory: &Path) -> io::Result<()> {
    let is_open = |found: &Metadata| found.mode() & 0o077 != 0;
    let found = fs::metadata(directory)?;
    check_owner(&found)?;
    let mut is_only_spool = true;
    for entry in fs::read_dir(directory)?.flatten() {
        // A hook may have removed the entry meanwhile.
        let Ok(found) = entry.metadata() else { continue };
        let is_own = found.is_file() && is_own_name(&entry.file_name().to_string_lossy());
        is_only_spool &= is_own || entry.file_name() == "lost+found";
        if is_own && is_open(&found) {
            match fs::set_permissions(entry.path(), Permissions::from_mode(0o600)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
    }
    if is_only_spool && is_open(&found) {
        fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    }
    Ok(())
}

/// A note, which is `JOB.TIME.json`, a draft of one, or the hooks' lock or log.
fn is_own_name(name: &str) -> bool {
    let is_stem = |stem: &str| stem.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    name.strip_suffix(".json").is_some_and(is_stem)
        || name.starts_with(".tmp")
        || ["lock", "log", "log.old"].contains(&name)
}

pub(super) fn check_owner(found: &Metadata) -> io::Result<()> {
    let is_root_only = found.uid() == 0 && found.mode() & 0o022 == 0;
    is_root_only
        .then_some(())
        .ok_or_else(|| io::Error::other("root must own it, and no one else may write to it"))
}
