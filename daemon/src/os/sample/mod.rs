//! Samples of a process and its descendants: what each thread waits for, and the CPU time and data between two.

mod channels;
mod descriptors;
mod file_io;
mod member;
mod sockets;
mod syscall;
#[cfg(test)]
mod tests;
mod thread;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use gputally_model::process_facts::{Blocked, ProcessChange, ThreadChange, ThreadState};
use gputally_model::{Additive, Nanos};

use self::channels::{Channel, Ownership};
use self::file_io::IoCounters;
use self::member::Member;
use self::sockets::SocketSample;
pub use self::sockets::check_socket_counters;
use self::syscall::Wait;
use self::thread::{Activity, Thread};
use super::clock::monotonic;
use super::process::{Pid, ProcessInfo};
use super::reader::batch;
use super::tasks::{KnownPids, MAX_THREADS, STUCK, TOO_MANY, UNREADABLE, Unreadable, jiffy};

/// A process, and those of its descendants that the job does not measure on their own, at one time.
#[derive(Clone)]
pub(crate) struct TreeSample {
    pub at: Nanos,
    tree: Arc<Tree>,
}

struct Tree {
    root: Pid,
    members: BTreeMap<Pid, Member>,
    /// The members' children that were left out, since the job measures them.
    measured: Vec<Pid>,
    /// For each channel that a thread waits on, whether the members alone hold it.
    own_channels: HashMap<Channel, bool>,
    sockets: SocketSample,
}

impl TreeSample {
    /// `previous` is an earlier sample of the same process. What cannot have changed since is not read again.
    pub fn take(
        process: &ProcessInfo,
        known: &KnownPids,
        previous: Option<&Self>,
    ) -> Result<Self, Unreadable> {
        let (process, known, previous) = (process.clone(), Arc::clone(known), previous.cloned());
        batch(move || {
            let tree = Tree::read(&process, &known, previous.as_ref().map(|sample| &*sample.tree))?;
            Ok(Self { at: monotonic(), tree: Arc::new(tree) })
        })
    }

    /// What happened since an earlier sample of the same process.
    pub fn since(&self, before: &Self) -> ProcessChange {
        let (tree, earlier) = (&*self.tree, &*before.tree);
        let mut threads = Vec::new();
        let mut data_bytes = tree.sockets.bytes_since(&earlier.sockets);
        for (&pid, member) in &tree.members {
            let then = earlier.same_as(pid, member);
            let awaited: Vec<_> = member.threads.values().filter_map(Thread::awaited_thread).collect();
            threads.extend(member.threads.iter().map(|(&id, thread)| {
                let then = then.and_then(|then| then.threads.get(&id));
                ThreadChange {
                    id,
                    inner_id: (pid == tree.root).then_some(thread.inner_id),
                    is_essential: id == pid.0 || awaited.contains(&thread.inner_id),
                    name: Arc::clone(&thread.name),
                    cpu: thread.cpu.minus(then.map_or(Duration::ZERO, |then| then.cpu)),
                    sleeps: thread.sleeps.minus(then.map_or(0, |then| then.sleeps)),
                    all_sleeps: thread.sleeps,
                    reads: thread.io.reads().minus(then.map_or(0, |then| then.io.reads())),
                    writes: thread.io.writes().minus(then.map_or(0, |then| then.io.writes())),
                    state: tree.state(member, thread, id == pid.0),
                }
            }));
            data_bytes = data_bytes.plus(member.file_bytes_since(then, earlier.reaped_io(pid, tree)));
        }
        let of_living = threads.iter().map(|thread| thread.cpu).fold(Duration::ZERO, Additive::plus);
        let ended_cpu = tree.least_cpu_since(earlier).minus(of_living);
        ProcessChange { elapsed: self.at.since(before.at), threads, ended_cpu, data_bytes }
    }
}

