//! Matches each awaited operation with what its peers have posted, and builds the graph of who waits for whom.

use std::collections::HashMap;
use std::rc::Rc;

use super::graph::{Graph, Node};
use super::launch::{Launch, Rank};
use crate::mpi_state::{Communicator, Operation, OperationKind, RankRun};
use crate::verdict::process::{ProcessState, ThreadWait};

/// The collectives that no member can leave before all have entered, if they move any data.
const SYNCHRONISING: [&str; 4] = ["barrier", "allreduce", "allgather", "alltoall"];
/// The steps that an analysis may take: this many for each rank and operation, and for a thousand more.
const STEPS_EACH: usize = 200;

const UNTRACKED: &str =
    "may have a transfer under way from a buffered send, a freed request or a failed call";

/// The nodes that stand for no rank.
#[derive(Clone, Copy)]
pub(super) enum Sink {
    /// Both halves are posted.
    Matched,
    /// A rank that the evidence lacks.
    Absent,
    /// An operation whose peers or matches are unknown.
    Unmodelled,
    /// A member has entered another collective. Nothing releases this node.
    Mismatch,
}

impl Sink {
    pub fn node(self, launch: &Launch) -> Node {
        2 * launch.ranks.len() + self as usize
    }
}

/// How an open operation stands. The order is that of their use in explaining a wait.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    /// The operation cannot be complete before this node is released.
    Needs(Node),
    /// The operation may be complete already. If not, it needs this node.
    MayNeed(Node),
    /// The peer has completed its half.
    Done,
}

type Limited<T> = Result<T, &'static str>;

/// A communicator's members that are in the evidence, and whether there are others.
type Members = Rc<(Vec<Node>, bool)>;

pub(super) struct Matcher<'a> {
    launch: &'a Launch<'a>,
    pub graph: Graph,
    steps_left: usize,
    /// The first reason for which something led to [`Sink::Unmodelled`].
    pub unmodelled: Option<String>,
    members: HashMap<u64, Members>,
    any_member: HashMap<u64, Node>,
    collectives: HashMap<(u64, u64, &'a str, Option<u32>), Status>,
    finalize: Option<Node>,
}

impl<'a> Matcher<'a> {
    pub fn new(launch: &'a Launch<'a>) -> Self {
        let mut graph = Graph::default();
        let ranks = launch.ranks.iter().map(|rank| rank.process.state != ProcessState::InMpi);
        let (gone, sinks) = (launch.ranks.iter().map(|_| false), [true, true, true, false]);
        ranks.chain(gone).chain(sinks).for_each(|is_free| _ = graph.leaf(is_free));
        let items: usize = launch.ranks.iter().map(|rank| 1 + rank.mpi.operations.len()).sum();
        Self {
            launch,
            graph,
            steps_left: STEPS_EACH * (items + 1000),
            unmodelled: None,
            members: HashMap::new(),
            any_member: HashMap::new(),
            collectives: HashMap::new(),
            finalize: None,
        }
    }

    /// Connects a rank to what it waits for. Gives the indexes of the wait and operation that explain it best.
    pub fn add_waiter(&mut self, node: Node) -> Limited<Option<(usize, u32)>> {
        let rank = &self.launch.ranks[node];
        let (mut threads, mut causes) = (Vec::new(), Vec::new());
        for (index, wait) in rank.process.waits.iter().enumerate() {
            let (successor, cause) = self.wait(rank, wait)?;
            threads.push(successor);
            causes.extend(cause.map(|cause| (index, cause)));
        }
        if threads.is_empty() {
            threads.push(self.not_modelled(rank, "waits for something unknown"));
        }
        // Any one thread that returns can act for the rank.
        self.graph.connect(node, &threads, false);
        Ok(causes.first().copied())
    }

    fn wait(&mut self, rank: &'a Rank, wait: &ThreadWait) -> Limited<(Node, Option<u32>)> {
        if rank.mpi.finalized {
            return Ok((self.finalize(), None));
        }
        let mut statuses = Vec::new();
        for &index in &wait.awaited.operations {
            let status = match rank.mpi.operations.get(index as usize) {
                // That is how a program looks for an order to stop, between steps that may be too short to see.
                Some(it) if wait.is_polling && it.kind.awaits_message() && it.peer.is_none() => {
                    Some(Status::MayNeed(self.not_modelled(rank, "may do other work between its polls")))
                }
                Some(operation) => self.status(rank, operation)?,
                None => None,
            };
            let unknown = "waits for an operation whose peers are not followed";
            statuses
                .push((status.unwrap_or_else(|| Status::MayNeed(self.not_modelled(rank, unknown))), index));
        }
        let matched = Sink::Matched.node(self.launch);
        let best = statuses.iter().min_by_key(|&&(status, _)| (status == Status::MayNeed(matched), status));
        let Some(&(_, cause)) = best else {
            return Ok((self.not_modelled(rank, "is in a call whose peers are not followed"), None));
        };
        let (mut certain, mut possible) = (Vec::new(), Vec::new());
        for (status, _) in statuses {
            match status {
                Status::Needs(node) => certain.push(node),
                Status::MayNeed(node) => possible.push(node),
                Status::Done if wait.awaited.needs_all => {}
                Status::Done => possible.push(matched),
            }
        }
        if wait.awaited.needs_all && !certain.is_empty() {
            return Ok((self.graph.gate(&certain, true), Some(cause)));
        }
        // The call has not returned, so at least one of these is incomplete.
        possible.extend(certain);
        possible.extend(possible.is_empty().then_some(matched));
        Ok((self.graph.gate(&possible, false), Some(cause)))
    }

