//! The folder in which Slurm's hooks leave a note for each run of a job. Root writes it, and the daemon only
//! reads, by its capability `CAP_DAC_READ_SEARCH`.

mod follow;
mod uptimes;

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

pub(crate) use self::follow::follow;
pub use self::uptimes::Uptimes;
use crate::Settings;

const MOST_BYTES: u64 = 64 << 10;

/// One run of a job on this node. Jobs outlive upgrades, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// Slurm's number for the job.
    pub job: u64,
    /// How often it has been requeued.
    pub restarts: u32,
    /// Its SLUID, from Slurm 26.05 on.
    pub sluid: Option<String>,
    /// Its name, where Slurm tells.
    pub name: Option<String>,
    /// Its owner's name.
    pub user: String,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Slurm's name for this node.
    pub node: String,
    /// The number of its nodes.
    pub nodes: Option<u32>,
    /// Its GPUs on this node, by Slurm's numbers or by UUID.
    pub devices: Option<Vec<String>>,
    /// When the Prolog ran, if it did.
    pub started: Option<SystemTime>,
    /// When the Epilog ran.
    pub ended: Option<SystemTime>,
    /// The same two moments, on a clock that cannot be set.
    #[serde(default)]
    pub uptimes: Uptimes,
}

impl Note {
    /// The daemon's ID for the job.
    pub fn id(&self) -> String {
        format!("slurm:{}", self.job)
    }

    /// Reads a note, if only root can have written it.
    pub fn read(path: &Path) -> io::Result<Self> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        check_owner(&file.metadata()?)?;
        let mut bytes = Vec::new();
        file.take(MOST_BYTES).read_to_end(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes).map(Self::corrected)?)
    }
}

/// The spool that belongs to a runtime directory. It is beside that, since the daemon's user may write within.
pub fn folder(settings: &Settings, runtime_dir: &Path) -> PathBuf {
    settings.slurm.spool_dir.clone().unwrap_or_else(|| {
        let mut name = runtime_dir.components().as_path().as_os_str().to_owned();
        name.push("-slurm");
        name.into()
    })
}

/// The notes' paths, in the order of their names. A spool that does not exist has none.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::metadata(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        found => check_owner(&found?)?,
    }
    let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "json")).collect();
    paths.sort();
    Ok(paths)
}

/// Takes from other users the right to read a spool, which an earlier release gave them. A folder that holds
/// other things too, such as `/run`, keeps its mode.
pub fn make_private(folder: &Path) -> io::Result<()> {
    let is_open = |found: &Metadata| found.mode() & 0o077 != 0;
    let found = fs::metadata(folder)?;
    check_owner(&found)?;
    let mut is_only_spool = true;
    for entry in fs::read_dir(folder)?.flatten() {
        // A hook may have removed it meanwhile.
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
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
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

fn check_owner(found: &Metadata) -> io::Result<()> {
    let is_roots = found.uid() == 0 && found.mode() & 0o022 == 0;
    is_roots
        .then_some(())
        .ok_or_else(|| io::Error::other("root must own it, and no one else may write to it"))
}
