//! Containers' cgroups, of any engine, as against the daemon's own.

use super::Cgroups;
use super::paths::all_lines;
use crate::jobs::schedulers::{is_container, is_pod};

impl Cgroups {
    /// Whether a `/proc/PID/cgroup` names a container or a pod that is not the daemon's own. A name is enough,
    /// whoever made the directory, since a false one only narrows what its own processes see.
    pub(crate) fn has_foreign_container(&self, text: &str) -> bool {
        all_lines(text).any(|(_, path)| self.is_in_foreign_container(&path))
    }

    /// Whether the daemon sees its own pod's cgroup, and so those of the node's other pods.
    pub(crate) fn sees_own_pod(&self) -> bool {
        self.own.iter().flatten().any(|directory| is_pod(directory))
    }

    /// Whether a `/proc/PID/cgroup` is that of another container in the daemon's pod.
    pub(crate) fn is_sidecar(&self, text: &str) -> bool {
        all_lines(text).any(|(_, path)| (1..=path.len()).any(|depth| self.is_sidecar_cgroup(&path[..depth])))
    }

    pub(crate) fn is_in_foreign_container(&self, path: &[&str]) -> bool {
        path.iter().zip(1..).any(|(directory, depth)| {
            (is_container(directory) || is_pod(directory))
                && !self.is_own(&path[..depth])
                && !self.is_sidecar_cgroup(&path[..depth])
        })
    }

    fn is_sidecar_cgroup(&self, path: &[&str]) -> bool {
        let Some((directory, above)) = path.split_last().filter(|_| !self.is_own(path)) else { return false };
        match above {
            // A cgroup namespace hides the name of the daemon's pod, but these runtimes make containers in pods only.
            [".."] => {
                is_container(directory) && (directory.starts_with("cri-") || directory.starts_with("crio-"))
            }
            [.., pod] if is_pod(pod) => is_container(directory) && self.is_own(above),
            // One directory, `SLICE:RUNTIME:CONTAINER`, stands for both the pod and the container.
            _ => directory.split_once(':').is_some_and(|(slice, _)| {
                let is_beside = |own: &Vec<String>| {
                    own.get(above.len()).is_some_and(|name| name.starts_with(&format!("{slice}:")))
                        && own[..above.len()] == *above
                };
                is_pod(directory) && self.own.iter().any(is_beside)
            }),
        }
    }
}
