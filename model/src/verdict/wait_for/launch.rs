//! The ranks of one MPI launch, indexed for matching.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::graph::Node;
use crate::mpi_state::{Channel, Communicator, MpiState, Operation, OperationKind, RankRun};
use crate::verdict::process::ProcessEvidence;

pub(super) struct Rank<'a> {
    /// The rank's place in the evidence.
    pub index: usize,
    pub process: &'a ProcessEvidence,
    pub mpi: &'a MpiState,
    /// By ID.
    communicators: Vec<&'a Communicator>,
    /// By communicator, peer and tag.
    channels: Vec<&'a Channel>,
    /// The open receives by communicator and source, where a wildcard comes first.
    receives: Vec<&'a Operation>,
    /// The open sends of all ranks to this one, by communicator and source.
    arriving: Vec<(u32, &'a Operation)>,
}

impl<'a> Rank<'a> {
    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    pub fn communicator(&self, id: u64) -> Option<&'a Communicator> {
        self.communicators.binary_search_by_key(&id, |it| it.id).ok().map(|found| self.communicators[found])
    }

    /// What the rank has posted towards `peer`, if it has counted that.
    pub fn channel(&self, communicator: &Communicator, peer: u32, tag: u32) -> Option<Channel> {
        let key = (communicator.id, peer, tag);
        let found = self.channels.binary_search_by_key(&key, |it| (it.communicator, it.peer, it.tag));
        communicator.counted.then(|| found.map(|found| *self.channels[found]).unwrap_or_default())
    }

    /// The open receives that name this source, or the wildcard.
    pub fn receives(&self, communicator: u64, source: Option<u32>) -> &[&'a Operation] {
        equal_range(&self.receives, (communicator, source), |it| (it.communicator, it.peer))
    }

    /// The open sends to this rank from one source, or from any.
    pub fn arriving(&self, communicator: u64, source: Option<u32>) -> &[(u32, &'a Operation)] {
        let all = equal_range(&self.arriving, communicator, |(_, send)| send.communicator);
        source.map_or(all, |source| equal_range(all, source, |(from, _)| *from))
    }
}

fn equal_range<T, K: Ord>(sorted: &[T], wanted: K, key: impl Fn(&T) -> K) -> &[T] {
    let rest = &sorted[sorted.partition_point(|it| key(it) < wanted)..];
    &rest[..rest.partition_point(|it| key(it) == wanted)]
}

pub(super) struct Launch<'a> {
    pub size: u32,
    /// A rank's place here is its node in the graph.
    pub ranks: Vec<Rank<'a>>,
    nodes: HashMap<u32, Node>,
    members: HashMap<u64, &'a [RankRun]>,
}

impl<'a> Launch<'a> {
    /// The launch of the `processes` at `indexes`.
    pub fn new(processes: &'a [ProcessEvidence], indexes: &[usize]) -> Result<Self, &'static str> {
        let mut launch = Self { size: 0, ranks: Vec::new(), nodes: HashMap::new(), members: HashMap::new() };
        for &index in indexes {
            let process = &processes[index];
            let Some(mpi) = process.mpi.as_deref().filter(|mpi| mpi.rank < mpi.size) else { continue };
            let mut rank = Rank {
                index,
                process,
                mpi,
                communicators: mpi.communicators.iter().collect(),
                channels: mpi.channels.iter().collect(),
                receives: mpi.operations.iter().filter(|it| it.kind == OperationKind::Receive).collect(),
                arriving: Vec::new(),
            };
            rank.communicators.sort_unstable_by_key(|it| it.id);
            rank.channels.sort_unstable_by_key(|it| (it.communicator, it.peer, it.tag));
            rank.receives.sort_unstable_by_key(|it| (it.communicator, it.peer));
            let listed = mpi.communicators.iter().filter(|it| !it.members.is_empty());
            launch.members.extend(listed.map(|it| (it.id, &it.members[..])));
            launch.size = mpi.size;
            match launch.nodes.entry(mpi.rank) {
                Entry::Vacant(entry) => {
                    entry.insert(launch.ranks.len());
                    launch.ranks.push(rank);
                }
                // A rank that has ended beside one that runs is left over from an earlier launch.
                Entry::Occupied(_) if rank.has_ended() => {}
                Entry::Occupied(entry) if launch.ranks[*entry.get()].has_ended() => {
                    launch.ranks[*entry.get()] = rank
                }
                Entry::Occupied(_) => return Err("it has several MPI launches that cannot be told apart"),
            }
        }
        launch.index_sends();
        Ok(launch)
    }

    fn index_sends(&mut self) {
        for node in 0..self.ranks.len() {
            let mpi = self.ranks[node].mpi;
            for send in mpi.operations.iter().filter(|it| it.kind.is_send()) {
                if let Some(to) = send.peer.and_then(|peer| self.node(peer)) {
                    self.ranks[to].arriving.push((mpi.rank, send));
                }
            }
        }
        for rank in &mut self.ranks {
            rank.arriving.sort_unstable_by_key(|(from, send)| (send.communicator, *from));
        }
    }

    pub fn node(&self, rank: u32) -> Option<Node> {
        self.nodes.get(&rank).copied()
    }

    /// The node that stands for a rank once it has ended or finalised. Nothing releases it.
    pub fn gone_node(&self, node: Node) -> Node {
        self.ranks.len() + node
    }

    pub fn members(&self, communicator: u64) -> Option<&'a [RankRun]> {
        self.members.get(&communicator).copied()
    }
}
