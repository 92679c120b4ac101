//! Whether a pipe, an eventfd or a pair of sockets is held by a tree's members alone.
//!
//! Other processes share a channel by inheriting it, so the root's parent and siblings and the measured children
//! are searched. Where they cannot be, the channel is not the tree's own.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use super::descriptors::{MAX_DESCRIPTORS, ProcDir, Target};
use super::member::Member;
use super::sockets::unix_peer;
use crate::os::process::Pid;
use crate::os::tasks::{MAX_THREADS, number};

/// The most processes outside the tree whose descriptors are searched.
const MAX_RELATIVES: usize = 32;

/// A socket or a pipe by its inode, or an eventfd by its ID.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Channel {
    Socket(u64),
    Pipe(u64),
    Event(u64),
}

impl Channel {
    pub fn of(directory: &ProcDir, descriptor: u32, target: &Target) -> Option<Self> {
        match *target {
            Target::Socket(inode) => Some(Self::Socket(inode)),
            Target::Pipe(inode) => Some(Self::Pipe(inode)),
            Target::Event => number(&directory.info(descriptor)?.1, "eventfd-id:").map(Self::Event),
            _ => None,
        }
    }
}

/// Each channel's descriptors in some processes. `None` if they cannot all be read.
type Holders = Option<HashMap<Channel, Vec<(ProcDir, u32)>>>;

/// Searches each group of processes at most once, and only when needed.
pub(super) struct Ownership<'a> {
    root: Pid,
    members: &'a BTreeMap<Pid, Member>,
    measured: &'a [Pid],
    in_members: OnceCell<Holders>,
    in_measured: OnceCell<Holders>,
    in_parent_and_siblings: OnceCell<Holders>,
}

impl<'a> Ownership<'a> {
    pub fn new(root: Pid, members: &'a BTreeMap<Pid, Member>, measured: &'a [Pid]) -> Self {
        let [in_members, in_measured, in_parent_and_siblings] = [const { OnceCell::new() }; 3];
        Self { root, members, measured, in_members, in_measured, in_parent_and_siblings }
    }

    pub fn is_own(&self, channel: Channel) -> bool {
        self.prove_own(channel) == Some(true)
    }

    fn prove_own(&self, channel: Channel) -> Option<bool> {
        let ends = match channel {
            Channel::Socket(inode) => vec![channel, Channel::Socket(unix_peer(inode)?)],
            _ => vec![channel],
        };
        let inside = self.in_members.get_or_init(|| {
            let living = self.members.values().filter(|member| !member.threads.is_empty());
            holders(living.map(|member| member.directory.clone()))
        });
        let mut flags = Vec::new();
        for end in &ends {
            for (directory, descriptor) in inside.as_ref()?.get(end)? {
                flags.push((directory.pid, directory.info(*descriptor)?.0));
            }
        }
        let has = |mode| flags.iter().any(|(_, flags)| flags & libc::O_ACCMODE == mode);
        if matches!(channel, Channel::Pipe(_)) && !(has(libc::O_RDONLY) && has(libc::O_WRONLY)) {
            return Some(false);
        }
        let lack =
            |holders: &Holders| holders.as_ref().map(|it| !ends.iter().any(|end| it.contains_key(end)));
        if !lack(self.in_measured.get_or_init(|| relatives(self.measured)))? {
            return Some(false);
        }
        // A descriptor that `exec` would have closed is younger than the root's program.
        let root = self.members.get(&self.root)?;
        let mut in_root = flags.iter().filter(|(pid, _)| *pid == self.root).peekable();
        if !root.is_fork && in_root.peek().is_some() && in_root.all(|(_, flags)| flags & libc::O_CLOEXEC != 0)
        {
            return Some(true);
        }
        lack(self.in_parent_and_siblings.get_or_init(|| relatives(&self.parent_and_siblings(root.parent)?)))
    }

    fn parent_and_siblings(&self, parent: Pid) -> Option<Vec<Pid>> {
        let mut all = vec![parent];
        for thread in ProcDir::of_process(parent).numbers("task", MAX_THREADS).ok()? {
            all.extend(parent.children_of(thread).unwrap_or_default());
        }
        all.retain(|&pid| pid != self.root);
        Some(all)
    }
}

fn relatives(pids: &[Pid]) -> Holders {
    (pids.len() <= MAX_RELATIVES).then(|| holders(pids.iter().copied().map(ProcDir::of_process)))?
}

fn holders(processes: impl Iterator<Item = ProcDir>) -> Holders {
    let mut holders = HashMap::<_, Vec<_>>::new();
    for directory in processes {
        let descriptors = match directory.numbers("fd", MAX_DESCRIPTORS) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            listed => listed.ok().filter(|listed| listed.len() < MAX_DESCRIPTORS)?,
        };
        let mut is_hidden = !descriptors.is_empty();
        for descriptor in descriptors {
            let Some(target) = directory.target(descriptor) else { continue };
            is_hidden = false;
            if let Some(channel) = Channel::of(&directory, descriptor, &target) {
                holders.entry(channel).or_default().push((directory.clone(), descriptor));
            }
        }
        if is_hidden {
            return None;
        }
    }
    Some(holders)
}
