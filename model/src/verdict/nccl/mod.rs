//! Who waits for whom in NCCL.
//!
//! NCCL's operations end on the device, unseen, and hosts run ahead of devices. So the counts say which rank is
//! awaited, but not whether a host's wait is for a collective. A device that spins suggests that it is. That is proof
//! enough where the counts show an operation that can never end, or where a spin is known to be a hang.

pub(super) mod members;

use std::collections::HashMap;

use self::members::{Member, Members};
use super::process::{ProcessEvidence, ProcessState, Spin};
use super::wait_for::WaitFor;
use super::words::names;
use crate::nccl_state::{NcclCollective, NcclCommunicator};
use crate::process_facts::ExitStatus;

/// The operation that best explains why a process waits for its device.
#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    pub communicator: &'a NcclCommunicator,
    /// `None` for a send or a receive.
    pub number: Option<u64>,
    pub collective: Option<&'a NcclCollective>,
}

impl<'a> Pending<'a> {
    fn at(member: &Member<'a>, number: u64) -> Self {
        Self { communicator: member.own, number: Some(number), collective: member.collective(number) }
    }

    /// "AllReduce #8121".
    pub fn name(&self) -> String {
        let operation = self.collective.map_or("collective", |it| &it.operation);
        self.number.map_or("an NCCL send or receive".into(), |number| format!("{operation} #{number}"))
    }
}

/// How a process that waits for its device stands with its peers.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Some member has not entered a collective that this process has.
    Ahead,
    /// No member lags, and the device spins.
    Spinning,
    /// The wait may be for an NCCL operation, or for other work.
    Unsure,
}

/// What the analysis finds, beside what it adds to the [`WaitFor`].
#[derive(Default)]
pub(super) struct Nccl<'a> {
    /// One for each process.
    pub pending: Vec<Option<Pending<'a>>>,
    /// Some process is known to wait for another.
    pub has_waiters: bool,
    /// Whether each process has entered another collective than most, if some have.
    pub mismatched: Option<Vec<bool>>,
    /// Every rank that is awaited waits itself, and some are in an operation that none has failed to enter.
    pub is_hung: bool,
    /// Nothing but devices that spin shows that the waits are for peers, and not for kernels of the job's own.
    pub rests_on_spin: bool,
    /// Which ranks have not entered what, or that all have.
    pub remark: Option<String>,
    /// Why some process may still be getting work done.
    pub doubt: Option<String>,
}

struct Analysis<'a> {
    processes: &'a [ProcessEvidence],
    /// By ID, so that the same evidence always gives the same words.
    communicators: Vec<(u64, Members<'a>)>,
    roles: Vec<Option<Role>>,
    found: Nccl<'a>,
}

impl<'a> Nccl<'a> {
    /// Joins NCCL's waits to MPI's.
    pub fn of(processes: &'a [ProcessEvidence], spin_is_hang: bool, wait_for: &mut WaitFor) -> Self {
        let mut communicators = Vec::from_iter(Members::of(processes));
        if communicators.is_empty() {
            return Self::default();
        }
        communicators.sort_unstable_by_key(|(id, _)| *id);
        let mut analysis = Analysis { processes, communicators, roles: Vec::new(), found: Self::default() };
        analysis.find_roles();
        let is_owed = analysis.mark_awaited(wait_for);
        analysis.find_mismatch();
        analysis.conclude(spin_is_hang, wait_for);
        let found = analysis.found;
        Self { rests_on_spin: found.has_waiters && !is_owed && found.mismatched.is_none(), ..found }
    }
}

/// The communicators in which some process that waits for its device may have an operation.
fn in_use<'a, 'b>(
    all: &'b [(u64, Members<'a>)],
    roles: &[Option<Role>],
) -> impl Iterator<Item = &'b Members<'a>> {
    let may_wait = |member: &Member| roles[member.index].is_some() && !member.own.is_freed;
    all.iter().map(|(_, members)| members).filter(move |members| members.all.iter().any(may_wait))
}

