//! What the kernel says of the threads of a process, and of its descendants.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use gputally_model::Additive;

use serde::{Deserialize, Serialize};

use super::process::{Pid, ProcessInfo, Stat};
use super::reader::batch;

/// The most threads that are read for one process.
pub(super) const MAX_THREADS: usize = 4096;
/// Where the threads of a frozen cgroup sleep, which shows in no state.
pub(super) const FREEZERS: [&str; 3] = ["do_freezer_trap", "get_signal", "__refrigerator"];

/// Why a process cannot be looked at, as the end of a sentence about it.
pub(crate) type Unreadable = &'static str;
pub(super) const TOO_MANY: Unreadable = "has too many threads to look at";
pub(super) const UNREADABLE: Unreadable = "cannot be looked at in /proc";
pub(crate) const STUCK: Unreadable = "is stuck in the kernel, or has a child that is";

/// The processes that a job measures one by one.
pub(crate) type KnownPids = Arc<HashSet<Pid>>;

/// The unit of CPU time in `/proc`.
pub(crate) fn jiffy() -> Duration {
    Duration::from_secs(1) / procfs::ticks_per_second().try_into().unwrap_or(100)
}

/// A thread's state in the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ThreadState {
    /// On a CPU, or ready for one.
    Runnable,
    /// In a wait that cannot be interrupted, as for a disk.
    Disk,
    Stopped,
    Asleep,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Task {
    /// The thread's ID as the segment has it. `None` in a descendant.
    pub inner: Option<u32>,
    pub run: ThreadState,
    pub cpu: Duration,
}

/// A process and those of its descendants that the job does not measure on their own.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProcessTree {
    pub tasks: BTreeMap<u32, Task>,
    pub members: Vec<u32>,
    /// All their CPU time, with that of ended threads and children, from before and after `tasks` were read.
    pub cpu: [Duration; 2],
}

impl ProcessTree {
    pub fn read(process: &ProcessInfo, known: &KnownPids) -> Result<Self, Unreadable> {
        let (process, known) = (process.clone(), Arc::clone(known));
        batch(move || Self::walk(&process, &known))
    }

    fn walk(process: &ProcessInfo, known: &KnownPids) -> Result<Self, Unreadable> {
        let mut tree = Self { members: vec![process.pid.0], ..Self::default() };
        let mut next = 0;
        while let Some(&pid) = tree.members.get(next) {
            let root = (next == 0).then_some(process);
            let children = match tree.add(Pid(pid), root) {
                Some(children) => children,
                None if Pid(pid).is_stuck() => return Err(STUCK),
                // A descendant may end at any moment.
                None => root.is_none().then(Vec::new).ok_or(UNREADABLE)?,
            };
            tree.members.extend(children.into_iter().filter(|&child| !known.contains(&Pid(child))));
            next += 1;
            if tree.tasks.len().max(tree.members.len()) > MAX_THREADS {
                return Err(TOO_MANY);
            }
        }
        Ok(tree)
    }

    /// Adds a process's threads, and gives its children.
    fn add(&mut self, pid: Pid, root: Option<&ProcessInfo>) -> Option<Vec<u32>> {
        let whole =
            || Stat::of(pid).filter(|stat| root.is_none_or(|root| root.start_time == stat.start_time));
        let (before, mut children) = (whole()?, Vec::new());
        let entries = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.take(MAX_THREADS + 1);
        for thread in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()) {
            let file = |name| format!("task/{thread}/{name}");
            let stat = || Stat::read(pid, &file("stat")).ok();
            let Some(own) = stat() else { continue };
            let inner = root.and_then(|root| match root.inner_pid == u64::from(pid.0) {
                true => Some(thread),
                false => number(&text(pid, &file("status"))?, "NSpid:")?.try_into().ok(),
            });
            let run = match own.state {
                'R' => ThreadState::Runnable,
                'D' => ThreadState::Disk,
                'T' | 't' => ThreadState::Stopped,
                _ => ThreadState::Asleep,
            };
            self.tasks.insert(thread, Task { inner, run, cpu: own.cpu });
            // A kernel without this file hides the descendants.
            let listed = text(pid, &file("children")).or_else(|| stat().is_none().then(String::new))?;
            children.extend(listed.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
        }
        for (sum, stat) in self.cpu.iter_mut().zip([before, whole()?]) {
            *sum = sum.plus(stat.cpu).plus(stat.children_cpu);
        }
        Some(children)
    }

    /// The bytes that each member has read and written, by calls or through mappings.
    pub fn bytes(&self) -> Result<BTreeMap<u32, u64>, Unreadable> {
        let mut all = BTreeMap::new();
        for (index, &pid) in self.members.iter().enumerate() {
            let Some(counters) = text(Pid(pid), "io") else {
                if Pid(pid).is_stuck() {
                    return Err(STUCK);
                }
                if index == 0 || Stat::of(Pid(pid)).is_some_and(|stat| stat.state != 'Z') {
                    return Err(
                        "hides its I/O counters from the daemon, which needs CAP_SYS_PTRACE for them",
                    );
                }
                continue;
            };
            let both = |names: [&str; 2]| names.map(|name| number(&counters, name).unwrap_or(0));
            let [[read, wrote], [fetched, stored]] =
                [both(["rchar:", "wchar:"]), both(["read_bytes:", "write_bytes:"])];
            all.insert(pid, read.max(fetched).plus(wrote.max(stored)));
        }
        Ok(all)
    }

    /// Whether the process is stopped by a signal or a debugger, or frozen.
    pub fn is_suspended(&self) -> bool {
        self.members.first().is_some_and(|pid| {
            self.tasks.get(pid).is_some_and(|task| task.run == ThreadState::Stopped)
                || text(Pid(*pid), "wchan").is_some_and(|place| FREEZERS.contains(&place.as_str()))
        })
    }
}

/// How often a thread has slept, and how often it has been made to leave the CPU or has yielded it.
pub(crate) fn switches(pid: Pid, thread: u32) -> Option<[u64; 2]> {
    let status = text(pid, &format!("task/{thread}/status"))?;
    Some([number(&status, "voluntary_ctxt_switches:")?, number(&status, "nonvoluntary_ctxt_switches:")?])
}

/// A thread chooses its own name, which may be no UTF-8.
fn text(pid: Pid, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&pid.read(file).ok()?).into_owned())
}

/// The last number on the line that starts with `name`.
pub(super) fn number(text: &str, name: &str) -> Option<u64> {
    text.split('\n').find_map(|line| line.strip_prefix(name))?.split_whitespace().next_back()?.parse().ok()
}
