//! Who waits for whom, in groups of processes that do the same.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::nccl::Pending;
use super::process::{Activity, ProcessEvidence, ProcessState, ThreadWait};
use super::wait_for::Standing;
use super::words::{names, time};
use crate::mpi_state::{Operation, OperationKind, RankRun};
use crate::nccl_state::NcclCommunicator;
use crate::process_facts::{Blocked, Place};

/// The most groups in a diagnosis.
const MAX_GROUPS: usize = 16;
/// With more groups than this, those that differ only in detail are joined.
const FEW_GROUPS: usize = 8;

/// Who waits for whom in a job that makes no progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// What holds the job up.
    pub kind: DiagnosisKind,
    /// The largest group that waits comes first, and those at fault are never left out for others.
    pub groups: Vec<WaitGroup>,
    /// The processes that are in no group, for want of room.
    pub omitted_processes: u32,
    /// All ranks that are at fault, in order.
    pub culprit_ranks: Vec<u32>,
}

/// What holds a job up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiagnosisKind {
    /// Ranks wait for each other, and no other rank can release them.
    Deadlock,
    /// Ranks are in different collectives at the same number.
    CollectiveMismatch,
    /// No rank has failed to enter the NCCL operations that all are in, every device spins, and the site takes that for a hang.
    CollectiveHung,
    /// The job is in a deadlock or a hung collective, unless a device that spins is running a kernel of the job's own.
    DevicesSpin,
    /// Ranks wait for one that has died or finalised.
    PeerGone,
    /// The blockers are in waits that only the job itself could end.
    BlockerStill,
    /// A blocker computes or moves data.
    BlockerAtWork,
    /// A blocker waits for something outside the job.
    BlockerWaits,
    /// Both halves of the operations are posted.
    Matched,
    /// Some evidence is missing.
    Incomplete,
}

/// Processes that do the same. A field on which they differ is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaitGroup {
    /// The group's ranks, in order.
    pub ranks: Vec<u32>,
    /// The IDs of its processes that have no rank.
    pub pids: Vec<u32>,
    /// What they do: "wait in MPI_Recv from rank 3, tag 6".
    pub description: String,
    /// The call in which they wait or poll.
    pub call: Arc<str>,
    /// The call that posted the request for which `call` waits.
    pub operation: Arc<str>,
    /// The communicator's name, or else its size and lowest ranks.
    pub communicator: String,
    /// The destination, the source or the root.
    pub peer: Option<u32>,
    /// The message's tag.
    pub tag: Option<u32>,
    /// A collective's place on its communicator.
    pub number: Option<u64>,
    /// Where the user's code makes `call`, or else where it was when its stack was read.
    pub place: Option<Place>,
    /// Some of the processes are at fault.
    pub is_culprit: bool,
}

/// A process, with the wait and the operation that explain it.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub process: &'a ProcessEvidence,
    pub standing: Standing,
    pub wait: Option<&'a ThreadWait>,
    pub operation: Option<&'a Operation>,
    pub pending: Option<Pending<'a>>,
}

impl<'a> Member<'a> {
    pub fn new(process: &'a ProcessEvidence, standing: Standing, pending: Option<Pending<'a>>) -> Self {
        let wait = process.waits.get(standing.cause.map_or(0, |(wait, _)| wait));
        let index =
            standing.cause.map(|(_, index)| index).or_else(|| wait?.awaited.operations.first().copied());
        let operation = index.and_then(|index| process.mpi.as_ref()?.operations.get(index as usize));
        let operation = operation.filter(|operation| operation.kind != OperationKind::Unknown);
        Self { process, standing, wait, operation, pending }
    }

