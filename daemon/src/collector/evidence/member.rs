//! One measured process: its progress, and what it does while its job makes none.

use std::sync::Arc;
use std::time::Duration;

use gputally_abi::codes::Runtime;
use gputally_model::Nanos;
use gputally_model::mpi_state::MpiState;
use gputally_model::nccl_state::NcclCommunicator;
use gputally_model::process_facts::{Place, ProcessChange};
use gputally_model::report::{self, Dropped};
use gputally_model::stacks::StackFacts;
use gputally_model::verdict::watch::{
    Interval, MpiFacts, ProcessWatch, ProgressTracker, SlotSample, ThreadCalls, is_mpi,
};
use gputally_model::verdict::{Activity, ProcessEvidence, ProcessState, ThreadWait};
use serde::{Deserialize, Serialize};

use super::devices::{Devices, has_stopped, sees_gpu_calls, used};
use super::gpus;
use super::input::{MAX_TICK, Tick, is_on_cpu, ranked_name_of};
use crate::collector::process::Process;
use crate::os::sample::TreeSample;
use crate::os::tasks::KnownPids;
use crate::segments::{MpiReading, MpiThread};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Member {
    watch: ProcessWatch,
    #[serde(skip)]
    tracker: ProgressTracker,
    /// The slots at the latest tick.
    #[serde(skip)]
    pub slots: Vec<SlotSample>,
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
    #[serde(skip)]
    pub nccl: Vec<NcclCommunicator>,
    /// There was no memory left for the process's communicators.
    #[serde(skip)]
    lacks_room: bool,
    #[serde(skip)]
    stacks: Option<StackEvidence>,
    /// The CPU time of a rank of `torch.distributed`, and when it was read, about a second ago at most.
    #[serde(skip)]
    cpu: Option<(Duration, Nanos)>,
}

