//! One measured process: its progress, and what it does while its job makes none.

use std::sync::Arc;
use std::time::Duration;

use gputally_abi::codes::Runtime;
use gputally_model::mpi_state::MpiState;
use gputally_model::report::{self, Dropped};
use gputally_model::verdict::watch::{
    Interval, MpiFacts, ProcessWatch, ProgressTracker, SlotSample, ThreadCalls, is_mpi,
};
use gputally_model::verdict::{Activity, PowerDraw, ProcessEvidence, ProcessState, ThreadWait};
use gputally_model::{DeviceId, Nanos};
use serde::{Deserialize, Serialize};

use super::gpus;
use super::input::{Tick, name_of};
use crate::collector::process::Process;
use crate::os::sample::TreeSample;
use crate::os::tasks::KnownPids;
use crate::segments::{MpiReading, MpiThread};

/// Work whose intervals are later than this is in flight. Less is the lag of their delivery.
const LAG: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Member {
    watch: ProcessWatch,
    #[serde(skip)]
    tracker: ProgressTracker,
    /// The slots at the latest tick.
    #[serde(skip)]
    slots: Vec<SlotSample>,
    #[serde(skip)]
    sample: Option<(TreeSample, Vec<SlotSample>)>,
    /// When a sample was last tried.
    #[serde(skip)]
    pub sampled: Nanos,
    /// The threads that waited or polled between the last two samples, and whether each polled.
    #[serde(skip)]
    waiting: Vec<(u32, bool)>,
    #[serde(skip)]
    pub mpi: Option<Result<Rank, &'static str>>,
}

/// The latest reading of a rank.
pub(super) struct Rank {
    pub state: Arc<MpiState>,
    pub threads: Vec<MpiThread>,
    library_threads: Vec<u32>,
}

impl Rank {
    /// `None` if the process is no rank. The error ends a sentence about it.
    pub fn read(
        process: &Process,
        view: &report::Process,
        tick: &Tick,
    ) -> Option<Result<Self, &'static str>> {
        let (segment, _) = process.segment(tick.poll.clock).filter(|_| view.totals.startup.is_some())?;
        if has_stopped(view, |runtime| runtime == Runtime::Mpi) || view.totals.drops.get(Dropped::Threads) > 0
        {
            return Some(Err("makes MPI calls that the shim does not see"));
        }
        Some(segment.mpi().map(|MpiReading { state, threads, library_threads }| Self {
            state: Arc::new(state),
            threads,
            library_threads,
        }))
    }
}

pub(super) fn thread_wait(
    thread: &MpiThread,
    is_polling: bool,
    process: &Process,
    tick: &Tick,
) -> ThreadWait {
    let place = tick.poll.places.of(&process.identity, thread.caller).filter(|it| !it.is_in_interpreter());
    ThreadWait { call: Arc::clone(&thread.call), is_polling, awaited: thread.awaited.clone(), place }
}

/// The devices that a process uses, each with whether its work there is traced.
fn used(view: &report::Process) -> impl Iterator<Item = (&DeviceId, bool)> {
    let adapters_work = !has_stopped(view, |runtime| runtime.traits().drives_gpu);
    let used = view.devices.iter().filter(|device| device.used);
    used.map(move |device| (&device.device.id, adapters_work && device.counts.is_some()))
}

fn has_stopped(view: &report::Process, which: fn(Runtime) -> bool) -> bool {
    view.runtimes.iter().any(|adapter| adapter.status.has_stopped() && which(adapter.runtime))
}

impl Member {
    /// The latest moment since the last tick at which the process made progress, or may have.
    pub fn progress(&mut self, process: &Process, view: &report::Process, tick: &Tick) -> Option<Nanos> {
        let segment = process.segment(tick.poll.clock);
        self.slots = segment.map(|(segment, _)| segment.slot_samples(tick.poll.clock)).unwrap_or_default();
        let own = self.tracker.update(&self.slots, used(view).all(|(_, is_traced)| is_traced));
        let is_busy =
            |id| gpus::utilization(tick.poll.inventory, id).is_ok_and(|it| it >= tick.settings.idle_below);
        if used(view).any(|(id, is_traced)| !is_traced && is_busy(id)) { Some(tick.now) } else { own }
    }