    /// Where the user's code is. The shim's record is exact, but a library may have made the call.
    fn place(&self) -> Option<&'a Place> {
        let (recorded, own) = (self.wait.and_then(|wait| wait.place.as_ref()), self.process.place.as_ref());
        own.filter(|own| recorded.is_none_or(|it| it.module != own.module && own.line.is_some())).or(recorded)
    }

    /// What members that are "in one call" have in common.
    pub fn call(&self) -> impl Eq + std::hash::Hash + use<'a> {
        let collective = self.operation.filter(|operation| operation.kind == OperationKind::Collective);
        (
            self.wait.filter(|_| self.pending.is_none()).map(|wait| &wait.call),
            collective.map(|it| (&it.call, it.communicator, it.number, it.peer)),
            self.pending.map(|it| (it.communicator.id, it.number)),
            self.place().filter(|_| self.process.state == ProcessState::InTorch),
        )
    }

    /// What the members of a group have in common. Each step of `coarseness` leaves more out.
    fn key(&self, coarseness: u8) -> impl Eq + std::hash::Hash + use<'a> {
        let state = match &self.process.state {
            ProcessState::Still { on, .. } => ProcessState::Still { on: *on, has_timers: false },
            other => other.clone(),
        };
        let operation = |below: u8| self.operation.filter(|_| coarseness < below);
        (
            state,
            self.wait.map(|wait| (&wait.call, wait.is_polling)),
            self.operation.map(|it| (&it.call, it.kind)),
            operation(1).map(|it| it.peer),
            operation(2).map(|it| it.communicator),
            operation(3).map(|it| (it.tag, it.number.filter(|_| it.kind == OperationKind::Collective))),
            self.place().filter(|_| coarseness < 4 && !self.process.is_working()),
            self.pending.map(|it| (it.number.is_some(), it.collective.map(|it| &it.operation))),
            self.pending.filter(|_| coarseness < 2).map(|it| it.communicator.id),
            self.pending.filter(|_| coarseness < 3).map(|it| (it.number, it.collective)),
        )
    }
}

impl Diagnosis {
    /// Groups the `members`, each of which says whether it is at fault.
    pub(super) fn new(kind: DiagnosisKind, members: &[(Member, bool)]) -> Self {
        let grouped = |coarseness, limit: usize| {
            let mut groups = HashMap::<_, Vec<_>>::new();
            for member in members {
                groups.entry(member.0.key(coarseness)).or_default().push(member);
                (groups.len() <= limit).then_some(())?;
            }
            Some(Vec::from_iter(groups.into_values()))
        };
        let few = (0..4).find_map(|coarseness| grouped(coarseness, FEW_GROUPS));
        let mut groups = few.or_else(|| grouped(4, usize::MAX)).unwrap_or_default();
        let order = |group: &Vec<&(Member, bool)>| {
            let first = group.iter().map(|(member, _)| member.process.name).min();
            (!group[0].0.process.is_waiting(), std::cmp::Reverse(group.len()), first)
        };
        groups.sort_by_cached_key(order);
        if let Some((_, rest)) = groups.split_first_mut() {
            rest.sort_by_cached_key(|group| !group.iter().any(|(_, is_culprit)| *is_culprit));
        }
        let omitted: usize = groups.iter().skip(MAX_GROUPS).map(Vec::len).sum();
        let culprits = members.iter().filter(|(_, is_culprit)| *is_culprit);
        let mut culprit_ranks: Vec<_> = culprits.filter_map(|(member, _)| member.process.name.rank).collect();
        culprit_ranks.sort_unstable();
        culprit_ranks.dedup();
        Self {
            kind,
            groups: groups.iter().take(MAX_GROUPS).map(|group| WaitGroup::new(group, members)).collect(),
            omitted_processes: omitted.try_into().unwrap_or(u32::MAX),
            culprit_ranks,
        }
    }
}

/// The value that all of a group have, if they agree.
fn common<'a, T: PartialEq>(group: &[&(Member<'a>, bool)], of: impl Fn(&Member<'a>) -> T) -> Option<T> {
    let first = of(&group.first()?.0);
    group.iter().all(|(member, _)| of(member) == first).then_some(first)
}

