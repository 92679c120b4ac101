//! What stacks show of one process and its children.
//!
//! A healthy loop is nearly always on one line, so a stack proves a wait only while its thread has not woken.

use std::sync::Arc;

use super::{Frame, ProcessStacks, ThreadStack};
use crate::process_facts::{Blocked, Place, ProcessChange, ThreadState};
use crate::verdict::watch::ProcessWatch;
use crate::verdict::{Activity, ProcessState};

/// Parts of the names of the functions in which communication libraries' own threads wait for work.
const PROGRESS_LOOPS: [&str; 12] = [
    "gloo::transport::tcp::Loop::run",
    "c10d::detail::LibUVStoreDaemon::run",
    "c10d::detail::TCPStoreMasterDaemon::run",
    "ProcessGroupNCCL::Watchdog::run",
    "ProcessGroupNCCL::HeartbeatMonitor::run",
    "ncclProxyProgress",
    "ncclProxyService",
    "ncclIbAsyncThreadMain",
    "progress_engine",
    "progress_fn",
    "ucs_async_thread_func",
    "nvshmemi_proxy_progress",
];

/// A thread, and how often it had gone to sleep.
#[derive(Clone, Copy, Debug)]
struct Sleeper(u32, u64);

/// A data loader's worker that sleeps while it fetches a sample.
#[derive(Clone, Debug)]
struct Worker {
    /// Its first thread, and then those of its others that are not the loader's own.
    threads: Vec<Sleeper>,
    /// It waits for one of `multiprocessing`'s locks, and no thread of the rank is in code that could hold that.
    has_orphaned_lock: bool,
    place: Option<Place>,
}

/// What a process was found to do when its stacks were read.
#[derive(Clone, Debug, Default)]
pub struct StackFacts {
    /// The threads in a communication library's progress loop, which is no work however much it spins.
    pub progress_threads: Vec<u32>,
    /// The threads that run none of the user's code, though others do.
    pub foreign_threads: Vec<u32>,
    /// The threads whose own code neither communicates nor wakes another thread.
    pub passive_threads: Vec<u32>,
    /// The innermost frame of the user's own code in its first thread, or in the one that it joins.
    place: Option<Place>,
    /// The call of `torch.distributed` that holds up the first thread, and the threads that sleep for it.
    collective: Option<(Arc<str>, Vec<Sleeper>)>,
    /// The other threads in the user's code, which could make the call that the ranks wait for.
    own_threads: Vec<u32>,
    /// If the first thread waits for a data loader: the workers that are fetching.
    workers: Vec<Worker>,
}

impl ThreadStack {
    fn sleeper(&self) -> Option<Sleeper> {
        Some(Sleeper(self.id, self.sleeps?))
    }

    fn calls(&self, part: &str) -> bool {
        self.frames.iter().any(|frame| frame.place.function.contains(part))
    }

    fn is_in_file(&self, end: &str) -> bool {
        self.frames.iter().any(|frame| frame.place.file.ends_with(end))
    }

    fn own_place(&self) -> Option<Place> {
        self.frames.iter().find(|frame| frame.is_own).map(|frame| frame.place.clone())
    }

    /// Whether the thread is in the user's code, or is a timer or an event loop that may come to run some.
    fn may_run_own_code(&self) -> bool {
        let mut python = self.frames.iter().filter(|frame| frame.is_python).peekable();
        let is_timer =
            python.peek().is_some() && python.all(|frame| frame.place.file.ends_with("/threading.py"));
        self.own_place().is_some() || is_timer || self.is_in_file("asyncio/base_events.py")
    }

    /// Whether the stack shows whose code the thread runs. Python's frames do so without the native ones.
    fn is_whole(&self) -> bool {
        self.problem.is_none() || self.frames.iter().any(|frame| frame.is_python)
    }

    /// Whether the thread waits for another's end, with no time limit.
    fn joins(&self) -> bool {
        let is_join =
            |it: &Frame| it.place.file.ends_with("/threading.py") && it.place.function.ends_with("join");
        !self.has_time_limit && self.library_frames().any(is_join)
    }

