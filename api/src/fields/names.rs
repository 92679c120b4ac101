//! The names of jobs, GPUs and nodes, and of a job's labels in Prometheus.

use std::collections::BTreeMap;

use gputally_model::report::pod;
use gputally_proto::v1::{Job, JobDevice};
use itertools::Itertools;

/// The characters that a short name keeps at least: `GPU-` and the first group of a UUID.
const MIN_KEPT: usize = 12;
const MAX_LABELS: usize = 16;
const MAX_LABEL_NAME: usize = 64;

/// The labels that every series of a pod has, under their own names. The first three are dcgm-exporter's.
pub const POD_LABELS: [&str; 4] = [pod::NAMESPACE, pod::POD, pod::CONTAINER, pod::GROUP];

/// A job's name in tables: its ID, or `NAMESPACE/POD`, which commands take as well.
pub fn job(job: &Job) -> &str {
    job.alias.as_deref().filter(|_| job.labels.contains_key(pod::POD)).unwrap_or(&job.id)
}

/// A GPU's name in every output: its device ID. A merged report puts the node first, since only a node keeps IDs apart.
pub fn gpu(device: &JobDevice) -> String {
    device.node.iter().chain([&device.device_id]).join("/")
}

/// Shortens GPU names for a narrow place, in the same order. Names that differ still differ.
pub fn short_gpus(names: &[String]) -> Vec<String> {
    let (nodes, ids): (Vec<_>, Vec<_>) =
        names.iter().map(|name| name.split_once('/').unwrap_or(("", name))).unzip();
    let parts = kept_apart(&nodes, short_node).into_iter().zip(kept_apart(&ids, short_id));
    parts.map(|(node, id)| if node.is_empty() { id } else { format!("{node}/{id}") }).collect()
}

/// Shortens nodes' names in the same way.
pub fn short_nodes(names: &[String]) -> Vec<String> {
    kept_apart(&names.iter().map(String::as_str).collect::<Vec<_>>(), short_node)
}

/// Cuts the texts to the least length at which they stay apart, or leaves them whole.
fn kept_apart(texts: &[&str], cut: fn(&str, usize) -> String) -> Vec<String> {
    let distinct = texts.iter().unique().count();
    let mut attempts = (MIN_KEPT..40).map(|kept| texts.iter().map(|text| cut(text, kept)).collect_vec());
    let found = attempts.find(|short| short.iter().unique().count() == distinct);
    found.unwrap_or_else(|| texts.iter().map(|&text| text.to_owned()).collect())
}

/// Keeps an ID's start, and a final counter such as `:1` or `-p3`.
fn short_id(id: &str, kept: usize) -> String {
    let counter = id.rfind([':', '-']).map(|at| &id[at..]).filter(|counter| counter.len() <= 4).unwrap_or("");
    if id.chars().count() <= kept + 1 + counter.len() {
        return id.to_owned();
    }
    id.chars().take(kept).chain(['…']).chain(counter.chars()).collect()
}

/// Drops a host name's domain and keeps its end, where a cluster's nodes differ. An address has no domain.
fn short_node(node: &str, kept: usize) -> String {
    let host = node.split('.').next().filter(|host| host.starts_with(char::is_alphabetic)).unwrap_or(node);
    match host.chars().count().saturating_sub(kept) {
        0 | 1 => host.to_owned(),
        excess => ['…'].into_iter().chain(host.chars().skip(excess)).collect(),
    }
}

/// A job's first labels but for [`POD_LABELS`], under names that Prometheus accepts and that no other label has:
/// `label_slurm_account` for `slurm_account`.
pub fn metric_labels(job: &Job) -> BTreeMap<String, &str> {
    let mut labels = BTreeMap::new();
    for (name, value) in
        job.labels.iter().filter(|(name, _)| !POD_LABELS.contains(&name.as_str())).take(MAX_LABELS)
    {
        let letters = name.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' });
        let mut safe: String = "label_".chars().chain(letters.take(MAX_LABEL_NAME)).collect();
        while labels.contains_key(&safe) {
            safe.push('_');
        }
        labels.insert(safe, value.as_str());
    }
    labels
}
