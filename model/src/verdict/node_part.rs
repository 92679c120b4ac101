//! One node's part in a stall of several nodes, in numbers that a metrics server can join by sums and minima.
//!
//! If every node has a part, each [`Tally`] adds up, some process waits and no wait is [released](NodePart::awaited),
//! then the nodes' merged evidence gives `STALLED`. The converse does not hold: a wait that these numbers cannot
//! describe, such as a receive from any source, leaves its node without a part.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::nccl::members::Members;
use super::process::{ProcessEvidence, ProcessState, Spin, ThreadWait};
use super::stall::proven_for;
use super::{Evidence, Presence};
use crate::mpi_state::{MpiState, OperationKind};

/// A node with more waits and channels than this has no part.
const MAX_NUMBERS: usize = 1024;
/// The nodes compare this many of a rank's oldest open NCCL collectives, and its latest.
const COMPARED: usize = 16;

/// How many of something a node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The number on this node.
    pub seen: u64,
    /// What all nodes must add up to, if this node knows and needs that.
    pub expected: Option<u64>,
}

/// An operation that a wait needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needed {
    /// Tells the node's waits apart.
    pub wait: usize,
    /// A communicator's collectives, or one side of its messages from one rank to another with one tag.
    pub channel: String,
    /// The operation's place in the channel.
    pub number: u64,
    /// The collective and its root. Empty for a message.
    pub call: String,
}

/// What a node contributes while none of its processes is at work or unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePart {
    /// For how long that has been so, with no progress. `None` if the job has no process here.
    pub blocked_for: Option<Duration>,
    /// The processes that wait for other ranks.
    pub waiters: u64,
    /// The job's nodes and ranks, and the members of its launches and communicators, by name.
    pub tallies: BTreeMap<String, Tally>,
    /// A wait is released if, for all that it needs, every node that lists the channel has posted that number,
    /// and no other call is needed at that number.
    pub awaited: Vec<Needed>,
    /// For each channel, the least that this node's ranks have posted.
    pub posted: BTreeMap<String, u64>,
}

impl NodePart {
    /// `None` unless the job is known to have other nodes, and nothing here keeps it from being stalled.
    /// A pod of a group counts as a node, and missing ranks are enough to show that there are others.
    pub fn of(evidence: &Evidence, is_pod: bool) -> Option<Self> {
        let reach = &evidence.reach;
        let has_others = reach.total_nodes > Some(1) || is_pod && reach.lacks_nodes();
        (has_others && !evidence.has_ended).then_some(())?;
        let processes = || evidence.processes.iter().filter(|process| !process.is_auxiliary);
        let blocked_for = match evidence.presence {
            Presence::Running => {
                Some(processes().next().map(|_| evidence.pause.quiet_for.min(proven_for(processes())))?)
            }
            Presence::Suspended => return None,
            Presence::Absent => None,
        };
        let mut part = Self { blocked_for, ..Self::default() };
        part.count("nodes".into(), 1, reach.total_nodes);
        part.count("ranks".into(), reach.ranks, reach.total_ranks);
        processes().try_for_each(|process| match process.state {
            ProcessState::InTorch => part.add_torch_wait(process, reach.total_ranks?),
            _ => part.add(process),
        })?;
        part.add_nccl_wait(evidence);
        (part.awaited.len() + part.posted.len() + part.tallies.len() <= MAX_NUMBERS).then_some(part)
    }

    fn count(&mut self, name: String, seen: u32, expected: Option<u32>) {
        let tally = self.tallies.entry(name).or_default();
        tally.seen += u64::from(seen);
        tally.expected = tally.expected.max(expected.map(u64::from));
    }

    fn add(&mut self, process: &ProcessEvidence) -> Option<()> {
        let live = || process.nccl.iter().filter(|own| !own.is_freed);
        let is_in_nccl = match process.state {
            ProcessState::InNccl(Spin::Spins) => {
                live().any(|own| own.has_open_operation()).then_some(true)?
            }
            ProcessState::InMpi => process.mpi.as_ref().map(|_| false)?,
            ProcessState::Still { .. } | ProcessState::Ended(_) => false,
            _ => return None,
        };
        self.waiters += u64::from(is_in_nccl);
        for own in &process.nccl {
            (!own.is_captured).then_some(())?;
            self.count(format!("nccl:{:x}", own.id), 1, (is_in_nccl && !own.is_freed).then_some(own.size));
        }
        let Some(mpi) = process.mpi.as_deref() else { return Some(()) };
        self.add_posted(mpi, process.has_ended())?;
        if process.state == ProcessState::InMpi && !mpi.finalized {
            self.waiters += 1;
            process.waits.first()?;
            process.waits.iter().try_for_each(|wait| self.add_wait(mpi, wait))?;
        }
        Some(())
    }

