//! Whether a process is frozen.

use super::Cgroups;
use crate::os::tasks::FREEZERS;
use crate::os::{Lock, Pid, guarded};

impl Cgroups {
    /// Whether the v1 or the v2 freezer holds the process, through its own cgroup or one above.
    pub fn is_frozen(&self, pid: Pid) -> bool {
        let Ok(text) = pid.cgroups() else { return false };
        let mut files = Vec::new();
        for (hierarchy, path) in self.memberships(&text) {
            let (name, line) = match hierarchy {
                _ if hierarchy.is_unified() => ("cgroup.events", "frozen 1"),
                _ if hierarchy.has("freezer") => ("freezer.state", "FROZEN"),
                _ => continue,
            };
            files.extend(hierarchy.directory(&path).map(|directory| (directory.join(name), line)));
        }
        // The process's cgroups are not mounted, or lie outside the daemon's namespace.
        if files.is_empty() {
            return pid.read_text("wchan").is_ok_and(|place| FREEZERS.contains(&place.as_str()));
        }
        files.into_iter().any(|(file, line)| {
            let state = guarded(Lock::Cgroups, move || std::fs::read_to_string(&file));
            state.is_ok_and(|state| state.lines().any(|found| found == line))
        })
    }
}
