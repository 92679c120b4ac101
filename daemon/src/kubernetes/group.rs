//! The workload that a pod is part of, going by the labels that controllers give their pods.

use std::collections::HashMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// No label's value is longer, so this only bounds an annotation.
const MAX_CHARS: usize = 160;

/// The pods that make up one training job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodGroup {
    /// The workload's name.
    pub name: String,
    /// Tells it from the namespace's other workloads that have had that name.
    pub uid: String,
}

impl PodGroup {
    /// Several controllers work through Jobs, whose labels therefore count last.
    pub fn of(labels: &HashMap<String, String>, annotations: &HashMap<String, String>) -> Option<Self> {
        let label = |name: &str| labels.get(name).map(String::as_str).filter(|value| !value.is_empty());
        let group = |name: &str, kind: &str, ids: &[Option<&str>]| Self {
            name: name.to_owned(),
            uid: [kind].iter().chain(ids.iter().flatten()).join("/").chars().take(MAX_CHARS).collect(),
        };
        let job_set = || {
            let label = |name| label(&format!("jobset.sigs.k8s.io/{name}"));
            Some(group(label("jobset-name")?, "jobset", &[label("jobset-uid"), label("restart-attempt")]))
        };
        let leader_worker_set = || {
            let label = |name| label(&format!("leaderworkerset.sigs.k8s.io/{name}"));
            // With a dash, this would be the name of the group's leader.
            let name = format!("{}.{}", label("name")?, label("group-index")?);
            Some(group(&name, "lws", &[label("group-key")]))
        };
        let kubeflow = || {
            let label = |name| label(&format!("training.kubeflow.org/{name}"));
            Some(group(label("job-name")?, "kubeflow", &[label("operator-name")]))
        };
        let volcano = || {
            let uid = annotations.get("scheduling.k8s.io/group-name").map(String::as_str);
            Some(group(label("volcano.sh/job-name")?, "volcano", &[uid]))
        };
        let job = || {
            let label = |name| label(&format!("batch.kubernetes.io/{name}"));
            Some(group(label("job-name")?, "job", &[label("controller-uid")]))
        };
        job_set().or_else(leader_worker_set).or_else(kubeflow).or_else(volcano).or_else(job)
    }
}

#[test]
fn the_outermost_controller_names_the_group() {
    let job = "batch.kubernetes.io/job-name=inner batch.kubernetes.io/controller-uid=7";
    let annotations = [("scheduling.k8s.io/group-name".into(), "v-9".into())].into();
    for (labels, expected) in [
        ("", "inner job/7"),
        (
            "jobset.sigs.k8s.io/jobset-name=s jobset.sigs.k8s.io/jobset-uid=1 jobset.sigs.k8s.io/restart-attempt=2",
            "s jobset/1/2",
        ),
        (
            "leaderworkerset.sigs.k8s.io/name=l leaderworkerset.sigs.k8s.io/group-index=3 \
             leaderworkerset.sigs.k8s.io/group-key=ab",
            "l.3 lws/ab",
        ),
        ("training.kubeflow.org/job-name=k training.kubeflow.org/operator-name=mpi", "k kubeflow/mpi"),
        ("volcano.sh/job-name=v", "v volcano/v-9"),
    ] {
        let pairs = job.split(' ').chain(labels.split(' ')).filter_map(|pair| pair.split_once('='));
        let group =
            PodGroup::of(&pairs.map(|(key, value)| (key.into(), value.into())).collect(), &annotations);
        assert_eq!(group.map(|it| format!("{} {}", it.name, it.uid)).unwrap(), expected);
    }
    assert_eq!(PodGroup::of(&[("app".into(), "web".into())].into(), &annotations), None);
}
