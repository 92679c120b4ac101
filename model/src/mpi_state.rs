//! What one MPI rank has posted and waits for. Every rank number here is a rank in `MPI_COMM_WORLD`.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The most channels to other nodes that one rank's evidence holds.
const MAX_REMOTE_CHANNELS: usize = 256;

/// One reading of a rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MpiState {
    /// Tells a job's launches apart, and is the same on all nodes. 0 where the launcher gives no name.
    pub launch: u64,
    /// The rank's own number.
    pub rank: u32,
    /// The size of `MPI_COMM_WORLD`.
    pub size: u32,
    /// MPI provides `MPI_THREAD_MULTIPLE`, so another thread may call it while one is blocked.
    pub thread_multiple: bool,
    /// The rank has called `MPI_Finalize`, and will post nothing more.
    pub finalized: bool,
    /// The rank's intracommunicators that are not freed, or that an open operation still uses.
    pub communicators: Vec<Communicator>,
    /// The operations of its blocked calls and polls, and of every active request.
    pub operations: Vec<Operation>,
    /// How many messages it has posted, for each communicator, peer and tag.
    pub channels: Vec<Channel>,
    /// Some active requests are missing from `operations`, because their table was full.
    pub overflowed: bool,
}

impl MpiState {
    /// An estimate of the bytes that the state takes, in memory and as JSON.
    pub fn size_estimate(&self) -> usize {
        let communicators = self.communicators.iter().map(|it| 2 + it.recent.len() + it.members.len() / 4);
        128 * (4 + self.operations.len() + communicators.sum::<usize>() + self.channels.len() / 2)
    }

    /// What still matters of a rank that has ended.
    #[must_use]
    pub fn after_end(mut self) -> Self {
        self.operations.retain(|operation| operation.kind == OperationKind::Collective);
        for communicator in &mut self.communicators {
            (communicator.members, communicator.counted) = (Vec::new(), false);
        }
        Self { channels: Vec::new(), ..self }
    }
}

/// Drops what no analysis needs from the readings of all of a node's ranks: repeated lists of members, and the
/// communicators and channels that only these ranks have and no open operation uses.
pub fn prune(ranks: &mut [&mut MpiState]) {
    let local: HashSet<_> = ranks.iter().map(|it| (it.launch, it.size, it.rank)).collect();
    let open = ranks.iter().flat_map(|rank| {
        rank.operations.iter().filter_map(|it| Some((it.communicator, rank.rank, it.peer?, it.tag?)))
    });
    let (open, mut listed): (HashSet<_>, _) = (open.collect(), HashSet::new());
    let in_use: HashSet<_> =
        ranks.iter().flat_map(|rank| &rank.operations).map(|it| it.communicator).collect();
    let is_whole =
        ranks.iter().all(|rank| rank.size as usize == ranks.len() && rank.launch == ranks[0].launch);
    for MpiState { launch, size, rank, communicators, channels, .. } in ranks.iter_mut().map(|it| &mut **it) {
        let is_remote = |channel: &Channel| !local.contains(&(*launch, *size, channel.peer));
        let is_awaited = |it: &Channel| open.contains(&(it.communicator, it.peer, *rank, it.tag));
        let has_room = channels.iter().filter(|it| is_remote(it)).count() <= MAX_REMOTE_CHANNELS;
        channels.retain(|channel| has_room && (is_remote(channel) || is_awaited(channel)));
        channels.shrink_to_fit();
        communicators.retain(|communicator| !is_whole || in_use.contains(&communicator.id));
        for communicator in communicators {
            communicator.counted &= has_room;
            if !communicator.members.is_empty() && !listed.insert((*launch, *size, communicator.id)) {
                communicator.members = Vec::new();
            }
        }
    }
}

/// A communicator, as one of its members sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Communicator {
    /// The same for all members, and different for each communicator of the launch.
    pub id: u64,
    /// `MPI_COMM_WORLD`, `MPI_COMM_SELF` or the name that the program gave it. Otherwise empty.
    pub name: Arc<str>,
    /// The members, in any order. Empty if another rank's evidence lists them.
    pub members: Vec<RankRun>,
    /// The collectives that this rank has entered, blocking or not.
    pub entered: u64,
    /// The last few of those.
    pub recent: Vec<Operation>,
    /// The rank's `channels` hold all that it has posted here, so a channel that is not listed has had nothing.
    /// False after `MPI_Cancel`, or once their table is full.
    pub counted: bool,
    /// The rank has posted a receive with a wildcard here, which may have taken any message.
    pub wildcards: bool,
    /// A transfer may be under way that no open operation shows: a buffered send, or a freed request.
    pub untracked: bool,
}

/// The ranks `first`, `first + stride` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankRun {
    /// The lowest rank.
    pub first: u32,
    /// How many ranks there are.
    pub count: u32,
    /// At least 1.
    pub stride: u32,
}

impl RankRun {
    /// The ranks, in order.
    pub fn ranks(&self) -> impl Iterator<Item = u32> + use<> {
        (self.first..=u32::MAX).step_by(self.stride.max(1) as usize).take(self.count as usize)
    }

    /// Whether `rank` is one of them.
    pub fn contains(&self, rank: u32) -> bool {
        let stride = self.stride.max(1);
        rank.checked_sub(self.first)
            .is_some_and(|offset| offset % stride == 0 && offset / stride < self.count)
    }
}

/// What an operation does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OperationKind {
    /// Something that is not modelled, such as a one-sided call or any operation on an intercommunicator.
    #[default]
    Unknown,
    /// A send that may complete before its receive is posted.
    Send,
    /// A send that cannot, as by `MPI_Ssend`.
    SynchronousSend,
    /// A receive.
    Receive,
    /// A probe, which waits like a receive but lets no send complete.
    Probe,
    /// A collective, or the creation of a communicator.
    Collective,
}

impl OperationKind {
    pub(crate) fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SynchronousSend)
    }

    pub(crate) fn awaits_message(self) -> bool {
        matches!(self, Self::Receive | Self::Probe)
    }
}

/// One half of a message, or one rank's part in a collective.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// What the operation does.
    pub kind: OperationKind,
    /// The call that posted it, by its C name without `_c`: `MPI_Irecv`.
    pub call: Arc<str>,
    /// The [`Communicator::id`].
    pub communicator: u64,
    /// The destination, the source or the root. `None` for `MPI_ANY_SOURCE` and for a collective without a root.
    pub peer: Option<u32>,
    /// `None` for `MPI_ANY_TAG` and for a collective.
    pub tag: Option<u32>,
    /// From 1: the collective's place on its communicator, or the send's or receive's place in its [`Channel`].
    /// A probe has the number of the next receive. `None` with a wildcard, or where there is no count.
    pub number: Option<u64>,
}

/// The messages between a rank and one peer, with one tag. MPI matches them in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Channel {
    /// The [`Communicator::id`].
    pub communicator: u64,
    /// The other rank.
    pub peer: u32,
    /// The messages' tag.
    pub tag: u32,
    /// The sends that were posted, in any mode.
    pub sent: u64,
    /// The receives that were posted with this source and tag, and such matched probes that found a message.
    pub received: u64,
}

/// What one thread's call waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Awaited {
    /// Indexes into [`MpiState::operations`]. Empty where the call is not modelled.
    pub operations: Vec<u32>,
    /// The call needs all of them, as `MPI_Waitall` and `MPI_Sendrecv` do. Otherwise any one ends it.
    pub needs_all: bool,
}
