//! What the kernel says of the threads of a process, and of its descendants.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::verdict::watch::is_library_thread;

use super::process::{Pid, ProcessInfo, ProcessKey, Stat};
use super::reader::batch;

/// The most threads that are read for one process and its descendants.
pub(super) const MAX_THREADS: usize = 4096;
/// Where the threads of a frozen cgroup sleep, which shows in no state.
pub(crate) const FREEZERS: [&str; 3] = ["do_freezer_trap", "get_signal", "__refrigerator"];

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

/// The program's threads that are on a CPU, ready for one or waiting for a disk, of a process and those of its descendants
/// that the job does not measure. Each is given by its ID as the segment has it, or `None` in a descendant.
pub(crate) fn busy_threads(process: &ProcessInfo, known: &KnownPids) -> Result<Vec<Option<u32>>, Unreadable> {
    let (process, known) = (process.clone(), Arc::clone(known));
    batch(move || {
        ProcessKey::of(&process).stat().ok_or(UNREADABLE)?;
        let (mut busy, mut queue, mut count) = (Vec::new(), vec![process.pid], 0);
        while let Some(pid) = queue.pop() {
            for thread in pid.threads() {
                count += 1;
                if count + queue.len() > MAX_THREADS {
                    return Err(TOO_MANY);
                }
                let file = |name| format!("task/{thread}/{name}");
                // A thread may end at any moment.
                let Ok(stat) = Stat::read(pid, &file("stat")) else { continue };
                let inner_id = || match process.inner_pid == u64::from(pid.0) {
                    true => Some(thread),
                    false => number(&pid.read_text(&file("status")).ok()?, "NSpid:")?.try_into().ok(),
                };
                let is_library = thread != pid.0 && is_library_thread(&stat.command);
                if matches!(stat.state, 'R' | 'D') && !is_library {
                    busy.push(if pid == process.pid { inner_id() } else { None });
                }
                let children = match pid.children_of(thread) {
                    // A kernel without this file hides the descendants.
                    Err(_) if Stat::read(pid, &file("stat")).is_ok() => return Err(UNREADABLE),
                    listed => listed.unwrap_or_default(),
                };
                queue.extend(children.into_iter().filter(|child| !known.contains(child)));
            }
            if pid.is_stuck() {
                return Err(STUCK);
            }
        }
        Ok(busy)
    })
}

/// The last number on the line that starts with `name`.
pub(crate) fn number(text: &str, name: &str) -> Option<u64> {
    text.split('\n').find_map(|line| line.strip_prefix(name))?.split_whitespace().next_back()?.parse().ok()
}