impl Tree {
    fn read(process: &ProcessInfo, known: &KnownPids, previous: Option<&Self>) -> Result<Self, Unreadable> {
        let (root, mut members, mut measured) = (process.pid, BTreeMap::new(), Vec::new());
        let (mut queue, mut count) = (vec![(root, None)], 0);
        while let Some((pid, parent)) = queue.pop() {
            let member = Member::read(pid, previous.and_then(|tree| tree.members.get(&pid)));
            if pid.is_stuck() {
                return Err(STUCK);
            }
            let member = member?.filter(|member| match parent {
                Some(parent) => member.parent == parent,
                None => member.start_time == process.start_time,
            });
            // A descendant may end at any moment.
            let Some(member) = member else { continue };
            for child in member.children() {
                match known.contains(&child) {
                    true => measured.push(child),
                    false => queue.push((child, Some(pid))),
                }
            }
            count += member.threads.len().max(1);
            if count + queue.len() > MAX_THREADS {
                return Err(TOO_MANY);
            }
            members.insert(pid, member);
        }
        let directory = &members.get(&root).ok_or(UNREADABLE)?.directory;
        let inodes = members.values().flat_map(|member| member.descriptors.sockets.iter().copied());
        let sockets = SocketSample::take(directory, inodes.collect(), previous.map(|tree| &tree.sockets));

        // Another process gets a channel by a fork, which changes the members or their measured children.
        let settled = previous
            .filter(|tree| tree.measured == measured && tree.members.keys().eq(members.keys()))
            .map(|tree| &tree.own_channels);
        let (ownership, mut own_channels) = (Ownership::new(root, &members, &measured), HashMap::new());
        for wait in members.values().flat_map(|member| member.threads.values()).filter_map(Thread::wait) {
            // One channel from outside settles the wait.
            wait.channels().all(|channel| {
                *own_channels.entry(channel).or_insert_with(|| {
                    let settled = settled.and_then(|channels| channels.get(&channel).copied());
                    settled.unwrap_or_else(|| ownership.is_own(channel))
                })
            });
        }
        Ok(Self { root, members, measured, own_channels, sockets })
    }

    /// This tree's sample of the process that `member` is another sample of.
    fn same_as(&self, pid: Pid, member: &Member) -> Option<&Member> {
        self.members.get(&pid).filter(|own| own.start_time == member.start_time)
    }

    fn state(&self, member: &Member, thread: &Thread, is_first: bool) -> ThreadState {
        let wait = match &thread.activity {
            Activity::Runnable => return ThreadState::Runnable,
            Activity::Stopped => return ThreadState::Stopped,
            Activity::Asleep(wait) => wait,
        };
        let is_thread = |id| member.threads.values().any(|it| it.inner_id == id);
        let on = match *wait {
            Wait::Mutex(id) | Wait::SharedFutex { value: id, blocked: Blocked::Lock, .. }
                if is_thread(id) =>
            {
                Blocked::Mutex
            }
            Wait::Mutex(_) => Blocked::Lock,
            Wait::Plain(blocked) | Wait::SharedFutex { blocked, .. } => blocked,
            Wait::Descriptors(ref watched) => {
                watched.blocked(|channel| self.own_channels.get(&channel) == Some(&true))
            }
            Wait::Child(awaited) => {
                let sampled = |child: Pid| self.members.get(&child)?.threads.get(&child.0);
                let mut children = member.children().map(sampled).peekable();
                let is_inside = match awaited {
                    Some(id) => children.flatten().any(|child| child.inner_id == id),
                    None => children.peek().is_some() && children.all(|child| child.is_some()),
                };
                if is_inside { Blocked::Child } else { Blocked::Other }
            }
        };
        // A signal ends any of these waits but a mutex's, and goes to the first thread.
        let is_timed = is_first && thread.handles_alarm && Blocked::Mutex < on && on < Blocked::Timer;
        ThreadState::Blocked(if is_timed { Blocked::Timer } else { on })
    }

    /// What the descendants of `pid` that are gone from `later` had counted. A wait adds that to the parent's.
    fn reaped_io(&self, pid: Pid, later: &Self) -> IoCounters {
        let (mut sum, mut parents) = (IoCounters::default(), vec![pid]);
        while let Some(parent) = parents.pop() {
            for child in self.members.get(&parent).into_iter().flat_map(Member::children) {
                let Some(member) = self.members.get(&child).filter(|it| it.parent == parent) else {
                    continue;
                };
                if child != self.root && later.same_as(child, member).is_none() {
                    sum = sum.plus(member.io);
                    parents.push(child);
                }
            }
        }
        sum
    }

    /// A lower bound of the CPU time of all threads, ended or not.
    fn least_cpu_since(&self, earlier: &Self) -> Duration {
        // A measured child's whole time goes to the parent that waits for it, and is not the tree's.
        let with_children = earlier.measured.iter().all(|child| self.measured.contains(child));
        let total = |tree: &Self, side: usize| {
            let parts = tree.members.values().map(|member| member.cpu[side]);
            let parts = parts.map(|cpu| if with_children { cpu.own.plus(cpu.children) } else { cpu.own });
            parts.fold(Duration::ZERO, Additive::plus)
        };
        // Each time is the sum of two that were rounded down.
        let roundings = self.members.iter().map(|(&pid, member)| {
            let then = earlier.same_as(pid, member).map(|then| then.cpu[1]).unwrap_or_default();
            2 * (u32::from(member.cpu[0].own != then.own)
                + u32::from(member.cpu[0].children != then.children))
        });
        total(self, 0).minus(total(earlier, 1)).minus(jiffy() * roundings.sum())
    }
}