    /// Devices that spin may be in kernels of their own. So the node's NCCL waiters have one wait, which only these
    /// hold up: a mismatch, a member that is still or gone before a collective, or a hang that one node proves alone.
    fn add_nccl_wait(&mut self, Evidence { processes, pause, .. }: &Evidence) {
        const ANY_NODE: &str = "nccl";
        let (mut needed, communicators) = (BTreeSet::new(), Members::of(processes));
        if communicators.is_empty() {
            return;
        }
        let mut is_proven = pause.spin_is_hang;
        for (id, members) in communicators {
            let (channel, mut posted) = (format!("nccl:{id:x}"), u64::MAX);
            for member in &members.all {
                let (own, process) = (member.own, &processes[member.index]);
                if own.is_freed
                    || matches!(process.state, ProcessState::Still { .. } | ProcessState::Ended(_))
                {
                    posted = posted.min(own.entered);
                } else if process.state == ProcessState::InNccl(Spin::Spins) {
                    needed.insert((ANY_NODE.into(), 1, String::new()));
                    let open = own.waited_past.saturating_add(1)..=own.entered;
                    // The members come in the order of their counts.
                    is_proven |= !open.is_empty() && own.entered > posted;
                    needed.extend(open.clone().take(COMPARED).chain(open.last()).filter_map(|number| {
                        let call = member.collective(number)?;
                        Some((channel.clone(), number, format!("{} ({call})", call.operation)))
                    }));
                }
            }
            self.posted.insert(channel, posted);
        }
        self.posted.insert(ANY_NODE.into(), u64::from(!is_proven));
        let wait = self.awaited.len();
        self.awaited.extend(needed.into_iter().map(|(channel, number, call)| Needed {
            wait,
            channel,
            number,
            call,
        }));
    }

    /// All ranks must be in `torch.distributed`. Each call and line counts as another collective of one number.
    fn add_torch_wait(&mut self, process: &ProcessEvidence, ranks: u32) -> Option<()> {
        const CHANNEL: &str = "torch";
        let line = process.place.as_ref()?.line?;
        let call = format!("{}:{line}", process.waits.first()?.call);
        self.waiters += 1;
        self.count(CHANNEL.into(), 1, Some(ranks));
        self.posted.insert(CHANNEL.into(), 1);
        self.awaited.push(Needed { wait: self.awaited.len(), channel: CHANNEL.into(), number: 1, call });
        Some(())
    }

    fn add_posted(&mut self, mpi: &MpiState, has_ended: bool) -> Option<()> {
        let is_exact = has_ended || mpi.communicators.iter().all(|it| it.counted && !it.untracked);
        (is_exact && !mpi.overflowed).then_some(())?;
        self.count(format!("mpi:{:x}:{}", mpi.launch, mpi.size), 1, Some(mpi.size));
        for communicator in &mpi.communicators {
            let (name, listed) = (collectives(mpi, communicator.id), &communicator.members);
            let size = listed.iter().map(|run| run.count).reduce(u32::saturating_add);
            self.count(name.clone(), 1, size.filter(|_| !has_ended));
            let least = self.posted.entry(name).or_insert(u64::MAX);
            *least = communicator.entered.min(*least);
        }
        for it in &mpi.channels {
            let sides =
                [("sent", [mpi.rank, it.peer], it.sent), ("received", [it.peer, mpi.rank], it.received)];
            for (side, ends, count) in sides.into_iter().filter(|(.., count)| *count > 0) {
                self.posted.insert(messages(mpi, it.communicator, side, ends, it.tag), count);
            }
        }
        for receive in mpi.operations.iter().filter(|it| it.kind == OperationKind::Receive) {
            let (ends, tag) = ([receive.peer?, mpi.rank], receive.tag?);
            // After a wildcard, an open receive may take a send of any number.
            if mpi.communicators.iter().any(|it| it.id == receive.communicator && it.wildcards) {
                self.posted.insert(messages(mpi, receive.communicator, "received", ends, tag), u64::MAX);
            }
        }
        Some(())
    }

    /// A call that needs all of its operations is held up by any receive. Otherwise each one must be missing.
    fn add_wait(&mut self, mpi: &MpiState, wait: &ThreadWait) -> Option<()> {
        let each = wait.awaited.operations.iter().map(|&index| mpi.operations.get(index as usize));
        let mut operations: Vec<_> = each.collect::<Option<_>>().filter(|all: &Vec<_>| !all.is_empty())?;
        let is_joint = wait.awaited.needs_all && operations.iter().any(|it| it.kind.awaits_message());
        operations.retain(|it| !is_joint || it.kind.awaits_message());
        let first = self.awaited.len();
        for operation in operations {
            let (id, number) = (operation.communicator, operation.number?);
            let own = mpi.communicators.iter().find(|it| it.id == id)?;
            let (channel, call) = match operation.kind {
                OperationKind::Unknown => return None,
                OperationKind::Collective => {
                    own.recent.contains(operation).then_some(())?;
                    let root = operation.peer.map(|root| format!(":{root}")).unwrap_or_default();
                    (collectives(mpi, id), format!("{}{root}", operation.call))
                }
                OperationKind::Receive | OperationKind::Probe => {
                    (messages(mpi, id, "sent", [operation.peer?, mpi.rank], operation.tag?), String::new())
                }
                OperationKind::Send | OperationKind::SynchronousSend => (
                    messages(mpi, id, "received", [mpi.rank, operation.peer?], operation.tag?),
                    String::new(),
                ),
            };
            let wait = if is_joint { first } else { self.awaited.len() };
            self.awaited.push(Needed { wait, channel, number, call });
        }
        Some(())
    }
}

fn collectives(mpi: &MpiState, communicator: u64) -> String {
    format!("mpi:{:x}:{}:{communicator:x}", mpi.launch, mpi.size)
}

fn messages(mpi: &MpiState, communicator: u64, side: &str, [from, to]: [u32; 2], tag: u32) -> String {
    format!("{}:{side}:{from}:{to}:{tag}", collectives(mpi, communicator))
}