impl WaitGroup {
    fn new(group: &[&(Member, bool)], all: &[(Member, bool)]) -> Self {
        let first = group[0].0;
        let names = || group.iter().map(|(member, _)| member.process.name);
        let is_collective = first.operation.is_some_and(|it| it.kind == OperationKind::Collective);
        let call = first.wait.map(|wait| Arc::clone(&wait.call)).unwrap_or_default();
        let communicator = common(group, |member| Some(member.operation?.communicator)).flatten();
        let posted_by = first.operation.map(|it| Arc::clone(&it.call));
        let mut made = Self {
            ranks: names().filter_map(|name| name.rank).collect(),
            pids: names().filter(|name| name.rank.is_none()).map(|name| name.pid).collect(),
            description: String::new(),
            operation: posted_by.filter(|it| *it != call).unwrap_or_default(),
            call,
            communicator: communicator.map(|id| communicator_name(id, &first, all)).unwrap_or_default(),
            peer: common(group, |member| member.operation?.peer).flatten(),
            tag: common(group, |member| member.operation?.tag).flatten(),
            number: common(group, |member| member.operation?.number).flatten().filter(|_| is_collective),
            place: common(group, Member::place).flatten().cloned(),
            is_culprit: group.iter().any(|(_, is_culprit)| *is_culprit),
        };
        if let Some(pending) = first.pending {
            let communicator = common(group, |member| Some(member.pending?.communicator.id)).flatten();
            made.communicator = communicator.map(|_| nccl_name(pending.communicator)).unwrap_or_default();
            made.operation = pending.collective.map(|it| Arc::clone(&it.operation)).unwrap_or_default();
            made.number = common(group, |member| member.pending?.number).flatten();
        }
        made.ranks.sort_unstable();
        made.pids.sort_unstable();
        made.description = made.describe(group);
        made
    }

    fn describe(&self, group: &[&(Member, bool)]) -> String {
        let first = group[0].0;
        let verb = |one, many| if group.len() == 1 { one } else { many };
        let (waits, has, is) = (verb("waits", "wait"), verb("has", "have"), verb("is", "are"));
        let in_call = first.wait.map(|wait| match wait.is_polling {
            true if self.call.is_empty() => verb("polls", "poll").into(),
            true => format!("{} with {}", verb("polls", "poll"), self.call),
            false => format!("{waits} in {}", self.call),
        });
        let in_call = in_call.map(|in_call| in_call + &self.operands(group));
        let and = in_call.as_ref().map(|in_call| format!("{in_call}, and ")).unwrap_or_default();
        let length =
            || time(group.iter().map(|(member, _)| member.process.state_for).min().unwrap_or_default());
        match &first.process.state {
            ProcessState::InMpi | ProcessState::InTorch => {
                in_call.unwrap_or_else(|| format!("{waits} in MPI"))
            }
            ProcessState::OnDevice | ProcessState::InNccl(_) => match (in_call, first.pending) {
                (Some(in_call), Some(pending)) => {
                    format!("{in_call} behind {}", self.nccl_operation(pending))
                }
                (Some(in_call), None) => format!("{in_call} for a device"),
                (None, Some(pending)) => format!("{has} {} in flight", self.nccl_operation(pending)),
                (None, None) => format!("{has} device work in flight"),
            },
            ProcessState::Working(activity) => {
                let work = match activity {
                    Activity::Computing => "computed",
                    Activity::Io => "done I/O",
                    Activity::Kernel => "run a kernel",
                };
                format!("{and}{has} {work} for {}", length())
            }
            ProcessState::Still { on, .. } => {
                let in_call = in_call.unwrap_or_else(|| format!("{waits} {}", awaited(*on)));
                format!("{in_call}, with no thread left to end that")
            }
            ProcessState::Blocked(on) if in_call.is_some() => {
                format!("{and}{has} a thread that waits {}", awaited(*on))
            }
            ProcessState::Blocked(on) => format!("{waits} {}", awaited(*on)),
            ProcessState::Stopped => format!("{is} stopped"),
            ProcessState::Ended(Some(status)) => format!("{has} ended ({status})"),
            ProcessState::Ended(None) => format!("{has} ended"),
            ProcessState::Unknown(_) => in_call.unwrap_or_else(|| format!("{is} in an unknown state")),
        }
    }