    /// `None` if the operation is not modelled.
    fn status(&mut self, rank: &'a Rank, operation: &'a Operation) -> Limited<Option<Status>> {
        self.spend(1)?;
        let Some(own) = rank.communicator(operation.communicator) else { return Ok(None) };
        match (operation.kind, operation.peer) {
            (OperationKind::Unknown, _) => Ok(None),
            (OperationKind::Collective, _) => self.collective(operation),
            (_, Some(peer)) => self.message(rank, own, operation, peer).map(Some),
            (OperationKind::Receive | OperationKind::Probe, None) => self.receive_from_any(rank, operation),
            (_, None) => Ok(None),
        }
    }

    fn message(
        &mut self,
        rank: &Rank,
        own: &Communicator,
        operation: &Operation,
        peer: u32,
    ) -> Limited<Status> {
        let Some(node) = self.launch.node(peer) else {
            return Ok(Status::MayNeed(Sink::Absent.node(self.launch)));
        };
        let (other, id, me) = (&self.launch.ranks[node], own.id, rank.mpi.rank);
        let theirs = match self.view_of(node, id) {
            Ok(theirs) => theirs,
            Err(instead) => return Ok(Status::MayNeed(instead)),
        };
        let is_send = operation.kind.is_send();
        let number = operation.number.filter(|_| own.counted);
        let channel = operation.tag.and_then(|tag| other.channel(theirs, me, tag));
        let is_posted =
            number.zip(channel).map(|(number, it)| number <= if is_send { it.received } else { it.sent });
        // Once the receiver has used a wildcard, the nth receive may take a later message than the nth.
        let is_exact = is_posted.is_some() && !if is_send { theirs.wildcards } else { own.wildcards };
        let fits = |half: &Operation| {
            tags_fit(operation, half) && (!is_exact || half.number.is_none() || half.number == number)
        };
        let is_open = if is_send {
            let halves = [other.receives(id, Some(me)), other.receives(id, None)];
            self.spend(halves[0].len() + halves[1].len())?;
            halves.into_iter().flatten().any(|half| fits(half))
        } else {
            let halves = rank.arriving(id, Some(peer));
            self.spend(halves.len())?;
            halves.iter().any(|(_, half)| fits(half))
        };
        let needed = self.rank_node(node);
        Ok(match is_posted {
            Some(false) if !is_send => Status::Needs(needed),
            Some(false) if is_exact && operation.kind == OperationKind::SynchronousSend => {
                Status::Needs(needed)
            }
            Some(false) if is_exact => Status::MayNeed(needed),
            _ if (is_open || theirs.untracked) && other.has_ended() => Status::MayNeed(needed),
            _ if is_open => Status::MayNeed(Sink::Matched.node(self.launch)),
            _ if theirs.untracked => Status::MayNeed(self.not_modelled(other, UNTRACKED)),
            Some(true) if is_exact || is_send => Status::Done,
            _ => Status::MayNeed(needed),
        })
    }

    fn receive_from_any(&mut self, rank: &Rank, receive: &Operation) -> Limited<Option<Status>> {
        let (id, launch) = (receive.communicator, self.launch);
        let halves = rank.arriving(id, None);
        self.spend(halves.len())?;
        let is_alive = |from| launch.node(from).is_some_and(|node| !launch.ranks[node].has_ended());
        if halves.iter().any(|&(from, send)| tags_fit(receive, send) && is_alive(from)) {
            return Ok(Some(Status::MayNeed(Sink::Matched.node(launch))));
        }
        if !self.any_member.contains_key(&id) {
            let Some(members) = self.members(id)? else { return Ok(None) };
            let mut senders = Vec::from_iter(members.1.then(|| Sink::Absent.node(launch)));
            for &member in &members.0 {
                senders.push(match self.view_of(member, id) {
                    Ok(theirs) if theirs.untracked && !launch.ranks[member].has_ended() => {
                        self.not_modelled(&launch.ranks[member], UNTRACKED)
                    }
                    Ok(_) => self.rank_node(member),
                    Err(instead) => instead,
                });
            }
            let gate = self.graph.gate(&senders, false);
            self.any_member.insert(id, gate);
        }
        Ok(Some(Status::MayNeed(self.any_member[&id])))
    }

