//! What the kernel says of the threads of a process, and of its descendants.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::verdict::watch::is_library_thread;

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

/// The program's threads that are on a CPU, ready for one or waiting for a disk, of a process and those of its descendants
/// that the job does not measure. Each is given by its ID as the segment has it, or `None` in a descendant.
pub(crate) fn busy_threads(process: &ProcessInfo, known: &KnownPids) -> Result<Vec<Option<u32>>, Unreadable> {
    let (process, known) = (process.clone(), Arc::clone(known));
    batch(move || {
        Stat::of(process.pid).filter(|stat| stat.start_time == process.start_time).ok_or(UNREADABLE)?;
        let (mut busy, mut queue, mut count) = (Vec::new(), vec![process.pid], 0);
        while let Some(pid) = queue.pop() {
            let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
            for thread in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()) {
                count += 1;
                if count + queue.len() > MAX_THREADS {
                    return Err(TOO_MANY);
                }
                let file = |name| format!("task/{thread}/{name}");
                // A thread may end at any moment.
                let Ok(stat) = Stat::read(pid, &file("stat")) else { continue };
                let inner_id = || match process.inner_pid == u64::from(pid.0) {
                    true => Some(thread),
                    false => number(&text(pid, &file("status"))?, "NSpid:")?.try_into().ok(),
                };
                let is_library = thread != pid.0 && is_library_thread(&stat.command);
                busy.extend(
                    (matches!(stat.state, 'R' | 'D') && !is_library)
                        .then(|| (pid == process.pid).then(inner_id)?),
                );
                let children = match text(pid, &file("children")) {
                    // A kernel without this file hides the descendants.
                    None if Stat::read(pid, &file("stat")).is_ok() => return Err(UNREADABLE),
                    listed => listed.unwrap_or_default(),
                };
                let children = children.split_whitespace().filter_map(|child| child.parse().ok().map(Pid));
                queue.extend(children.filter(|child| !known.contains(child)));
            }
            if pid.is_stuck() {
                return Err(STUCK);
            }
        }
        Ok(busy)
    })
}

/// A thread chooses its own name, which may be no UTF-8.
fn text(pid: Pid, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&pid.read(file).ok()?).into_owned())
}

/// The last number on the line that starts with `name`.
pub(super) fn number(text: &str, name: &str) -> Option<u64> {
    text.split('\n').find_map(|line| line.strip_prefix(name))?.split_whitespace().next_back()?.parse().ok()
}
