//! The job of `gputally run`.

use super::{Identity, JobKey, Pid, Resolver, descends_from};

/// One command and all that it starts.
pub(crate) struct Run {
    root: Pid,
    key: JobKey,
}

impl Run {
    pub fn new(root: Pid) -> Self {
        Self { root, key: JobKey { name: format!("run:{root}"), uid: rustix::process::geteuid().as_raw() } }
    }

    pub fn key(&self) -> &JobKey {
        &self.key
    }
}

impl Resolver for Run {
    /// Orphans and dead processes have no ancestry, but only the command was told of the socket.
    fn resolve(&self, process: &Identity) -> Option<JobKey> {
        let told = process.registered && [self.key.uid, 0].contains(&process.uid);
        (told || descends_from(process.pid, self.root)).then(|| self.key.clone())
    }
}