    /// The frames inside the user's own code.
    fn library_frames(&self) -> impl Iterator<Item = &Frame> + Clone {
        self.frames.iter().take_while(|frame| !frame.is_own)
    }

    /// Whether the innermost frames, up to the first of Python, are c10d's or gloo's wait for other ranks.
    fn awaits_ranks(&self) -> bool {
        let is_wait =
            |name: &str| (name.contains("c10d::") || name.contains("gloo::")) && name.contains("::wait");
        let mut native = self.library_frames().take_while(|frame| !frame.is_python);
        native.any(|it| {
            is_wait(&it.place.function) || it.place.function.starts_with("c10d::Reducer::finalize_backward")
        })
    }

    /// "torch.distributed.all_reduce".
    fn torch_call(&self) -> Arc<str> {
        let public = self
            .library_frames()
            .filter(|it| it.place.file.ends_with("torch/distributed/distributed_c10d.py"));
        match public.last() {
            Some(frame) => format!("torch.distributed.{}", frame.place.function).into(),
            None if self.calls("c10d::Reducer::") => "DistributedDataParallel".into(),
            None => "torch.distributed".into(),
        }
    }
}

impl Sleeper {
    /// What the thread waits for, if it has not woken since its stack was read, nor during the interval.
    fn waits_on(self, change: &ProcessChange) -> Option<Blocked> {
        let thread =
            change.threads.iter().find(|it| it.id == self.0 && it.all_sleeps == self.1 && it.sleeps == 0)?;
        if let ThreadState::Blocked(on) = thread.state { Some(on) } else { None }
    }
}

impl StackFacts {
    /// The facts about the process `pid`, from the stacks of `all` of its job's processes.
    pub fn of(pid: u32, all: &[ProcessStacks]) -> Option<Self> {
        let process = all.iter().find(|process| process.pid == pid)?;
        let main = process.threads.iter().find(|thread| thread.id == pid)?;
        let is_loop = |thread: &&ThreadStack| {
            thread.id != pid
                && !thread.frames.iter().any(|frame| frame.is_own || frame.is_python)
                && PROGRESS_LOOPS.iter().any(|name| thread.calls(name))
        };
        let is_own = |it: &&ThreadStack| it.id != pid && it.may_run_own_code() && !it.awaits_ranks();
        // A first thread that only joins the one other thread of the user's has left the work to that.
        let mut others = process.threads.iter().filter(|it| it.id != pid && it.own_place().is_some());
        let lead = others.next().filter(|_| main.joins() && others.next().is_none()).unwrap_or(main);
        let awaits_loader =
            main.library_frames().any(|frame| frame.place.function.ends_with("_try_get_data"));
        let has_own_code = process.threads.iter().any(|thread| thread.own_place().is_some());
        let is_foreign = |it: &&ThreadStack| has_own_code && it.is_whole() && !it.may_run_own_code();
        Some(Self {
            foreign_threads: process.threads.iter().filter(is_foreign).map(|thread| thread.id).collect(),
            progress_threads: process.threads.iter().filter(is_loop).map(|thread| thread.id).collect(),
            passive_threads: process.threads.iter().filter(|it| it.is_passive).map(|it| it.id).collect(),
            place: lead.own_place(),
            collective: collective(lead, process),
            own_threads: process.threads.iter().filter(is_own).map(|thread| thread.id).collect(),
            workers: if awaits_loader { workers(process, all).unwrap_or_default() } else { Vec::new() },
        })
    }

