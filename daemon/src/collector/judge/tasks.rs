//! What the kernel says of the threads of a process, and of the helpers that it has started.

use std::collections::BTreeMap;
use std::time::Duration;

use gputally_model::Additive;
use procfs::FromRead;
use serde::{Deserialize, Serialize};

use crate::jobs::{Identity, Pid, proc_is_ours};

/// The most threads that are read for one process.
const MOST_THREADS: usize = 4096;
/// Where the threads of a frozen cgroup sleep, which shows in no state.
const FREEZERS: [&str; 3] = ["do_freezer_trap", "get_signal", "__refrigerator"];

/// Why a process cannot be looked at, as the end of a sentence about it.
pub(super) type Hidden = &'static str;
const UNREADABLE: Hidden = "cannot be looked at in /proc";

/// The unit of CPU time in `/proc`.
pub(super) fn jiffy() -> Duration {
    Duration::from_secs(1) / procfs::ticks_per_second().try_into().unwrap_or(100)
}

/// A thread's state in the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Run {
    /// On a CPU, or ready for one.
    Runnable,
    /// In a wait that cannot be interrupted, as for a disk.
    Disk,
    Stopped,
    Asleep,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Task {
    /// Its ID as the segment has it. `None` in a helper.
    pub inner: Option<u32>,
    pub run: Run,
    pub cpu: Duration,
}

/// A process and those of its descendants that the job does not know for themselves.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Family {
    pub tasks: BTreeMap<u32, Task>,
    pub members: Vec<u32>,
    /// All their CPU time, with that of ended threads and children, from before and after `tasks` were read.
    pub cpu: [Duration; 2],
}

impl Family {
    pub fn read(process: &Identity, is_known: impl Fn(Pid) -> bool) -> Result<Self, Hidden> {
        if !proc_is_ours() {
            return Err(UNREADABLE);
        }
        let mut family = Self { members: vec![process.pid.0], ..Self::default() };
        let mut next = 0;
        while let Some(&pid) = family.members.get(next) {
            let root = (next == 0).then_some(process);
            // A helper may end at any moment.
            let children = family.add(pid, root).or(root.is_none().then(Vec::new)).ok_or(UNREADABLE)?;
            family.members.extend(children.into_iter().filter(|&child| !is_known(Pid(child))));
            next += 1;
            if family.tasks.len().max(family.members.len()) > MOST_THREADS {
                return Err("has too many threads to look at");
            }
        }
        Ok(family)
    }

    /// Adds a process's threads, and gives its children.
    fn add(&mut self, pid: u32, root: Option<&Identity>) -> Option<Vec<u32>> {
        let whole = || {
            stat(&pid.to_string()).filter(|stat| root.is_none_or(|root| root.start_time == stat.starttime))
        };
        let (before, mut children) = (whole()?, Vec::new());
        let entries = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.take(MOST_THREADS + 1);
        for thread in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()) {
            let place = format!("{pid}/task/{thread}");
            let Some(own) = stat(&place) else { continue };
            let inner = root.and_then(|root| match root.inner_pid == u64::from(pid) {
                true => Some(thread),
                false => number(&text(&place, "status")?, "NSpid:")?.try_into().ok(),
            });
            let run = match own.state {
                'R' => Run::Runnable,
                'D' => Run::Disk,
                'T' | 't' => Run::Stopped,
                _ => Run::Asleep,
            };
            self.tasks.insert(thread, Task { inner, run, cpu: time(own.utime.plus(own.stime)) });
            // A kernel without this file hides the helpers.
            let listed = text(&place, "children").or_else(|| stat(&place).is_none().then(String::new))?;
            children.extend(listed.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
        }
        for (sum, stat) in self.cpu.iter_mut().zip([before, whole()?]) {
            let reaped = stat.cutime.saturating_add(stat.cstime).unsigned_abs();
            *sum = sum.plus(time(stat.utime.plus(stat.stime).plus(reaped)));
        }
        Some(children)
    }

    /// The bytes that each member has read and written, by calls or through mappings.
    pub fn bytes(&self) -> Result<BTreeMap<u32, u64>, Hidden> {
        let mut all = BTreeMap::new();
        for (index, &pid) in self.members.iter().enumerate() {
            let place = pid.to_string();
            let Some(counters) = text(&place, "io") else {
                if index == 0 || stat(&place).is_some_and(|stat| stat.state != 'Z') {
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
            self.tasks.get(pid).is_some_and(|task| task.run == Run::Stopped)
                || text(&pid.to_string(), "wchan").is_some_and(|place| FREEZERS.contains(&place.as_str()))
        })
    }
}

/// How often a thread has slept, and how often it has been made to leave the CPU or has yielded it.
pub(super) fn switches(pid: Pid, thread: u32) -> Option<[u64; 2]> {
    let status = text(&format!("{pid}/task/{thread}"), "status")?;
    Some([number(&status, "voluntary_ctxt_switches:")?, number(&status, "nonvoluntary_ctxt_switches:")?])
}

fn time(jiffies: u64) -> Duration {
    Duration::from_nanos(jiffies.saturating_mul(jiffy().subsec_nanos().into()))
}

/// A thread chooses its own name, which may be no UTF-8.
fn text(place: &str, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{place}/{file}")).ok()?).into_owned())
}

fn stat(place: &str) -> Option<procfs::process::Stat> {
    procfs::process::Stat::from_read(text(place, "stat")?.as_bytes()).ok()
}

/// The last number on the line that starts with `name`.
fn number(text: &str, name: &str) -> Option<u64> {
    text.split('\n').find_map(|line| line.strip_prefix(name))?.split_whitespace().next_back()?.parse().ok()
}