impl<'a> Analysis<'a> {
    fn members(&self, id: u64) -> Option<&Members<'a>> {
        let found = self.communicators.binary_search_by_key(&id, |(id, _)| *id).ok()?;
        Some(&self.communicators[found].1)
    }

    fn is_hidden(&self, process: &ProcessEvidence) -> bool {
        process.nccl.iter().any(|own| !own.is_freed && self.members(own.id).is_some_and(|it| it.is_hidden))
    }

    fn is_waiter(&self, index: usize) -> bool {
        matches!(self.roles[index], Some(Role::Ahead | Role::Spinning))
    }

    /// Whether a member's wait may be behind this communicator, and not only behind others that it has gone on to.
    fn is_current(&self, member: &Member) -> bool {
        let latest = self.processes[member.index].nccl.iter().find(|own| !own.is_freed);
        !member.own.is_freed
            && (member.own.has_open_operation() || latest.is_some_and(|it| it.id == member.own.id))
    }

    fn find_roles(&mut self) {
        let views = self.communicators.iter().flat_map(|(id, members)| {
            members.all.iter().map(move |member| ((*id, member.own.rank), (member, members)))
        });
        let views: HashMap<_, _> = views.collect();
        let role_of = |process: &ProcessEvidence| {
            let waits = matches!(
                process.state,
                ProcessState::OnDevice | ProcessState::InNccl(Spin::Spins | Spin::Unknown)
            );
            let live = process.nccl.iter().filter(|own| waits && !own.is_freed);
            let mut live = live.filter_map(|own| views.get(&(own.id, own.rank)));
            let is_ahead = |(member, members): &&(&Member, &Members)| {
                !members.is_hidden && member.own.entered > members.least() && self.is_current(member)
            };
            if let Some((member, members)) = live.clone().find(is_ahead) {
                return (Some(Role::Ahead), Some(Pending::at(member, members.least() + 1)));
            }
            if waits && self.is_hidden(process) {
                return (Some(Role::Unsure), None);
            }
            let Some((member, _)) = live.find(|(member, _)| member.own.has_open_operation()) else {
                return (None, None);
            };
            let pending = match member.own.entered > member.own.waited_past {
                true => Pending::at(member, member.own.entered),
                false => Pending { communicator: member.own, number: None, collective: None },
            };
            let spins = process.state == ProcessState::InNccl(Spin::Spins);
            (Some(if spins { Role::Spinning } else { Role::Unsure }), Some(pending))
        };
        (self.roles, self.found.pending) = self.processes.iter().map(role_of).unzip();
        self.found.has_waiters = (0..self.roles.len()).any(|index| self.is_waiter(index));
    }

    /// Marks the members that a waiter needs, and that wait for no rank themselves or are gone.
    /// Says whether some such rank owes another an operation, whatever the devices run.
    fn mark_awaited(&mut self, wait_for: &mut WaitFor) -> bool {
        let standings = &mut wait_for.standings;
        (0..standings.len())
            .filter(|&index| self.is_waiter(index))
            .for_each(|index| standings[index].is_blocker = false);
        let mut is_owed = standings.iter().any(|it| it.is_blocker || it.is_deadlocked);
        let mut remark = None;
        for (_, members) in self.communicators.iter().filter(|(_, members)| !members.is_hidden) {
            let waiters = || members.all.iter().filter(|it| self.is_waiter(it.index) && self.is_current(it));
            let Some(most) = waiters().map(|member| member.own.entered).max() else { continue };
            // A member that has entered an operation can still hold it up, as with a long kernel before it.
            let spins_here = |member: &Member| {
                self.roles[member.index] == Some(Role::Spinning) && member.own.has_open_operation()
            };
            let (needs_all, mut is_any_missed) = (waiters().any(spins_here), false);
            for member in members.all.iter().filter(|member| needs_all || member.own.entered < most) {
                let (lags, standing) = (member.own.entered < most, &mut standings[member.index]);
                let is_missed = match self.processes[member.index].state {
                    ProcessState::Ended(status) => lags || status != Some(ExitStatus::Code(0)),
                    _ if lags && member.own.is_freed => true,
                    ref state => {
                        standing.is_blocker |=
                            *state != ProcessState::InMpi && self.roles[member.index].is_none();
                        false
                    }
                };
                standing.is_missed |= is_missed;
                is_any_missed |= is_missed;
                is_owed |= is_missed || lags && standing.is_blocker;
            }
            waiters().for_each(|member| standings[member.index].is_deadlocked |= is_any_missed);
            let is_named = |it: &&Member| {
                it.own.entered < most && (standings[it.index].is_blocker || standings[it.index].is_missed)
            };
            if let Some(first) = members.all.iter().find(is_named).filter(|_| remark.is_none()) {
                remark = Some(self.not_entered(members, first.own.entered));
            }
        }
        self.found.remark = remark;
        // A spinning device may be behind an operation that an unrelated wait has hidden, on any communicator.
        if self.roles.contains(&Some(Role::Spinning))
            && !standings.iter().any(|it| it.is_blocker || it.is_deadlocked)
        {
            for ((standing, process), role) in standings.iter_mut().zip(self.processes).zip(&self.roles) {
                standing.is_blocker = role.is_none()
                    && process.nccl.iter().any(|own| !own.is_freed)
                    && !matches!(process.state, ProcessState::InMpi | ProcessState::Ended(_));
            }
        }
        is_owed
    }

    /// "rank 5 has not entered AllReduce #8121, which ranks 0-4,6-7 have".
    fn not_entered(&self, members: &Members<'a>, entered: u64) -> String {
        let (late, ahead) = members.all.split_at(members.all.partition_point(|it| it.own.entered <= entered));
        let number = entered.saturating_add(1);
        let known =
            ahead.iter().find(|member| member.collective(number).is_some()).unwrap_or(&members.all[0]);
        let has = |group: &[Member]| if group.len() == 1 { "has" } else { "have" };
        let operation = Pending::at(known, number).name();
        let [late, ahead] = [late, ahead].map(|group| format!("{} {}", self.names(group), has(group)));
        format!("{late} not entered {operation}, which {ahead}")
    }

    fn names(&self, members: &[Member]) -> String {
        let all = members.iter().map(|member| self.processes[member.index].name);
        let mut ranks: Vec<_> = all.clone().filter_map(|name| name.rank).collect();
        let mut pids: Vec<_> = all.filter(|name| name.rank.is_none()).map(|name| name.pid).collect();
        for numbers in [&mut ranks, &mut pids] {
            numbers.sort_unstable();
            numbers.dedup();
        }
        names(&ranks, &pids)
    }

    fn find_mismatch(&mut self) {
        let mut awaited = in_use(&self.communicators, &self.roles).filter(|members| !members.is_hidden);
        let Some((members, number)) = awaited.find_map(|it| Some((it, it.first_difference()?))) else {
            return;
        };
        let mut sides = HashMap::<_, Vec<Member>>::new();
        for member in &members.all {
            let Some(collective) = member.collective(number) else { continue };
            sides.entry(collective).or_default().push(*member);
            if self.roles[member.index].is_some() {
                self.found.pending[member.index] = Some(Pending::at(member, number));
            }
        }
        let mut sides = Vec::from_iter(sides);
        sides.sort_by_key(|(_, side)| {
            (std::cmp::Reverse(side.len()), side.iter().map(|it| it.own.rank).min())
        });
        let has_majority = matches!(&sides[..], [first, second, ..] if first.1.len() > second.1.len());
        let mut mismatched = vec![false; self.processes.len()];
        let at_fault = sides.iter().skip(has_majority.into()).flat_map(|(_, side)| side);
        at_fault.for_each(|member| mismatched[member.index] = true);
        let clauses = sides.iter().take(3).map(|(collective, side)| {
            format!("{} entered {} ({collective})", self.names(side), collective.operation)
        });
        self.found.remark = Some(format!("as #{number}, {}", clauses.collect::<Vec<_>>().join(" but ")));
        self.found.mismatched = Some(mismatched);
    }

    /// Why it is not shown that a process does nothing but wait for its peers.
    fn doubt(&self, index: usize) -> Option<String> {
        let (process, role) = (&self.processes[index], self.roles[index]);
        let name = process.name;
        Some(match process.state {
            _ if role == Some(Role::Unsure) && self.is_hidden(process) => {
                format!("CUDA graphs hide which collectives {name} has entered")
            }
            ProcessState::InNccl(Spin::Spins) if role.is_some() => return None,
            ProcessState::InNccl(Spin::Unknown) if role.is_some() => {
                format!("the driver does not show whether the device of {name} spins or works")
            }
            ProcessState::OnDevice if role.is_some() => format!("{name} may have a thread that goes on"),
            ProcessState::InNccl(_) => format!("{name} waits for other work on its device"),
            _ => return None,
        })
    }

    /// Where no awaited rank is free to go on, the waiters are in a deadlock or in a collective that hangs.
    fn conclude(&mut self, spin_is_hang: bool, wait_for: &mut WaitFor) {
        let all = 0..self.processes.len();
        let unseen = in_use(&self.communicators, &self.roles).find_map(Members::unseen);
        // Where some awaited rank waits for no other, the counts alone name it.
        let is_open = wait_for.standings.iter().any(|it| it.is_blocker || it.is_deadlocked);
        let matters = |&index: &usize| self.roles[index].is_some_and(|role| role == Role::Unsure || !is_open);
        let missing = all.clone().filter(matters).find_map(|index| self.doubt(index));
        self.found.doubt = all.clone().find_map(|index| self.doubt(index));
        wait_for.missing = wait_for.missing.take().or(missing).or_else(|| unseen.clone());
        wait_for.unseen = wait_for.unseen.take().or(unseen);

        if !self.found.has_waiters || is_open || wait_for.missing.is_some() || wait_for.has_match {
            return;
        }
        let spinning = all.clone().find(|&index| self.roles[index] == Some(Role::Spinning));
        if let Some(pending) = spinning.and_then(|index| self.found.pending[index]) {
            self.found.is_hung = true;
            let left = if spin_is_hang { "left it" } else { "been seen to leave it" };
            let remark = match pending.number {
                Some(_) => format!("all ranks have entered {}, and none has {left}", pending.name()),
                None => "every device spins".into(),
            };
            self.found.remark.get_or_insert(remark);
            return;
        }
        for index in all {
            wait_for.standings[index].is_deadlocked =
                self.is_waiter(index) || self.processes[index].state == ProcessState::InMpi;
        }
    }
}
