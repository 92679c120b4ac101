//! The node's pods, as plain data.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gputally_model::report::pod;

use super::group::PodGroup;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pods {
    /// By their jobs' IDs.
    pub by_job: HashMap<String, Pod>,
    /// The pods that the kubelet has given GPUs, and has not begun to start.
    pub pending: Vec<Pod>,
    /// The kubelet has answered, so a pod that it gives no GPU holds none.
    pub are_gpus_known: bool,
    /// What keeps the daemon from knowing all of that. Each ends with its cure, after a semicolon.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pod {
    pub namespace: String,
    pub name: String,
    /// The containers' names, by their steps' names.
    pub containers: BTreeMap<String, String>,
    pub group: Option<PodGroup>,
    pub gpus: Vec<HeldGpu>,
}

/// A GPU, or a share of one, that a container has been given.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HeldGpu {
    pub container: String,
    /// As its device plug-in or its DRA driver names it.
    pub id: String,
}

impl Pods {
    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.by_job.values().chain(&self.pending)
    }
}

impl Pod {
    /// `NAMESPACE/POD`.
    pub fn alias(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn gpu_ids(&self) -> Vec<String> {
        self.gpus.iter().map(|gpu| gpu.id.clone()).collect()
    }

    /// The labels of the pod's job, whose measured processes are in these `steps`.
    pub fn labels<'a>(&self, steps: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (String, String)> {
        let mut containers: BTreeSet<_> = self.gpus.iter().map(|gpu| gpu.container.as_str()).collect();
        if containers.is_empty() {
            containers = steps.filter_map(|step| Some(self.containers.get(step)?.as_str())).collect();
        }
        let (group, uid) = self.group.clone().map(|group| (group.name, group.uid)).unwrap_or_default();
        let labels = [
            (pod::NAMESPACE, self.namespace.clone()),
            (pod::POD, self.name.clone()),
            (pod::CONTAINER, Vec::from_iter(containers).join(",")),
            (pod::GROUP, group),
            (pod::GROUP_UID, uid),
        ];
        let known = labels.into_iter().filter(|(_, value)| !value.is_empty());
        known.map(|(name, value)| (name.to_owned(), value))
    }
}
