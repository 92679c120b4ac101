//! The sample of one thread.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::process_facts::Blocked;

use super::descriptors::ProcDir;
use super::file_io::IoCounters;
use super::syscall::Wait;
use crate::os::process::{Pid, Stat};
use crate::os::tasks::{FREEZERS, UNREADABLE, Unreadable, number};

/// Where a thread sleeps that a signal would wake. It shows as uninterruptible there only when frozen in place.
const FREEZABLE: [&str; 5] = ["unix_stream_read", "futex_wait", "futex_do_wait", "nanosleep", "sigtimedwait"];

#[derive(Clone)]
pub(super) enum Activity {
    Runnable,
    Stopped,
    Asleep(Wait),
}

#[derive(Clone)]
pub(super) struct Thread {
    /// The thread's ID in its own PID namespace.
    pub inner_id: u32,
    pub name: Arc<str>,
    pub cpu: Duration,
    /// How often the thread was given a CPU. `None` on a kernel without `schedstat`.
    timeslices: Option<u64>,
    pub sleeps: u64,
    pub activity: Activity,
    /// The kernel has named the place where the thread sleeps, which it does not while the thread is still queued.
    has_place: bool,
    /// The process handles `SIGALRM`, so it may have set a timer that nothing shows.
    pub handles_alarm: bool,
    pub io: IoCounters,
    pub children: Vec<Pid>,
}

impl Thread {
    /// `first_state` is the state letter, for a process's first thread. `None` if the thread has ended.
    pub fn read(
        pid: Pid,
        id: u32,
        first_state: Option<char>,
        previous: Option<&Self>,
    ) -> Result<Option<Self>, Unreadable> {
        let directory = &ProcDir::of_thread(pid, id);
        let schedstat = schedstat(directory);
        let unchanged = previous.filter(|previous| {
            schedstat.is_some_and(|(cpu, timeslices)| {
                (cpu, Some(timeslices)) == (previous.cpu, previous.timeslices)
            }) && previous.has_place
                && previous.wait().is_some_and(Wait::lasts)
                && first_state.is_none_or(|state| state == 'S')
        });
        let thread = match unchanged {
            // Orphans go to the first thread without its running.
            Some(previous) if first_state.is_none() => return Ok(Some(previous.clone())),
            Some(previous) => Some(previous.clone()),
            None => Self::read_afresh(directory, schedstat, previous),
        };
        let Some(mut thread) = thread else { return Ok(None) };
        thread.children = match pid.children_of(id) {
            Ok(children) => children,
            // A kernel without this file hides the descendants.
            Err(_) if directory.text("stat").is_ok() => return Err(UNREADABLE),
            Err(_) => return Ok(None),
        };
        Ok(Some(thread))
    }

    fn read_afresh(
        directory: &ProcDir,
        schedstat: Option<(Duration, u64)>,
        previous: Option<&Self>,
    ) -> Option<Self> {
        let status = directory.text("status").ok()?;
        let field = |name: &str| status.split('\n').find_map(|line| line.strip_prefix(name));
        let state = field("State:\t")?.chars().next()?;
        let read = |name| matches!(state, 'S' | 'D').then(|| directory.text(name).ok())?;
        // The read of `syscall` waits until the thread has left the run queue, so it comes first.
        let [call, place] = ["syscall", "wchan"].map(|name| read(name).unwrap_or_default());
        let activity = match state {
            'Z' | 'X' => return None,
            'R' => Activity::Runnable,
            'T' | 't' => Activity::Stopped,
            _ if FREEZERS.contains(&place.as_str()) => Activity::Stopped,
            'D' if FREEZABLE.iter().any(|name| place.contains(name)) => Activity::Stopped,
            'D' => Activity::Asleep(Wait::Plain(Blocked::Disk)),
            _ if call.starts_with("running") => Activity::Runnable,
            _ => Activity::Asleep(Wait::of(directory, &call, &place, previous.and_then(Self::wait))),
        };
        let cpu = match schedstat {
            Some((cpu, _)) => cpu,
            None => Stat::read(directory.pid, &directory.file("stat")).ok()?.cpu,
        };
        Some(Self {
            inner_id: number(&status, "NSpid:").or_else(|| number(&status, "Pid:"))?.try_into().ok()?,
            name: field("Name:\t").unwrap_or_default().into(),
            cpu,
            timeslices: schedstat.map(|(_, timeslices)| timeslices),
            sleeps: number(&status, "voluntary_ctxt_switches:").unwrap_or(0),
            activity,
            has_place: place != "0",
            handles_alarm: field("SigCgt:\t")
                .and_then(|mask| u64::from_str_radix(mask, 16).ok())
                .is_some_and(|mask| mask >> (libc::SIGALRM - 1) & 1 == 1),
            io: IoCounters::read(directory).ok().or(previous.map(|previous| previous.io)).unwrap_or_default(),
            children: Vec::new(),
        })
    }

    pub fn may_have_run_since(&self, earlier: &Self) -> bool {
        self.timeslices.is_none() || (self.cpu, self.timeslices) != (earlier.cpu, earlier.timeslices)
    }

    pub fn wait(&self) -> Option<&Wait> {
        match &self.activity {
            Activity::Asleep(wait) => Some(wait),
            _ => None,
        }
    }

    /// The inner ID of the thread whose end or mutex this one may be waiting for.
    pub fn awaited_thread(&self) -> Option<u32> {
        match *self.wait()? {
            Wait::SharedFutex { value, blocked: Blocked::Lock | Blocked::Timer, .. } => Some(value),
            Wait::Mutex(owner) => Some(owner),
            _ => None,
        }
    }
}

/// The time on a CPU, and the number of timeslices. A kernel that does not keep them may give zeros.
fn schedstat(directory: &ProcDir) -> Option<(Duration, u64)> {
    let text = directory.text("schedstat").ok()?;
    let mut numbers = text.split_whitespace().map(str::parse::<u64>);
    let (cpu, timeslices) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
    (timeslices > 0).then(|| (Duration::from_nanos(cpu), timeslices))
}
