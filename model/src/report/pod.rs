//! The labels of a job that is a Kubernetes pod.

use std::collections::BTreeMap;

/// The pod's namespace.
pub const NAMESPACE: &str = "namespace";
/// The pod's name.
pub const POD: &str = "pod";
/// The containers that hold the pod's GPUs, or else those that are measured.
pub const CONTAINER: &str = "container";
/// The name of the workload that the pod is part of, such as a Job.
pub const GROUP: &str = "group";
/// Tells apart the workloads of a namespace that have had that name.
pub const GROUP_UID: &str = "group_uid";

/// The workload that a pod is part of. Users write its name, so the namespace always belongs to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group<'a> {
    /// The pod's namespace.
    pub namespace: &'a str,
    /// The value of [`GROUP`].
    pub name: &'a str,
    /// The value of [`GROUP_UID`].
    pub uid: &'a str,
}

impl<'a> Group<'a> {
    /// The group of a job with these labels.
    pub fn of(labels: &'a BTreeMap<String, String>) -> Option<Self> {
        Some(Self {
            namespace: labels.get(NAMESPACE)?,
            name: labels.get(GROUP)?,
            uid: labels.get(GROUP_UID)?,
        })
    }

    /// `NAMESPACE/GROUP`, which names the group in commands.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}
