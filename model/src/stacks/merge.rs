//! Merges equal stacks, on one node and across nodes.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::{Frame, ProcessStacks, Stack, Stacks};
use crate::process_facts::Place;

/// The most groups, and the most frames in all of them.
const MAX_GROUPS: usize = 128;
const MAX_FRAMES: usize = 2048;
/// The outermost frames that tell a library's running threads apart.
const ROOT_FRAMES: usize = 4;

/// A frame without its place in the function.
fn function_of(frame: &Frame) -> Frame {
    Frame { place: Place { line: None, address: 0, ..frame.place.clone() }, ..frame.clone() }
}

impl Stack {
    /// What the threads of a group have in common. Running threads are never caught in the same place, so only
    /// the user's code and the function that it calls count for them.
    fn key(&self) -> impl Ord + use<> {
        let inner = match self.frames.iter().position(|frame| frame.is_own) {
            _ if !self.is_running => None,
            Some(own) => Some(own.saturating_sub(1)),
            None => Some(self.frames.len().saturating_sub(ROOT_FRAMES)),
        };
        let frames = self.frames.iter().enumerate().skip(inner.unwrap_or(0));
        let frames =
            frames.map(|(at, frame)| if Some(at) == inner { function_of(frame) } else { frame.clone() });
        let kind = (self.is_main_thread, self.is_child, self.is_running, self.ranks.is_empty());
        (kind, self.thread_name.clone(), self.problem.clone(), Vec::from_iter(frames))
    }

    fn join(&mut self, mut other: Self) {
        self.ranks.append(&mut other.ranks);
        self.pids.append(&mut other.pids);
        self.threads = self.threads.saturating_add(other.threads);
        self.inner_frames_differ |= other.inner_frames_differ;
        if self.frames == other.frames {
            return;
        }
        let pairs = || self.frames.iter().rev().zip(other.frames.iter().rev());
        let shared = pairs().take_while(|(one, other)| one == other).count();
        let next = pairs().nth(shared).map(|(one, other)| (function_of(one), function_of(other)));
        let function = next.filter(|(one, other)| one == other).map(|(function, _)| function);
        self.frames.splice(..self.frames.len() - shared, function);
        self.inner_frames_differ = true;
    }
}

impl Stacks {
    /// Merges the threads of a node's processes.
    pub fn of(taken: SystemTime, processes: &[ProcessStacks]) -> Self {
        let is_in_number = |letter: char| letter.is_ascii_digit() || " _-".contains(letter);
        let each = processes.iter().flat_map(|process| {
            process.threads.iter().map(move |thread| Stack {
                ranks: process.rank.into_iter().collect(),
                pids: vec![process.pid],
                threads: 1,
                thread_name: match thread.id == process.pid {
                    true => thread.name.clone(),
                    false => thread.name.trim_end_matches(is_in_number).into(),
                },
                is_main_thread: thread.id == process.pid,
                is_child: process.parent.is_some(),
                is_running: thread.sleeps.is_none() && !thread.frames.is_empty(),
                frames: thread.frames.clone(),
                inner_frames_differ: false,
                problem: thread.problem.clone(),
            })
        });
        Self::grouped(taken, each, 0)
    }

    /// Merges nodes' stacks. They are as old as the oldest.
    pub fn merge(nodes: Vec<Self>) -> Option<Self> {
        let taken = nodes.iter().map(|node| node.taken).min()?;
        let omitted = nodes.iter().map(|node| node.omitted_threads).fold(0, u32::saturating_add);
        Some(Self::grouped(taken, nodes.into_iter().flat_map(|node| node.groups), omitted))
    }

    fn grouped(taken: SystemTime, all: impl Iterator<Item = Stack>, omitted: u32) -> Self {
        let mut by_key = BTreeMap::<_, Stack>::new();
        for stack in all {
            match by_key.get_mut(&stack.key()) {
                Some(group) => group.join(stack),
                None => _ = by_key.insert(stack.key(), stack),
            }
        }
        let mut groups = Vec::from_iter(by_key.into_values());
        for numbers in groups.iter_mut().flat_map(|group| [&mut group.ranks, &mut group.pids]) {
            numbers.sort_unstable();
            numbers.dedup();
        }
        groups.sort_by_key(|it| {
            let members = if it.ranks.is_empty() { &it.pids } else { &it.ranks };
            let is_rare = (members.len(), it.is_child, !it.is_main_thread);
            (!it.is_programs(), it.ranks.is_empty(), is_rare, members.first().copied())
        });
        let mut frames = 0;
        let fits = |group: &&Stack| {
            frames += group.frames.len();
            frames <= MAX_FRAMES
        };
        let count = groups.iter().take(MAX_GROUPS).take_while(fits).count();
        let omitted_threads =
            groups.drain(count..).map(|group| group.threads).fold(omitted, u32::saturating_add);
        Self { taken, groups, omitted_threads }
    }
}
