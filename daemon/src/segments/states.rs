//! Reads a segment's host side: its moments, its threads' states and its adapters.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use gputally_abi::clock::Ticks;
use gputally_abi::codes::{Moment, Role, Runtime, State, Status, Tally, device_flag, process_flag};
use gputally_abi::layout::{Part, Slot, SpanTotals};
use gputally_abi::overlap::{GROUPS, Group};
use gputally_abi::read::{SlotCopy, TotalsCopy};
use gputally_model::report::{Adapter, Dropped, StateCalls, StateTimes, Thread, ThreadActivity, Totals};
use gputally_model::{Additive, HostSums, Interval, Lanes, Nanos, ThreadTotals};

use super::mapping::Segment;
use super::regions::HostState;
use super::threads::CallNames;
use crate::os::{Scale, monotonic};

const KINDS: usize = State::ALL.len();
/// Slots are read a little after the time is, so a lane's shares can seem to fall by up to this.
const JITTER: Duration = Duration::from_millis(5);

/// A slot's totals, with time in nanoseconds.
#[derive(Clone, Copy, Default)]
struct SlotTotals {
    nanos: [u64; KINDS],
    calls: [u64; KINDS],
}

impl SlotTotals {
    fn of(totals: &TotalsCopy, scale: &Scale) -> Self {
        Self {
            nanos: std::array::from_fn(|state| scale.nanos(totals.ticks[state])),
            calls: std::array::from_fn(|state| totals.calls[state]),
        }
    }

    fn combine(&self, other: &Self, with: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            nanos: std::array::from_fn(|state| with(self.nanos[state], other.nanos[state])),
            calls: std::array::from_fn(|state| with(self.calls[state], other.calls[state])),
        }
    }

    fn thread(&self, role: Role) -> ThreadTotals {
        use State::{GpuCompile, GpuCopy, GpuLaunch, GpuMemory, GpuOther, GpuSync};
        let time = |state: State| Duration::from_nanos(self.nanos[state as usize]);
        let gpu = [GpuLaunch, GpuCopy, GpuSync, GpuMemory, GpuCompile, GpuOther];
        ThreadTotals {
            worker: role == Role::Worker,
            mpi: time(State::Mpi).plus(time(State::MpiSetup)),
            gpu_runtime: gpu.map(time).into_iter().fold(time(State::StartupLock), Additive::plus),
            gpu_compile: time(State::GpuCompile),
            serial_idle: time(State::OpenMpSerialIdle),
            barrier: time(State::OpenMpBarrier).plus(time(State::OpenMpLock)),
            scheduling: time(State::OpenMpScheduling),
            mpi_calls: self.calls[State::Mpi as usize],
            gpu_runtime_calls: gpu.into_iter().fold(0, |sum, state| self.calls[state as usize].plus(sum)),
        }
    }
}

/// A process's host side at one reading.
pub(crate) struct HostSample {
    /// The measured span and lanes. `None` inside `MPI_Init`, or if the process has only asked about devices.
    pub measured: Option<(Interval, Lanes)>,
    pub is_rank: bool,
    /// The time up to which the process is known to have lived.
    pub until: Nanos,
    pub exited: bool,
    pub totals: Totals,
    pub threads: Vec<Thread>,
}

/// What is kept between readings, so that no total falls and each moment is converted once.
pub(crate) struct HostReader {
    pub first_call: Nanos,
    /// A driver lists the process on a GPU that its segment does not account for.
    pub is_listed_by_driver: bool,
    uses_device: bool,
    span_began: Option<(Nanos, Vec<SlotTotals>)>,
    span_ended: Option<(Nanos, Vec<SlotTotals>)>,
    /// The span's end as the segment last gave it. A later session moves it.
    end_ticks: u64,
    /// The most that each slot has shown.
    slots: Vec<SlotTotals>,
    /// The most that each [`Group`] has shown of its extra time within the span.
    extra: [Duration; GROUPS],
    until: Nanos,
    previous: Option<(Interval, Lanes)>,
    calls: CallNames,
    /// The threads at the last reading, in the order of their slots.
    living: Vec<u32>,
    pub adapters: Arc<[Adapter]>,
}

impl HostReader {
    pub fn new(segment: &Segment, scale: &Scale, now: Nanos) -> Self {
        let first_call = moment(segment, Moment::FirstCall, scale).map_or(now, |point| point.min(now));
        Self {
            first_call,
            span_began: None,
            span_ended: None,
            end_ticks: 0,
            slots: Vec::new(),
            extra: Default::default(),
            until: first_call,
            previous: None,
            calls: CallNames::default(),
            living: Vec::new(),
            adapters: Arc::new([]),
            is_listed_by_driver: false,
            uses_device: false,
        }
    }