    /// Corrects the state that the kernel shows. Also gives the call that the process waits in, and its place.
    pub fn refine(
        &self,
        state: ProcessState,
        change: &ProcessChange,
        watch: &ProcessWatch,
    ) -> (ProcessState, Option<Arc<str>>, Option<Place>) {
        if !matches!(state, ProcessState::Blocked(_) | ProcessState::Still { .. }) {
            return (state, None, self.place.clone());
        }
        let may_go_on =
            change.threads.iter().filter(|it| self.own_threads.contains(&it.id)).any(|it| match it.state {
                ThreadState::Blocked(Blocked::Child | Blocked::OwnPipe) => it.sleeps == 0,
                ThreadState::Blocked(on) if on != Blocked::Timer => on > Blocked::Timer,
                _ => !(watch.is_logger(it.id) && self.passive_threads.contains(&it.id)),
            });
        if let Some((call, threads)) = self.collective.as_ref().filter(|_| !may_go_on)
            && threads.iter().all(|thread| thread.waits_on(change).is_some_and(|on| on <= Blocked::Timer))
        {
            let state =
                if watch.moves_data() { ProcessState::Working(Activity::Io) } else { ProcessState::InTorch };
            return (state, Some(Arc::clone(call)), self.place.clone());
        }
        let is_stuck = |worker: &&Worker| {
            worker.threads.iter().all(|thread| match thread.waits_on(change) {
                Some(Blocked::Lock | Blocked::Mutex) => true,
                Some(Blocked::SharedMemory) => worker.has_orphaned_lock,
                _ => false,
            })
        };
        match self.workers.first() {
            // The wait for a batch has a time limit, but only so that the workers' deaths are noticed.
            Some(worker) if self.workers.iter().all(|worker| is_stuck(&worker)) => {
                let state = ProcessState::Still { on: Blocked::Child, has_timers: false };
                (state, Some("DataLoader".into()), worker.place.clone().or_else(|| self.place.clone()))
            }
            _ => (state, None, self.place.clone()),
        }
    }
}

/// The first thread may leave the wait to another, as it does in a backward pass or with a future.
fn collective(main: &ThreadStack, process: &ProcessStacks) -> Option<(Arc<str>, Vec<Sleeper>)> {
    let delegates = || main.library_frames().any(|frame| frame.place.function.contains("Future::wait"));
    let waiter = match main.awaits_ranks() {
        true => main,
        false => process.threads.iter().find(|thread| delegates() && thread.awaits_ranks())?,
    };
    // A collective's own wait has no time limit unless the user has given one, and may go on after it.
    let is_users_wait =
        waiter.library_frames().all(|frame| !frame.is_python) && waiter.calls("c10d::Work::wait");
    if is_users_wait && waiter.has_time_limit {
        return None;
    }
    Some((waiter.torch_call(), vec![main.sleeper()?, waiter.sleeper()?]))
}

/// `None` if a worker is awake, or its stack is unknown.
fn workers(process: &ProcessStacks, all: &[ProcessStacks]) -> Option<Vec<Worker>> {
    let children = || all.iter().filter(|child| child.parent == Some(process.pid));
    let is_worker = |thread: &ThreadStack| thread.is_in_file("torch/utils/data/_utils/worker.py");
    let threads = || children().chain([process]).flat_map(|it| &it.threads);
    let could_hold_lock = threads().any(|it| it.id != process.pid && !is_worker(it) && it.may_run_own_code());
    let fetching = children().filter_map(|child| {
        let main = child.threads.iter().find(|thread| thread.id == child.pid)?;
        (main.frames.is_empty() || main.is_in_file("torch/utils/data/_utils/fetch.py"))
            .then_some((child, main))
    });
    let each = fetching.map(|(child, main)| {
        // These pass finished batches on.
        let is_loaders = |it: &ThreadStack| {
            it.own_place().is_none()
                && ["multiprocessing/queues.py", "multiprocessing/resource_sharer.py"]
                    .iter()
                    .any(|end| it.is_in_file(end))
        };
        let others = child.threads.iter().filter(|thread| thread.id != main.id && !is_loaders(thread));
        let is_family_lock = main.library_frames().map(|frame| &frame.place).any(|it| {
            it.file.ends_with("multiprocessing/synchronize.py") || it.module.starts_with("_multiprocessing")
        });
        // Any process may set an event or notify a condition.
        let is_event = main.library_frames().any(|it| it.is_python && it.place.function.ends_with("wait"));
        Some(Worker {
            threads: [main].into_iter().chain(others).map(ThreadStack::sleeper).collect::<Option<_>>()?,
            has_orphaned_lock: is_family_lock && !is_event && !main.has_time_limit && !could_hold_lock,
            place: main.own_place(),
        })
    });
    each.collect()
}