    /// Forgets what was seen before the job's latest progress.
    pub fn reset(&mut self) {
        *self = Self {
            tracker: std::mem::take(&mut self.tracker),
            slots: std::mem::take(&mut self.slots),
            ..Self::default()
        };
    }

    /// Makes the next sample the first of an interval, so that the time until then counts for nothing.
    pub fn skip_interval(&mut self) {
        self.sample = None;
    }

    /// Whether a thread has entered or left a lasting call since the last sample.
    pub fn has_moved(&self) -> bool {
        self.sample.as_ref().is_none_or(|(_, then)| {
            self.watch.state.is_none()
                || self.waiting.iter().all(|(_, is_polling)| !is_polling)
                    && !then.iter().map(|it| it.open).eq(self.slots.iter().map(|it| it.open))
        })
    }

    /// The slot of the thread that has been in an MPI call for longest.
    pub fn mpi_call(&self) -> Option<&SlotSample> {
        let in_mpi = self.slots.iter().filter(|slot| slot.open.is_some_and(|(state, _)| is_mpi(state)));
        in_mpi.min_by_key(|slot| slot.open_since)
    }

    fn rank(&self) -> Option<&Rank> {
        self.mpi.as_ref()?.as_ref().ok()
    }

    /// Samples the process's threads, and compares them with the sample before.
    pub fn sample(&mut self, process: &Process, view: &report::Process, known: &KnownPids, tick: &Tick) {
        self.sampled = tick.now;
        let before = self.sample.take();
        let tree = match TreeSample::take(&process.identity, known, before.as_ref().map(|(tree, _)| tree)) {
            Ok(tree) => tree,
            Err(why) => return self.watch.note(ProcessState::Unknown(why.into()), Duration::ZERO),
        };
        let segment = process.segment(tick.poll.clock);
        let slots = segment.map(|(segment, _)| segment.slot_samples(tick.poll.clock)).unwrap_or_default();
        if let Some((earlier, earlier_slots)) = before {
            let pairs = earlier_slots.iter().zip(&slots).filter(|(then, now)| then.thread == now.thread);
            let calls: Vec<_> =
                pairs.map(|(&before, &after)| self.calls(before, after, process, tick)).collect();
            let waiting = calls.iter().filter(|calls| calls.waits());
            self.waiting = waiting
                .map(|it| (it.after.thread, it.after.open.is_none() || it.after.open != it.before.open))
                .collect();
            let (change, devices) = (tree.since(&earlier), Devices::of(process, view, tick));
            let rank = self.mpi.as_ref().and_then(|it| it.as_ref().ok());
            let mpi = rank.map(|rank| MpiFacts {
                is_exclusive: !rank.state.thread_multiple,
                library_threads: &rank.library_threads,
            });
            let interval = Interval {
                change: &change,
                calls: &calls,
                mpi: mpi.unwrap_or_default(),
                has_work_in_flight: devices.has_work_in_flight,
            };
            let state = match self.watch.judge(&interval, tick.work_thresholds()) {
                ProcessState::OnDevice
                    if devices.draw.is_some_and(|it| it.share() >= tick.settings.high_power) =>
                {
                    ProcessState::Working(Activity::Kernel)
                }
                still @ ProcessState::Still { .. } => {
                    devices.doubt.or_else(|| blind_spot(view)).map_or(still, ProcessState::Unknown)
                }
                other => other,
            };
            self.watch.note(state, change.elapsed);
        }
        self.sample = Some((tree, slots));
    }

    fn calls(&self, before: SlotSample, after: SlotSample, process: &Process, tick: &Tick) -> ThreadCalls {
        let mut calls = ThreadCalls { before, after, ..ThreadCalls::default() };
        if let Some(rank) = self.rank()
            && let Some(thread) = rank.threads.iter().find(|it| it.thread == after.thread)
        {
            let caller = tick.poll.places.of(&process.identity, thread.caller);
            calls.is_interpreted = caller.is_some_and(|place| place.is_in_interpreter());
        }
        calls
    }