    /// "AllReduce #8121 on an NCCL communicator of 8 ranks".
    fn nccl_operation(&self, first: Pending) -> String {
        let name = match self.number {
            None if first.number.is_some() => {
                first.collective.map_or("a collective", |it| &it.operation).into()
            }
            _ => first.name(),
        };
        if self.communicator.is_empty() { name } else { format!("{name} on {}", self.communicator) }
    }

    /// What follows the call's name: " from rank 3, tag 6".
    fn operands(&self, group: &[&(Member, bool)]) -> String {
        let Some(operation) = group[0].0.operation else { return String::new() };
        let mut text =
            if self.operation.is_empty() { String::new() } else { format!(" for {}", self.operation) };
        let on = format!(" on {}", self.communicator);
        if operation.kind == OperationKind::Collective {
            text.extend(self.number.map(|number| format!(" #{number}")));
            text.extend((!self.communicator.is_empty()).then_some(on));
            text.extend(self.peer.map(|root| format!(", root {root}")));
            return text;
        }
        let mut peers: Vec<_> =
            group.iter().map(|(member, _)| member.operation.and_then(|it| it.peer)).collect();
        peers.sort_unstable();
        peers.dedup();
        text += if operation.kind.awaits_message() { " from " } else { " to " };
        text += &match peers.into_iter().collect::<Option<Vec<_>>>() {
            Some(peers) => names(&peers, &[]),
            None => "any rank".into(),
        };
        text.extend(common(group, |member| member.operation?.tag).map(|tag| match tag {
            Some(tag) => format!(", tag {tag}"),
            None => ", any tag".into(),
        }));
        text.extend((!["", "MPI_COMM_WORLD"].contains(&&*self.communicator)).then(|| format!(",{on}")));
        text
    }
}

fn communicator_name(id: u64, member: &Member, all: &[(Member, bool)]) -> String {
    let launch = member.process.mpi.as_ref().map(|mpi| (mpi.launch, mpi.size));
    let ranks = std::iter::once(member).chain(all.iter().map(|(member, _)| member));
    let ranks = ranks.filter_map(|member| member.process.mpi.as_ref());
    let views = ranks.filter(|mpi| Some((mpi.launch, mpi.size)) == launch).flat_map(|mpi| &mpi.communicators);
    match views.filter(|it| it.id == id).find(|it| !it.name.is_empty() || !it.members.is_empty()) {
        Some(found) if found.name.is_empty() => {
            let count: u64 = found.members.iter().map(|run| u64::from(run.count)).sum();
            let mut first: Vec<_> =
                found.members.iter().flat_map(|run| RankRun::ranks(run).take(8)).collect();
            first.sort_unstable();
            match first[..] {
                [a, b, c, ..] if count > 8 => format!("a communicator of {count} ranks ({a}, {b}, {c}, …)"),
                _ => format!("a communicator of {}", names(&first, &[])),
            }
        }
        found => found.map(|found| found.name.to_string()).unwrap_or_default(),
    }
}

fn nccl_name(communicator: &NcclCommunicator) -> String {
    match &*communicator.name {
        "" => format!("an NCCL communicator of {} ranks", communicator.size),
        name => name.into(),
    }
}

fn awaited(on: Blocked) -> &'static str {
    match on {
        Blocked::Mutex => "on a mutex or for a thread",
        Blocked::Lock => "on a lock",
        Blocked::OwnPipe => "on an inner pipe",
        Blocked::Child => "for a child",
        Blocked::Timer => "on a timer",
        Blocked::SharedMemory => "on a lock in shared memory",
        Blocked::Signal => "for a signal",
        Blocked::FileLock => "on a file lock",
        Blocked::Pipe => "on a pipe or a terminal",
        Blocked::Socket => "on a socket",
        Blocked::Disk => "on a disk",
        Blocked::Other => "in the kernel",
    }
}
