//! Containers' cgroups, of any engine, as against the daemon's own.

use super::{Cgroups, all_lines};
use crate::jobs::schedulers::{is_container, is_pod};

impl Cgroups {
    /// Whether a `/proc/PID/cgroup` names a container or a pod that is not the daemon's own. A name is enough,
    /// whoever made the folder, since a false one only narrows what its own processes see.
    pub(in crate::jobs) fn has_foreign_container(&self, text: &str) -> bool {
        all_lines(text).any(|(_, path)| self.is_in_foreign_container(&path))
    }

    /// Whether a `/proc/PID/cgroup` is that of another container in the daemon's pod.
    pub(in crate::jobs) fn is_sidecar(&self, text: &str) -> bool {
        all_lines(text).any(|(_, path)| (1..=path.len()).any(|depth| self.is_sidecars(&path[..depth])))
    }

    pub(in crate::jobs) fn is_in_foreign_container(&self, path: &[&str]) -> bool {
        path.iter().zip(1..).any(|(folder, depth)| {
            (is_container(folder) || is_pod(folder))
                && !self.is_own(&path[..depth])
                && !self.is_sidecars(&path[..depth])
        })
    }

    fn is_sidecars(&self, path: &[&str]) -> bool {
        let Some((folder, above)) = path.split_last().filter(|_| !self.is_own(path)) else { return false };
        match above {
            // A cgroup namespace hides the name of the daemon's pod, but these runtimes make containers in pods only.
            [".."] => is_container(folder) && (folder.starts_with("cri-") || folder.starts_with("crio-")),
            [.., pod] if is_pod(pod) => is_container(folder) && self.is_own(above),
            // One folder, `SLICE:RUNTIME:CONTAINER`, stands for both the pod and the container.
            _ => folder.split_once(':').is_some_and(|(slice, _)| {
                let is_beside = |own: &Vec<String>| {
                    own.get(above.len()).is_some_and(|name| name.starts_with(&format!("{slice}:")))
                        && own[..above.len()] == *above
                };
                is_pod(folder) && self.own.iter().any(is_beside)
            }),
        }
    }
}