    /// Reads the segment at `now`. Unless the process is known to have `lived` until then, it is
    /// measured up to the last sign of its life.
    pub fn read(&mut self, segment: &Segment, scale: &Scale, now: Nanos, lived: bool) -> HostSample {
        let (fixed, header) = (segment.fixed(), &segment.fixed().header);
        segment.find_slots();
        segment.warm(size_of::<Slot>());
        self.read_adapters(segment);
        let mut devices = fixed.devices[..segment.used(Part::Devices)].iter();
        self.uses_device = devices.any(|device| device.flags.get() & device_flag::USED != 0);
        let exited = moment(segment, Moment::Exited, scale);
        let in_init = header.moment(Moment::InitCalled).get() != 0;
        self.read_span(segment, scale);
        let copies: Vec<_> = segment.slots().collect();

        let changes = copies.iter().filter_map(|slot| Some(scale.point(slot.current?.1)));
        let edges = [&self.span_began, &self.span_ended].into_iter().flatten().map(|edge| edge.0);
        let last_sign = changes.chain(exited).chain(edges).max().unwrap_or_default();
        // After its exit handlers a process is only being torn down, unless a later handler has begun a call.
        let in_late_call = copies.iter().filter_map(|slot| slot.current).any(|(activity, since)| {
            !matches!(activity.state(), Some(State::Useful | State::OpenMpSerialIdle))
                && Some(scale.point(since)) > exited
        });
        let until = if lived && (exited.is_none() || in_late_call) { now } else { last_sign.min(now) };
        self.until = self.until.max(until);

        self.slots.resize(copies.len().max(self.slots.len()), SlotTotals::default());
        for (most, copy) in self.slots.iter_mut().zip(&copies) {
            let mut totals_of_slot = SlotTotals::of(&copy.totals, scale);
            if let Some((activity, since)) = copy.current
                && let Some(state) = activity.state().filter(|&state| state != State::Useful)
            {
                let total = &mut totals_of_slot.nanos[state as usize];
                *total = total.plus(self.until.0.minus(scale.point(since).0));
            }
            *most = most.combine(&totals_of_slot, u64::max);
        }

        for (most, ticks) in self.extra.iter_mut().zip(fixed.extra_in_span(scale.ticks(self.until))) {
            *most = Duration::from_nanos(scale.nanos(ticks)).max(*most);
        }

        let mut totals = header_totals(segment);
        let start = self.span_began.as_ref().map(|edge| edge.0).or((!in_init).then_some(self.first_call));
        let start = start.filter(|_| !self.has_only_asked(segment));
        let measured = start.map(|start| self.measure(start, &copies, &mut totals));
        // A thread takes over the slot of one that has ended, so the slots in use are the most threads at once.
        totals.threads = Some(if measured.is_some() { copies.len() as u64 } else { 0 });
        // Programs often start their GPUs before MPI, and so before the span.
        let lock = State::StartupLock as usize;
        totals.time.0[lock] =
            Duration::from_nanos(self.slots.iter().fold(0, |sum, slot| slot.nanos[lock].plus(sum)));
        totals.calls.0[lock] = self.slots.iter().fold(0, |sum, slot| slot.calls[lock].plus(sum));
        let began = self.span_began.as_ref().map_or(self.until, |edge| edge.0);
        totals.startup = (in_init || self.span_began.is_some()).then(|| began.since(self.first_call));
        totals.shutdown = self.span_ended.as_ref().map(|edge| self.until.since(edge.0));
        let living = copies.iter().enumerate().filter(|(_, slot)| slot.thread != 0);
        let mut threads = Vec::with_capacity(living.clone().count());
        threads.extend(living.map(|(index, slot)| self.thread(segment, scale, now, index, slot)));
        self.living.clear();
        self.living.extend(threads.iter().map(|thread| thread.activity.thread));
        let is_rank = self.span_began.is_some();
        HostSample { measured, is_rank, until: self.until, exited: exited.is_some(), totals, threads }
    }

    /// The most threads that the process has had at once.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// What the threads are doing, unless they are others than at the last reading.
    pub fn quick_poll(
        &mut self,
        segment: &Segment,
        scale: &Scale,
        now: Nanos,
    ) -> Option<Vec<ThreadActivity>> {
        let (fixed, life) = (segment.fixed(), [self.first_call, now]);
        // Only a full poll counts further slots against the job's share of memory.
        if fixed.header.used(Part::Slots) > self.slot_count() {
            return None;
        }
        segment.warm(offset_of!(Slot, totals) + 1);
        let slots = segment.found_slots().iter().map(Slot::head);
        let mut all = Vec::with_capacity(self.living.len());
        all.extend(
            slots
                .filter(|slot| slot.thread != 0)
                .map(|slot| self.calls.activity(segment, scale, life, &slot)),
        );
        all.iter().map(|activity| &activity.thread).eq(&self.living).then_some(all)
    }

