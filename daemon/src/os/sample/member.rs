//! The sample of one process of a tree.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::Additive;

use super::descriptors::{Descriptors, ProcDir};
use super::file_io::IoCounters;
use super::thread::Thread;
use crate::os::process::{Pid, Stat};
use crate::os::tasks::{MAX_THREADS, UNREADABLE, Unreadable};

const HIDDEN: Unreadable = "hides its I/O counters from the daemon, which needs CAP_SYS_PTRACE for them";

/// A process's CPU time, in whole jiffies.
#[derive(Clone, Copy, Default)]
pub(super) struct ProcessCpu {
    /// Of all its threads, ended or not.
    pub own: Duration,
    /// Of the children that it has waited for.
    pub children: Duration,
}

pub(super) struct Member {
    pub parent: Pid,
    pub start_time: u64,
    /// The process has not called `exec` since it was forked.
    pub is_fork: bool,
    /// The directory of a living thread, since the first one's shows nothing once that has ended.
    pub directory: ProcDir,
    /// The first thread's state letter.
    state: char,
    /// The living threads.
    pub threads: BTreeMap<u32, Thread>,
    /// From before and after the threads were read.
    pub cpu: [ProcessCpu; 2],
    /// With ended threads, and the children that the process has waited for.
    pub io: IoCounters,
    pub descriptors: Arc<Descriptors>,
}

impl Member {
    /// `None` if the process is gone.
    pub fn read(pid: Pid, previous: Option<&Self>) -> Result<Option<Self>, Unreadable> {
        let Some(stat) = Stat::of(pid) else { return Ok(None) };
        let previous = previous.filter(|previous| previous.start_time == stat.start_time);
        // The freezer of cgroup v1 takes and frees sleeping threads without running them.
        let reusable = previous.filter(|previous| (previous.state == 'D') == (stat.state == 'D'));
        let ids = match stat.threads {
            1 => vec![pid.0],
            _ => ProcDir::of_process(pid).numbers("task", MAX_THREADS + 1).unwrap_or_default(),
        };
        let (mut threads, mut has_run) = (BTreeMap::new(), false);
        for id in ids {
            let earlier = reusable.and_then(|previous| previous.threads.get(&id));
            let first_state = (id == pid.0).then_some(stat.state);
            if let Some(thread) = Thread::read(pid, id, first_state, earlier)? {
                has_run |= earlier.is_none_or(|earlier| thread.may_have_run_since(earlier));
                threads.insert(id, thread);
            }
        }
        let directory = ProcDir::of_thread(pid, threads.keys().next().copied().unwrap_or(pid.0));
        let cpu = |stat: &Stat| ProcessCpu { own: stat.cpu, children: stat.children_cpu };
        let unchanged = previous.filter(|previous| !has_run && previous.threads.len() == threads.len());
        let (io, descriptors, after) = match unchanged {
            Some(previous) => (previous.io, Arc::clone(&previous.descriptors), cpu(&stat)),
            None => {
                let io = IoCounters::read(&ProcDir::of_process(pid));
                let descriptors = Descriptors::renew(&directory, previous.map(|it| &it.descriptors));
                let Some(after) = Stat::of(pid) else { return Ok(None) };
                let io = match io {
                    Ok(io) => io,
                    // The files of a process that has given up its memory belong to root.
                    Err(_) if after.dying => previous.map(|previous| previous.io).unwrap_or_default(),
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(HIDDEN),
                    Err(_) => return Err(UNREADABLE),
                };
                (io, descriptors, cpu(&after))
            }
        };
        Ok(Some(Self {
            parent: stat.parent,
            start_time: stat.start_time,
            is_fork: stat.is_fork,
            directory,
            state: stat.state,
            threads,
            cpu: [cpu(&stat), after],
            io,
            descriptors,
        }))
    }

    pub fn children(&self) -> impl Iterator<Item = Pid> {
        self.threads.values().flat_map(|thread| thread.children.iter().copied())
    }

    /// The data that went through files and pipes. `reaped` is what `io` has gained of ended children's past.
    pub fn file_bytes_since(&self, before: Option<&Self>, reaped: IoCounters) -> u64 {
        // Thread by thread, so that one's many small calls do not hide another's data.
        let of_threads = self.threads.iter().map(|(id, thread)| {
            let earlier = before.and_then(|before| before.threads.get(id));
            thread.io.minus(earlier.map(|earlier| earlier.io).unwrap_or_default())
        });
        let whole = self.io.minus(before.map(|before| before.io).unwrap_or_default()).minus(reaped);
        let of_ended = of_threads.clone().fold(whole, Additive::minus);
        let by_size = of_threads.chain([of_ended]).map(IoCounters::data_bytes).fold(0, Additive::plus);
        let by_position = self.descriptors.advance_since(before.map(|before| &*before.descriptors));
        // A seek moves the position and no data.
        by_size.max(by_position.min(whole.all_bytes()))
    }
}