/// What the process's stacks show.
struct StackEvidence {
    facts: StackFacts,
    /// The state that they gave at the latest sample, with its call and place.
    outcome: Option<(ProcessState, Option<Arc<str>>, Option<Place>)>,
    /// No sample has been taken since they were read.
    is_new: bool,
    /// That state has changed, so the process may be elsewhere by now.
    is_stale: bool,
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
        Some(segment.mpi().and_then(|MpiReading { state, threads, library_threads }| {
            let awaited: usize = threads.iter().map(|thread| 16 + thread.awaited.operations.len()).sum();
            if !tick.has_room_for(state.size_estimate() + 8 * awaited) {
                return Err("has more open operations than the daemon has memory left for");
            }
            Ok(Self { state: Arc::new(state), threads, library_threads })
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

impl Member {
    /// The latest moment since the last tick at which the process made progress, or may have.
    pub fn progress(&mut self, process: &Process, view: &report::Process, tick: &Tick) -> Option<Nanos> {
        let segment = process.segment(tick.poll.clock);
        self.slots = segment.map(|(segment, _)| segment.slot_samples(tick.poll.clock)).unwrap_or_default();
        let own = self.tracker.update(&self.slots, used(view).all(|(_, is_traced)| is_traced));
        let is_busy =
            |id| gpus::utilization(tick.poll.inventory, id).is_ok_and(|it| it >= tick.settings.idle_below);
        // A device that hangs is busy too, so that counts only where nothing better is known.
        let may_progress =
            !sees_gpu_calls(view) && used(view).any(|(id, is_traced)| !is_traced && is_busy(id));
        // Nothing tells of a step on gloo, but no step is without work for the CPU.
        let cpu = is_on_cpu(view).then(|| process.identity.pid.cpu_time()).flatten();
        let computes = cpu.is_some_and(|cpu| self.has_computed(cpu, tick));
        if may_progress || computes { Some(tick.now) } else { own }
    }

    /// Judges by whole seconds, since an idle rank's housekeeping can fill a twentieth of a short tick.
    fn has_computed(&mut self, cpu: Duration, tick: &Tick) -> bool {
        let (before, read) = *self.cpu.get_or_insert((cpu, tick.now));
        let elapsed = tick.now.since(read);
        let computes = cpu.saturating_sub(before) > elapsed.max(MAX_TICK).mul_f64(tick.settings.active_cpu);
        if computes || elapsed >= MAX_TICK {
            self.cpu = Some((cpu, tick.now));
        }
        computes
    }

    /// Reads what the process has posted in MPI and entered in NCCL.
    pub fn read_peers(&mut self, process: &Process, view: &report::Process, tick: &Tick) {
        self.mpi = Rank::read(process, view, tick);
        // A thread that launches nothing, such as a data loader's, waits for other streams.
        let waited = self.slots.iter().filter(|slot| slot.launches > 0).map(|slot| slot.waited).max();
        let segment = process.segment(tick.poll.clock).filter(|_| sees_gpu_calls(view));
        self.nccl = segment.map(|(segment, _)| segment.nccl(waited.unwrap_or(0))).unwrap_or_default();
        // Nearly all of a reading is dropped once the job's ranks have been compared.
        self.lacks_room =
            !tick.has_room_for(self.nccl.iter().map(NcclCommunicator::size_estimate).sum::<usize>() / 2);
        if self.lacks_room {
            self.nccl = Vec::new();
        }
    }

    /// Forgets what was seen before the job's latest progress.
    pub fn reset(&mut self) {
        *self = Self {
            tracker: std::mem::take(&mut self.tracker),
            slots: std::mem::take(&mut self.slots),
            cpu: self.cpu,
            ..Self::default()
        };
    }

    /// Takes what new stacks show.
    pub fn take_stacks(&mut self, facts: Option<StackFacts>) {
        // The process's state rests on the earlier outcome until the next sample.
        let outcome = self.stacks.take().and_then(|stacks| stacks.outcome);
        self.stacks = facts.map(|facts| StackEvidence { facts, outcome, is_new: true, is_stale: false });
    }

    pub fn has_stale_stacks(&self) -> bool {
        self.stacks.as_ref().is_some_and(|stacks| stacks.is_stale)
    }

    /// Corrects a state by the stacks, for as long as they hold.
    fn refine_by_stacks(&mut self, state: ProcessState, change: &ProcessChange) -> ProcessState {
        let Some(stacks) = &mut self.stacks else { return state };
        let refined = stacks.facts.refine(state, change, &self.watch);
        stacks.is_stale |= !std::mem::take(&mut stacks.is_new)
            && stacks.outcome.as_ref().is_some_and(|(earlier, ..)| *earlier != refined.0);
        stacks.outcome.insert(refined).0.clone()
    }

    /// Makes the next sample the first of an interval, so that the time until then counts for nothing.
    pub fn skip_interval(&mut self) {
        self.sample = None;
    }

    /// Whether a thread has entered or left a lasting call since the last sample.
    pub fn has_moved(&self) -> bool {
        self.sample.as_ref().is_none_or(|(_, then)| {
            self.watch.state.is_none()
                || self.stacks.as_ref().is_some_and(|stacks| stacks.is_new)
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
            let devices = Devices::of(process, view, tick);
            let calls = pairs.map(|(&before, &after)| ThreadCalls {
                before,
                after,
                is_interpreted: self.is_interpreted(after.thread, process, tick),
                is_first: u64::from(after.thread) == process.identity.inner_pid,
                is_device_busy: devices.is_busy,
            });
            let calls: Vec<_> = calls.collect();
            let waiting = calls.iter().filter(|calls| calls.waits());
            self.waiting = waiting
                .map(|it| (it.after.thread, it.after.open.is_none() || it.after.open != it.before.open))
                .collect();
            let change = tree.since(&earlier);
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
                uses_nccl: self.nccl.iter().any(|communicator| !communicator.is_freed),
                progress_threads: self.stacks.as_ref().map_or(&[], |stacks| &stacks.facts.progress_threads),
                foreign_threads: self.stacks.as_ref().map_or(&[], |stacks| &stacks.facts.foreign_threads),
                passive_threads: self.stacks.as_ref().map_or(&[], |stacks| &stacks.facts.passive_threads),
            };
            let state = self.watch.judge(&interval, tick.work_thresholds());
            let state = match devices.refine(self.refine_by_stacks(state, &change), tick) {
                still @ ProcessState::Still { .. } => blind_spot(view).map_or(still, ProcessState::Unknown),
                other => other,
            };
            self.watch.note(state, change.elapsed);
        }
        self.sample = Some((tree, slots));
    }

    fn is_interpreted(&self, thread: u32, process: &Process, tick: &Tick) -> bool {
        let recorded = self.rank().and_then(|rank| rank.threads.iter().find(|it| it.thread == thread));
        let caller = recorded.and_then(|thread| tick.poll.places.of(&process.identity, thread.caller));
        caller.is_some_and(|place| place.is_in_interpreter())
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
            _ if self.lacks_room => {
                state = ProcessState::Unknown(
                    "has more communicators than the daemon has memory left for".into(),
                );
            }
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
            if let Some(thread) =
                recorded.filter(|_| !matches!(state, ProcessState::OnDevice | ProcessState::InNccl(_)))
            {
                return Some(thread_wait(thread, is_polling, process, tick));
            }
            let call = view.threads.iter().find(|it| it.activity.thread == id)?.activity.call.clone();
            Some(ThreadWait {
                call: call.or_else(|| view.last_call.clone()).unwrap_or_default(),
                is_polling,
                ..ThreadWait::default()
            })
        });
        let outcome = self.stacks.as_ref().and_then(|stacks| stacks.outcome.clone());
        let (call, place) = outcome.map(|(_, call, place)| (call, place)).unwrap_or_default();
        let place = place.filter(|_| call.is_some() || !self.has_stale_stacks());
        let on_stack = call.map(|call| ThreadWait { call, ..ThreadWait::default() });
        ProcessEvidence {
            place,
            name: ranked_name_of(view, self.rank().map(|rank| rank.state.rank)),
            is_auxiliary: false,
            waits: on_stack.into_iter().chain(waits).collect(),
            state,
            state_for,
            rested_for,
            mpi: self.rank().map(|rank| Arc::clone(&rank.state)),
            mpi_problem: self.mpi.as_ref().and_then(|it| it.as_ref().err()).map(|&why| why.into()),
            nccl: self.nccl.clone(),
        }
    }
}

/// Why something that the daemon cannot see might wake the process.
fn blind_spot(view: &report::Process) -> Option<String> {
    let why = if view.level.is_none() && !is_on_cpu(view) {
        "runs without the shim"
    } else if has_stopped(view, |runtime| runtime != Runtime::OpenMp) {
        "uses a runtime that the shim does not see"
    } else {
        return None;
    };
    Some(why.into())
}
