//! Which NCCL operations one process has entered. Every rank number here is a rank in the communicator.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The collectives that are kept from before a rank's last wait. A peer may still be in one of them.
const KEPT_BEFORE_WAIT: u64 = 16;

/// A communicator, as one of its members sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NcclCommunicator {
    /// The same for all members.
    pub id: u64,
    /// The name that the program gave it, or empty.
    pub name: Arc<str>,
    /// This member.
    pub rank: u32,
    /// The number of members.
    pub size: u32,
    /// The collectives that the member has entered.
    pub entered: u64,
    /// Those of them that it entered before a wait for its device that has returned. They may be over.
    pub waited_past: u64,
    /// The latest of the collectives, up to number `entered`. Empty with `same_as`.
    pub recent: Vec<NcclCollective>,
    /// The member whose `recent` holds this one's latest collectives too.
    pub same_as: Option<u32>,
    /// The member has entered a send or a receive since that wait.
    pub has_open_message: bool,
    /// Some operations are in graphs, whose replays are not counted.
    pub is_captured: bool,
    /// The member has destroyed or aborted the communicator.
    pub is_freed: bool,
}

/// What a member asks of a collective. All members must ask the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NcclCollective {
    /// NCCL's name for the operation: `AllReduce`.
    pub operation: Arc<str>,
    /// The number of elements.
    pub count: u64,
    /// The elements' type: `Float32`. Empty where `count` is of bytes.
    pub element: Arc<str>,
    /// The root, if the operation has one.
    pub root: Option<u32>,
}

impl NcclCollective {
    /// Takes NCCL's own words. An operation that reduces nothing only moves bytes, whatever type each member names.
    pub fn new(operation: Arc<str>, count: u64, element: &str, root: u32) -> Self {
        let element = element.trim_start_matches("nccl");
        let digits = element.split(|letter: char| !letter.is_ascii_digit()).find(|part| !part.is_empty());
        let bits =
            digits.and_then(|digits| digits.parse::<u64>().ok()).filter(|_| !operation.contains("Reduce"));
        let (count, element) = bits.map_or((count, element), |bits| (count.saturating_mul(bits / 8), ""));
        let has_root = ["Broadcast", "Reduce", "Gather", "Scatter"].contains(&&*operation);
        Self { operation, count, element: element.into(), root: has_root.then_some(root) }
    }
}

/// What follows the operation's name and number: "1024 x Float32", or "4096 bytes, root 0".
impl fmt::Display for NcclCollective {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.element {
            "" => write!(out, "{} bytes", self.count)?,
            element => write!(out, "{} x {element}", self.count)?,
        }
        self.root.map_or(Ok(()), |root| write!(out, ", root {root}"))
    }
}

impl NcclCommunicator {
    /// An estimate of the bytes that the communicator takes.
    pub fn size_estimate(&self) -> usize {
        64 * (4 + self.recent.len())
    }

    /// The number of the first collective in `recent`.
    pub fn first_listed(&self) -> u64 {
        self.entered.saturating_add(1).saturating_sub(self.recent.len() as u64)
    }

    /// The collective of a number, if this member lists it.
    pub fn listed(&self, number: u64) -> Option<&NcclCollective> {
        self.recent.get(usize::try_from(number.checked_sub(self.first_listed())?).ok()?)
    }

    /// Whether the member has entered anything since its last wait for its device.
    pub fn has_open_operation(&self) -> bool {
        self.entered > self.waited_past || self.has_open_message
    }

    fn lists_all_of(&self, other: &Self) -> bool {
        (other.first_listed()..=other.entered)
            .zip(&other.recent)
            .all(|(number, it)| self.listed(number) == Some(it))
    }
}

/// Drops what no analysis needs from a node's communicators: collectives that are long over, and repeated lists.
pub fn prune<'a>(all: impl Iterator<Item = &'a mut NcclCommunicator>) {
    let mut by_id = HashMap::<_, Vec<_>>::new();
    all.for_each(|member| by_id.entry(member.id).or_default().push(member));
    for mut members in by_id.into_values() {
        let over =
            members.iter().map(|it| it.waited_past).min().unwrap_or(0).saturating_sub(KEPT_BEFORE_WAIT);
        for member in &mut members {
            let old = usize::try_from(over.saturating_sub(member.first_listed())).unwrap_or(usize::MAX);
            member.recent = member.recent.get(old..).unwrap_or_default().to_vec();
        }
        members.sort_by_key(|member| std::cmp::Reverse(member.entered));
        let Some((leader, rest)) = members.split_first_mut() else { continue };
        for member in rest.iter_mut().filter(|member| leader.lists_all_of(member)) {
            (member.recent, member.same_as) = (Vec::new(), Some(leader.rank));
        }
    }
}
