//! One node's part of a job, and how messages name the nodes.

use std::hash::Hash;

use gputally_proto::v1::Job;
use indexmap::IndexMap;

/// The most nodes that one message names.
const MAX_NAMED: usize = 8;

/// A node's name and its report.
pub(super) type Part = (String, Job);

/// Where the reports come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// One `NODE.json` for each node.
    Files,
    /// The nodes' daemons.
    Daemons,
}

impl Origin {
    /// What an error calls a node's report.
    pub(super) fn name(self, node: &str) -> String {
        if self == Self::Files { format!("{node}.json") } else { node.to_owned() }
    }
}

/// The values of each key, in the order in which the keys first came.
pub(super) fn grouped<K: Eq + Hash, V>(all: impl Iterator<Item = (K, V)>) -> IndexMap<K, Vec<V>> {
    let mut groups = IndexMap::<K, Vec<V>>::new();
    all.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

/// The first few nodes by name, and a count of the rest.
pub(super) fn list(nodes: &[&String]) -> String {
    let named: Vec<_> = nodes.iter().take(MAX_NAMED).map(|node| node.as_str()).collect();
    let more = nodes.len() - named.len();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