    /// What is known of the process.
    pub fn evidence(&self, process: &Process, view: &report::Process, tick: &Tick) -> ProcessEvidence {
        let unseen = || (ProcessState::Unknown("has not been sampled yet".into()), Duration::ZERO);
        let ((mut state, mut state_for), mut rested_for) =
            (self.watch.state.clone().unwrap_or_else(unseen), self.watch.rested_for);
        let mut waiting = self.waiting.clone();
        // Where no other thread may call MPI, the segment alone proves the wait, even while no daemon ran.
        let is_exclusive = self.rank().is_some_and(|rank| !rank.state.thread_multiple);
        let read = self
            .sample
            .as_ref()
            .map_or(self.sampled, |(tree, _)| tree.at)
            .min(tick.now.before(tick.sample_period()));
        if let Some(slot) = self.mpi_call().filter(|slot| is_exclusive && slot.open_since < read)
            && state != ProcessState::Stopped
        {
            let age = tick.now.since(slot.open_since);
            (state, state_for, rested_for, waiting) =
                (ProcessState::InMpi, age, age, vec![(slot.thread, false)]);
        }
        match state {
            ProcessState::Working(Activity::Computing | Activity::Io) => {
                waiting
                    .retain(|&(id, is_polling)| !is_polling && u64::from(id) == process.identity.inner_pid);
            }
            // Without the shim's record, MPI's own threads cannot be told from the program's.
            ProcessState::Blocked(_) if matches!(self.mpi, Some(Err(_))) && self.mpi_call().is_some() => {
                state = ProcessState::InMpi;
            }
            _ => {}
        }
        let waits = waiting.into_iter().filter_map(|(id, is_polling)| {
            let recorded = self.rank().and_then(|rank| rank.threads.iter().find(|it| it.thread == id));
            if let Some(thread) = recorded.filter(|_| state != ProcessState::OnDevice) {
                return Some(thread_wait(thread, is_polling, process, tick));
            }
            let call = view.threads.iter().find(|it| it.activity.thread == id)?.activity.call.clone();
            Some(ThreadWait {
                call: call.or_else(|| view.last_call.clone()).unwrap_or_default(),
                is_polling,
                ..ThreadWait::default()
            })
        });
        ProcessEvidence {
            name: name_of(view).ranked(self.rank().map(|rank| rank.state.rank)),
            is_auxiliary: false,
            waits: waits.collect(),
            state,
            state_for,
            rested_for,
            mpi: self.rank().map(|rank| Arc::clone(&rank.state)),
            mpi_problem: self.mpi.as_ref().and_then(|it| it.as_ref().err()).map(|&why| why.into()),
        }
    }
}

/// Why something that the daemon cannot see might wake the process.
fn blind_spot(view: &report::Process) -> Option<String> {
    let why = if view.level.is_none() {
        "runs without the shim"
    } else if has_stopped(view, |runtime| runtime != Runtime::OpenMp) {
        "uses a runtime that the shim does not see"
    } else {
        return None;
    };
    Some(why.into())
}

/// The devices of one process.
#[derive(Default)]
pub(super) struct Devices {
    has_work_in_flight: bool,
    /// The readings of the one that is busy and draws the most.
    pub draw: Option<PowerDraw>,
    /// Why one of them could be at work unseen, as the end of a sentence about the process.
    doubt: Option<String>,
}

impl Devices {
    pub fn of(process: &Process, view: &report::Process, tick: &Tick) -> Self {
        let mut all = Self::default();
        for (id, is_traced) in used(view) {
            match gpus::utilization(tick.poll.inventory, id) {
                // A command that has ended can go unreported until the process's next call.
                Ok(busy) if busy < tick.settings.idle_below => continue,
                Err(why) if !is_traced => all.doubt = Some(format!("may have work on a device, since {why}")),
                _ => {
                    all.draw =
                        PowerDraw::highest(all.draw.into_iter().chain(gpus::draw(tick.poll.inventory, id)))
                }
            }
            let reported = process.complete_until(id).filter(|_| is_traced);
            all.has_work_in_flight |= reported.is_some_and(|until| tick.now.since(until) > LAG);
        }
        all
    }
}