    /// What the process's regions need of the last reading, which was at `now`.
    pub fn host(&self, segment: &Segment, scale: Scale, now: Nanos, was_suspended: bool) -> HostState {
        let ticks = scale.ticks(self.until);
        // The lanes are read up to the present mark.
        segment.find_slots();
        HostState {
            scale,
            until: self.until,
            ticks,
            lanes: segment.fixed().fold_slots(segment.found_slots().len(), ticks),
            age: now.since(self.first_call),
            is_rank: self.span_began.is_some(),
            misses_gpu_calls: self.misses_gpu_calls(),
            was_suspended,
        }
    }

    fn measure(&mut self, start: Nanos, copies: &[SlotCopy], totals: &mut Totals) -> (Interval, Lanes) {
        let (end, at_end) =
            self.span_ended.as_ref().map_or((self.until, &self.slots), |(end, at)| (*end, at));
        let at_begin = self.span_began.as_ref().map_or(&[][..], |edge| &edge.1);
        let span = Interval { start, end: end.max(start) };
        let mut all = SlotTotals::default();
        let in_span = |(index, totals_of_slot): (usize, &SlotTotals)| {
            let own = at_begin
                .get(index)
                .map_or(*totals_of_slot, |before| totals_of_slot.combine(before, u64::minus));
            all = all.combine(&own, u64::plus);
            // A worker's lane opens idle. One that had not opened by the span's end is no lane.
            let has_opened = totals_of_slot.calls[State::OpenMpSerialIdle as usize] > 0;
            own.thread(copies.get(index).filter(|_| has_opened).map_or(Role::Plain, |slot| slot.role))
        };
        let mut threads: Vec<_> = at_end.iter().enumerate().map(in_span).collect();
        // Beside another session, starting or ending one is within the span.
        all.nanos[State::Mpi as usize] =
            all.nanos[State::Mpi as usize].plus(all.nanos[State::MpiSetup as usize]);
        for outside in [State::Useful, State::MpiSetup] {
            (all.nanos[outside as usize], all.calls[outside as usize]) = (0, 0);
        }
        (totals.time, totals.calls) =
            (StateTimes(all.nanos.map(Duration::from_nanos)), StateCalls(all.calls));

        let [mpi, gpu_runtime, any_in_mpi] = Group::ALL.map(|group| self.time_of(group, &threads));
        threads.push(ThreadTotals { mpi, gpu_runtime, ..ThreadTotals::default() });
        let mut lanes = Lanes::fold(span.length(), &threads);
        lanes.set_any_in_mpi(any_in_mpi);
        if let Some((_, Lanes { host: before, .. })) =
            self.previous.filter(|(before, _)| before.start == start)
        {
            smooth_jitter(&mut lanes.host, &before);
        }
        if self.misses_gpu_calls() {
            lanes.host.uncertain = lanes.host.useful;
        }
        *self.previous.insert((span, lanes))
    }

    /// The time for which any thread of the group was in a call, which is no more than their times together.
    fn time_of(&self, group: Group, threads: &[ThreadTotals]) -> Duration {
        let mut times = threads.iter().map(|thread| match group {
            Group::MainMpi | Group::MainGpuRuntime if thread.worker => Duration::ZERO,
            Group::MainMpi | Group::AllMpi => thread.mpi,
            Group::MainGpuRuntime => thread.gpu_runtime,
        });
        let first = times.next().unwrap_or_default();
        first.plus(times.fold(Duration::ZERO, Additive::plus).min(self.extra[group as usize]))
    }

    /// An adapter has stopped, or the process works on a GPU that no adapter sees.
    fn misses_gpu_calls(&self) -> bool {
        self.is_listed_by_driver && !self.uses_device
            || self
                .adapters
                .iter()
                .any(|adapter| adapter.runtime.traits().drives_gpu && adapter.status.has_stopped())
    }

    /// Launchers ask the GPU runtimes what devices there are, and then only wait.
    fn has_only_asked(&self, segment: &Segment) -> bool {
        let fixed = segment.fixed();
        let mut states = State::ALL.iter().filter(|&&state| state != State::GpuOther);
        states.all(|&state| self.slots.iter().all(|slot| slot.calls[state as usize] == 0))
            && !self.uses_device
            && !self.misses_gpu_calls()
            && fixed.header.used(Part::Regions) == 0
    }