    fn collective(&mut self, operation: &'a Operation) -> Limited<Option<Status>> {
        let (Some(number), id, launch) = (operation.number, operation.communicator, self.launch) else {
            return Ok(None);
        };
        let key = (id, number, &*operation.call, operation.peer);
        if let Some(&status) = self.collectives.get(&key) {
            return Ok(Some(status));
        }
        let Some(members) = self.members(id)? else { return Ok(None) };
        self.spend(members.0.len())?;
        let mut awaited = Vec::from_iter(members.1.then(|| Sink::Absent.node(launch)));
        let mut has_mismatch = false;
        let is_at = |it: &&Operation| {
            it.kind == OperationKind::Collective && it.communicator == id && it.number == Some(number)
        };
        for &member in &members.0 {
            let other = &launch.ranks[member];
            // A member without the communicator has either freed it, or not yet come back from making it.
            let Some(theirs) = other.communicator(id) else {
                awaited.push(self.not_modelled(other, "has freed a communicator that others use"));
                continue;
            };
            let entered = theirs.recent.iter().find(is_at);
            has_mismatch |=
                entered.is_some_and(|it| (&it.call, it.peer) != (&operation.call, operation.peer));
            if theirs.entered < number
                || other.has_ended() && other.mpi.operations.iter().any(|it| is_at(&it))
            {
                awaited.push(self.rank_node(member));
            }
        }
        let name = operation.call.trim_start_matches("MPI_").trim_start_matches('I').to_lowercase();
        let status = if has_mismatch {
            Status::Needs(Sink::Mismatch.node(launch))
        } else if awaited.is_empty() {
            Status::MayNeed(Sink::Matched.node(launch))
        } else {
            // Any other collective may be complete already, having had no data for the latecomers.
            let gate = self.graph.gate(&awaited, SYNCHRONISING.contains(&name.as_str()));
            if name == "barrier" { Status::Needs(gate) } else { Status::MayNeed(gate) }
        };
        self.collectives.insert(key, status);
        Ok(Some(status))
    }

    /// `MPI_Finalize` waits for some of the ranks that have not called it.
    fn finalize(&mut self) -> Node {
        if let Some(gate) = self.finalize {
            return gate;
        }
        let launch = self.launch;
        let late = (0..launch.ranks.len()).filter(|&node| !launch.ranks[node].mpi.finalized);
        let mut awaited: Vec<_> = late.map(|node| self.rank_node(node)).collect();
        awaited.extend((launch.ranks.len() < launch.size as usize).then(|| Sink::Absent.node(launch)));
        awaited.extend(awaited.is_empty().then(|| Sink::Matched.node(launch)));
        *self.finalize.insert(self.graph.gate(&awaited, false))
    }

    /// A peer's own record of a communicator. Without one that can be relied on, gives the node to wait for.
    fn view_of(&mut self, node: Node, id: u64) -> Result<&'a Communicator, Node> {
        let peer = &self.launch.ranks[node];
        if peer.mpi.overflowed {
            return Err(self.not_modelled(peer, "has more open requests than are recorded"));
        }
        // The peer has freed the communicator with nothing open on it, or has yet to come back from making it.
        peer.communicator(id).ok_or_else(|| self.rank_node(node))
    }

    /// The node that must be released for a rank to post anything more.
    fn rank_node(&self, node: Node) -> Node {
        let rank = &self.launch.ranks[node];
        if rank.has_ended() || rank.mpi.finalized { self.launch.gone_node(node) } else { node }
    }

    fn members(&mut self, id: u64) -> Limited<Option<Members>> {
        let launch = self.launch;
        let Some(runs) = launch.members(id).filter(|_| !self.members.contains_key(&id)) else {
            return Ok(self.members.get(&id).cloned());
        };
        let count: usize = runs.iter().map(|run| run.count as usize).sum();
        // One node sees few of a large job's ranks, and then it is quicker to look for those.
        let by_rank = launch.ranks.len().saturating_mul(runs.len());
        self.spend(count.min(by_rank))?;
        let nodes: Vec<_> = if count <= by_rank {
            runs.iter().flat_map(RankRun::ranks).filter_map(|rank| launch.node(rank)).collect()
        } else {
            let is_member = |&node: &Node| runs.iter().any(|run| run.contains(launch.ranks[node].mpi.rank));
            (0..launch.ranks.len()).filter(is_member).collect()
        };
        let lacks_some = nodes.len() < count;
        Ok(Some(Rc::clone(self.members.entry(id).or_insert(Rc::new((nodes, lacks_some))))))
    }

    fn not_modelled(&mut self, rank: &Rank, why: &str) -> Node {
        self.unmodelled.get_or_insert_with(|| format!("{} {why}", rank.process.name));
        Sink::Unmodelled.node(self.launch)
    }

    fn spend(&mut self, steps: usize) -> Limited<()> {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or("its waits are too many to analyse")?;
        Ok(())
    }
}

fn tags_fit(one: &Operation, other: &Operation) -> bool {
    one.tag.zip(other.tag).is_none_or(|(one, other)| one == other)
}
