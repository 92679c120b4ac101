//! The files through which the NRI plug-in tells the daemon of pods' groups, and of its own state.
//!
//! The two are separate processes, so that the one that parses jobs' memory does not hold the runtime's socket.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};

use super::group::PodGroup;

const STATUS_FILE: &str = "plugin";
/// A note may be this much older than its pod's log directory.
const MAX_LEAD: Duration = Duration::from_secs(60);

/// The directory of the notes. It has a `UID.json` for each pod of a group.
pub struct Notes(PathBuf);

/// The plug-in's lock on its status file, which holds its problem if it has one.
pub struct PluginStatus(File);

impl Notes {
    /// The notes of the daemon with this runtime directory.
    pub fn in_runtime_dir(runtime_dir: &Path) -> Self {
        Self(runtime_dir.join("pods"))
    }

    /// Makes the directory, and waits until no other plug-in uses it.
    pub fn claim(&self) -> io::Result<PluginStatus> {
        self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let file = File::options().create(true).write(true).truncate(false).open(self.0.join(STATUS_FILE))?;
        flock(&file, FlockOperation::LockExclusive)?;
        Ok(PluginStatus(file))
    }

    /// Leaves a note of a pod's group.
    pub fn write(&self, pod_uid: &str, group: &PodGroup) -> io::Result<()> {
        fs::write(self.file(pod_uid).ok_or(io::ErrorKind::InvalidInput)?, serde_json::to_vec(group)?)
    }

    pub(super) fn read(&self, pod_uid: &str) -> Option<PodGroup> {
        serde_json::from_slice(&fs::read(self.file(pod_uid)?).ok()?).ok()
    }

    /// Deletes the notes of the pods that no longer exist.
    pub(super) fn prune(&self, exists: impl Fn(&str) -> bool) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            let name = entry.file_name();
            let uid = name.to_str().and_then(|name| name.strip_suffix(".json"));
            if uid.is_some_and(|uid| !exists(uid)) && age() > Some(MAX_LEAD) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// `None` if the plug-in runs and is connected.
    pub(super) fn plugin_problem(&self) -> Option<String> {
        let is_locked = |file: &File| flock(file, FlockOperation::NonBlockingLockShared).is_err();
        let Some(mut file) = File::open(self.0.join(STATUS_FILE)).ok().filter(is_locked) else {
            return Some(
                "no NRI plug-in runs, so new pods get no shim and no group; install the Helm chart, or run \
                 `gputally nri-plugin`"
                    .into(),
            );
        };
        let mut problem = String::new();
        file.read_to_string(&mut problem).ok().filter(|&length| length > 0).map(|_| problem)
    }

    fn file(&self, pod_uid: &str) -> Option<PathBuf> {
        let is_uid = pod_uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_uid.then(|| self.0.join(format!("{pod_uid}.json")))
    }
}

impl PluginStatus {
    /// An empty `problem` says that all is well.
    pub fn set(&self, problem: &str) -> io::Result<()> {
        self.0.set_len(0)?;
        self.0.write_all_at(problem.as_bytes(), 0)
    }
}