    fn read_span(&mut self, segment: &Segment, scale: &Scale) {
        let edge = |which: Moment, side: usize, earliest: Nanos| {
            let point = moment(segment, which, scale)?.min(monotonic()).max(earliest);
            let mut bytes = vec![0; segment.fixed().header.used(Part::Slots) * size_of::<SpanTotals>()];
            segment.read(Part::SpanTotals.shape(0)[0], &mut bytes).ok()?;
            let entries = bytes.chunks(size_of::<SpanTotals>());
            Some((
                point,
                entries.map(|entry| SlotTotals::of(&SpanTotals::decode(entry)[side], scale)).collect(),
            ))
        };
        if self.span_began.is_none() {
            self.span_began = edge(Moment::SpanBegan, 0, self.first_call);
            if self.span_began.is_some() {
                self.extra = Default::default();
            }
        }
        let end_ticks = segment.fixed().header.moment(Moment::SpanEnded).get();
        if std::mem::replace(&mut self.end_ticks, end_ticks) != end_ticks {
            self.span_ended = None;
        }
        if let (Some((began, _)), None) = (&self.span_began, &self.span_ended) {
            self.span_ended = edge(Moment::SpanEnded, 1, *began);
        }
    }

    fn read_adapters(&mut self, segment: &Segment) {
        let copies = Runtime::ALL.iter().filter_map(|&runtime| {
            let adapter = segment.fixed().header.adapter(runtime);
            Some((runtime, Status::from_code(adapter.status.get())?, adapter.reason.copy()))
        });
        let copies: Vec<_> = copies.collect();
        let found = copies
            .iter()
            .map(|(runtime, status, text)| (*runtime, *status, String::from_utf8_lossy(text.bytes())));
        if !found.clone().eq(self.adapters.iter().map(|old| (old.runtime, old.status, (*old.reason).into())))
        {
            self.adapters = found
                .map(|(runtime, status, text)| Adapter { runtime, status, reason: text.into() })
                .collect();
        }
    }

    fn thread(
        &mut self,
        segment: &Segment,
        scale: &Scale,
        now: Nanos,
        index: usize,
        slot: &SlotCopy,
    ) -> Thread {
        let own = |state: usize| self.slots[index].nanos[state].minus(scale.nanos(slot.inherited[state]));
        let time = StateTimes(std::array::from_fn(own).map(Duration::from_nanos));
        Thread {
            activity: self.calls.activity(segment, scale, [self.first_call, now], &slot.head()),
            role: slot.role,
            time,
        }
    }
}

/// Keeps shares from falling by less than [`JITTER`].
pub(super) fn smooth_jitter(now: &mut HostSums, before: &HostSums) {
    let shares = [&mut now.useful, &mut now.mpi, &mut now.gpu_runtime];
    for (now, before) in shares.into_iter().zip([before.useful, before.mpi, before.gpu_runtime]) {
        if before.saturating_sub(*now) < JITTER {
            *now = before.max(*now);
        }
    }
}

fn moment(segment: &Segment, which: Moment, scale: &Scale) -> Option<Nanos> {
    let ticks = segment.fixed().header.moment(which).get();
    (ticks != 0).then(|| scale.point(Ticks(ticks)))
}

fn header_totals(segment: &Segment) -> Totals {
    let header = &segment.fixed().header;
    // The CUDA adapter keeps these, and they go stale once it has left CUPTI to a profiler.
    let is_kept = header.adapter(Runtime::Cuda).status.get() != Status::SteppedAside as u64;
    let flagged = |flag: u64, tally: Tally| {
        (is_kept && header.flags.get() & flag != 0).then(|| header.tally(tally).get())
    };
    let mut totals = Totals {
        pinned_bytes: flagged(process_flag::COUNTS_PINNED, Tally::PinnedBytes),
        peak_pinned_bytes: flagged(process_flag::COUNTS_PINNED, Tally::PeakPinnedBytes),
        mpi_device_buffer_calls: flagged(process_flag::COUNTS_DEVICE_BUFFERS, Tally::MpiDeviceBufferCalls),
        ..Totals::default()
    };
    for (what, tally) in [
        (Dropped::Threads, Tally::DroppedThreads),
        (Dropped::Devices, Tally::DroppedDevices),
        (Dropped::VendorRecords, Tally::DroppedRecords),
        (Dropped::Regions, Tally::DroppedRegions),
        (Dropped::UnmatchedRegions, Tally::UnmatchedRegions),
        (Dropped::RegionNames, Tally::ShortenedRegions),
        (Dropped::RegionCommands, Tally::UntaggedCommands),
        (Dropped::RegionVisits, Tally::UntimedVisits),
        (Dropped::PinnedAllocations, Tally::DroppedPinned),
    ] {
        totals.drops.0[what as usize] = header.tally(tally).get();
    }
    totals
}
