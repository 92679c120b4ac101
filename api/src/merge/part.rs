//! One node's part of a job, and how messages name the nodes.

use std::fmt::Display;
use std::hash::Hash;

use gputally_proto::v1::Job;
use indexmap::IndexMap;
use itertools::Itertools;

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
pub(super) fn list(nodes: impl IntoIterator<Item: Display>) -> String {
    let mut nodes = nodes.into_iter();
    let (named, more) = (nodes.by_ref().take(MAX_NAMED).join(", "), nodes.count());
    if more > 0 { format!("{named} and {more} more") } else { named }
}
