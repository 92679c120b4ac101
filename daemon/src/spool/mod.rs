//! The folder in which Slurm's hooks leave a note for each run of a job. Root writes it, and the daemon only reads.

mod follow;
mod uptimes;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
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

fn check_owner(found: &Metadata) -> io::Result<()> {
    let is_roots = found.uid() == 0 && found.mode() & 0o022 == 0;
    is_roots
        .then_some(())
        .ok_or_else(|| io::Error::other("root must own it, and no one else may write to it"))
}
