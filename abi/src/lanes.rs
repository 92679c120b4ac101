//! Folds a process's threads into lanes, in the same way for the shim and for the daemon.

use crate::clock::Ticks;
use crate::codes::{Moment, State};
use crate::layout::{Activity, Fixed, Header, Part, Slot, Totals};
use crate::overlap::{GROUPS, Group};

/// States that count as one when threads are folded, in the order in which they share out a lane's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Family {
    MpiSetup,
    Mpi,
    GpuRuntime,
    SerialIdle,
    Barrier,
    Scheduling,
}

/// The number of families.
pub const FAMILIES: usize = 6;

impl Family {
    /// The family of a state. The useful state has none.
    #[inline]
    pub const fn of(state: State) -> Option<Self> {
        use State::{GpuCompile, GpuCopy, GpuLaunch, GpuMemory, GpuOther, GpuSync, StartupLock};
        Some(match state {
            State::Useful => return None,
            State::MpiSetup => Self::MpiSetup,
            State::Mpi => Self::Mpi,
            GpuLaunch | GpuCopy | GpuSync | GpuMemory | GpuCompile | GpuOther | StartupLock => {
                Self::GpuRuntime
            }
            State::OpenMpSerialIdle => Self::SerialIdle,
            State::OpenMpBarrier | State::OpenMpLock => Self::Barrier,
            State::OpenMpScheduling => Self::Scheduling,
        })
    }
}

/// A process's cumulative totals at one moment, open calls included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneTotals {
    /// Ticks by [`Family`] in which any thread that is not a worker was in it. For OpenMP's families and
    /// MPI's set-up, the largest total of those threads.
    pub main: [u64; FAMILIES],
    /// Ticks in which any thread was in MPI, workers included.
    pub any_in_mpi: u64,
    /// Ticks by [`Family`], summed over the workers.
    pub workers: [u64; FAMILIES],
    /// The number of workers' lanes.
    pub worker_count: u64,
    /// The ticks since the first call, from which every worker's lane counts here. A region does not save it.
    pub worker_age: u64,
    /// MPI calls begun, on any thread.
    pub mpi_calls: u64,
    /// Calls of a GPU runtime begun, on any thread.
    pub gpu_runtime_calls: u64,
}

/// What a process's lanes did over one or more stretches of time. All times are in ticks.
///
/// No lane's families add up to more than its time. What they leave is useful.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSums {
    /// The length of the stretches, which is the main lane's time.
    pub elapsed: u64,
    /// The main lane's time by [`Family`].
    pub main: [u64; FAMILIES],
    /// The time in which any thread was in MPI, workers included.
    pub any_in_mpi: u64,
    /// All the time of the workers' lanes.
    pub worker_lanes: u64,
    /// The workers' time by [`Family`].
    pub workers: [u64; FAMILIES],
    /// The most workers in any of the stretches.
    pub worker_count: u64,
    /// MPI calls begun, on any thread.
    pub mpi_calls: u64,
    /// Calls of a GPU runtime begun, on any thread.
    pub gpu_runtime_calls: u64,
}

/// One slot's ticks by [`Family`], and its calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadTotals {
    /// A worker's lane opens idle, and no other thread is ever so.
    pub is_worker: bool,
    pub ticks: [u64; FAMILIES],
    mpi_calls: u64,
    gpu_runtime_calls: u64,
}

impl ThreadTotals {
    /// `totals`, but for the state of an open call, whose total is given.
    #[inline(always)]
    fn of(totals: &Totals, open: Option<(State, u64)>) -> Self {
        use State::{GpuCompile, GpuCopy, GpuLaunch, GpuMemory, GpuOther, GpuSync};
        let mut own = Self { mpi_calls: totals.calls[State::Mpi as usize].peek(), ..Self::default() };
        own.is_worker = totals.calls[State::OpenMpSerialIdle as usize].peek() > 0;
        for &state in State::ALL {
            let Some(family) = Family::of(state) else { continue };
            let ticks = match open {
                Some((open, ticks)) if open == state => ticks,
                _ => totals.ticks[state as usize].peek(),
            };
            own.ticks[family as usize] = own.ticks[family as usize].wrapping_add(ticks);
        }
        for state in [GpuLaunch, GpuCopy, GpuSync, GpuMemory, GpuCompile, GpuOther] {
            own.gpu_runtime_calls = own.gpu_runtime_calls.wrapping_add(totals.calls[state as usize].peek());
        }
        own
    }

    #[inline(always)]
    pub fn at(slot: &Slot, now: Ticks) -> Self {
        // Outside a call there is nothing to add, and so nothing that the totals must agree with.
        let is_in_call = slot.activity.get() != u64::from(Activity::USEFUL.0);
        let Some(current) = is_in_call.then(|| slot.current()).flatten() else {
            return Self::of(&slot.totals, None);
        };
        let (activity, since, total) = current.open();
        let ticks = total.wrapping_add(now.0.saturating_sub(since.0));
        let mut own = Self::of(&slot.totals, activity.state().map(|state| (state, ticks)));
        if let Some(barrier) = current.ended_barrier() {
            let locks = slot.totals.ticks[State::OpenMpLock as usize].peek();
            own.ticks[Family::Barrier as usize] = barrier.wrapping_add(locks);
        }
        own
    }

    fn minus(mut self, earlier: Self) -> Self {
        self.ticks.iter_mut().zip(earlier.ticks).for_each(|(own, before)| *own = own.saturating_sub(before));
        self.mpi_calls = self.mpi_calls.saturating_sub(earlier.mpi_calls);
        self.gpu_runtime_calls = self.gpu_runtime_calls.saturating_sub(earlier.gpu_runtime_calls);
        self
    }
}

impl Header {
    /// The moment from which a new worker's lane counts as having been idle.
    #[inline]
    pub fn lanes_began(&self) -> Ticks {
        Ticks(self.moment(Moment::FirstCall).get().max(self.moment(Moment::SpanBegan).get()))
    }
}

impl Fixed {
    /// For a process with one slot, whose thread is outside every call: a number other than 0 that stays the same
    /// only while [`Fixed::lanes`] does, unless that thread is a worker.
    #[inline(always)]
    pub fn lanes_stamp(&self) -> Option<u64> {
        let slot = &self.slots[0];
        let is_useful = slot.activity.get() == u64::from(Activity::USEFUL.0);
        let sequence = slot.sequence.get();
        (is_useful && sequence.is_multiple_of(2) && self.header.claimed(Part::Slots).get() == 1)
            .then_some(sequence | 1)
    }

    /// Folds the slots that are in use, at `now`. It never waits for a writer.
    #[inline(always)]
    pub fn lanes(&self, now: Ticks) -> LaneTotals {
        match self.header.used(Part::Slots) {
            // The compiler makes much shorter code for this case.
            1 => self.fold_slots(1, now),
            used => self.fold_slots(used, now),
        }
    }

    /// As [`Fixed::lanes`], for a reader that has counted the `used` slots itself.
    #[inline(always)]
    pub fn fold_slots(&self, used: usize, now: Ticks) -> LaneTotals {
        let mut lanes = LaneTotals::default();
        for (index, (slot, edges)) in self.slots.iter().zip(&self.span_totals).take(used).enumerate() {
            let mut own = ThreadTotals::at(slot, now);
            if own.is_worker {
                let idle = &mut own.ticks[Family::SerialIdle as usize];
                *idle = idle.wrapping_add(self.missed_startup(&edges.at_begin));
            }
            if index == 0 && used > 1 {
                lanes.fold_groups(&own, self.extra_beyond(&own, now));
            }
            lanes.fold(own);
        }
        if lanes.worker_count != 0 {
            lanes.worker_age = now.0.saturating_sub(self.header.moment(Moment::FirstCall).get());
        }
        lanes
    }

    /// A lane that opens after `MPI_Init` starts at its return, but a region may have begun before that.
    #[inline]
    fn missed_startup(&self, at_begin: &Totals) -> u64 {
        let moment = |moment| self.header.moment(moment).get();
        let startup = moment(Moment::SpanBegan).saturating_sub(moment(Moment::FirstCall));
        if startup != 0 && at_begin.calls[State::OpenMpSerialIdle as usize].peek() == 0 { startup } else { 0 }
    }

    /// What the lanes have done in the process's measured span, up to `now`. `None` inside `MPI_Init`.
    pub fn span(&self, now: Ticks) -> Option<LaneSums> {
        let moment = |moment| Some(self.header.moment(moment).get()).filter(|&ticks| ticks != 0);
        let (began, ended) = (moment(Moment::SpanBegan), moment(Moment::SpanEnded));
        let start =
            began.or_else(|| moment(Moment::FirstCall).filter(|_| moment(Moment::InitCalled).is_none()))?;
        let mut lanes = LaneTotals::default();
        let slots = self.slots.iter().zip(&self.span_totals).take(self.header.used(Part::Slots));
        for (index, (slot, edges)) in slots.enumerate() {
            let last =
                ended.map_or_else(|| ThreadTotals::at(slot, now), |_| ThreadTotals::of(&edges.at_end, None));
            let own = began.map_or(last, |_| last.minus(ThreadTotals::of(&edges.at_begin, None)));
            if index == 0 {
                lanes.fold_groups(&own, self.extra_in_span(now));
            }
            lanes.fold(own);
        }
        Some(lanes.since(&LaneTotals::default(), ended.unwrap_or(now.0).saturating_sub(start)))
    }
}

impl LaneTotals {
    /// Starts from the `first` thread's totals and the other threads' `extra` time.
    #[inline]
    fn fold_groups(&mut self, first: &ThreadTotals, extra: [u64; GROUPS]) {
        let total = |group: Group| group.ticks_of(first).saturating_add(extra[group as usize]);
        self.main[Family::Mpi as usize] = total(Group::MainMpi);
        self.main[Family::GpuRuntime as usize] = total(Group::MainGpuRuntime);
        self.any_in_mpi = total(Group::AllMpi);
    }

    #[inline(always)]
    fn fold(&mut self, own: ThreadTotals) {
        if own.is_worker {
            self.worker_count = self.worker_count.wrapping_add(1);
            self.workers.iter_mut().zip(own.ticks).for_each(|(sum, own)| *sum = sum.wrapping_add(own));
        } else {
            self.main.iter_mut().zip(own.ticks).for_each(|(most, own)| *most = own.max(*most));
        }
        self.any_in_mpi = self.any_in_mpi.max(own.ticks[Family::Mpi as usize]);
        self.mpi_calls = self.mpi_calls.wrapping_add(own.mpi_calls);
        self.gpu_runtime_calls = self.gpu_runtime_calls.wrapping_add(own.gpu_runtime_calls);
    }

    /// What passed in the `elapsed` ticks since `earlier`.
    #[inline]
    pub fn since(&self, earlier: &Self, elapsed: u64) -> LaneSums {
        let share_out = |mut left: u64, now: &[u64; FAMILIES], before: &[u64; FAMILIES]| {
            let mut shares = [0; FAMILIES];
            for ((share, now), before) in shares.iter_mut().zip(now).zip(before) {
                *share = now.saturating_sub(*before).min(left);
                left -= *share;
            }
            shares
        };
        let worker_lanes = elapsed.saturating_mul(self.worker_count);
        // Lanes that have opened meanwhile bring idle time from before `earlier`.
        let opened = self.worker_count.saturating_sub(earlier.worker_count);
        let mut workers_before = earlier.workers;
        let idle = &mut workers_before[Family::SerialIdle as usize];
        *idle = idle.saturating_add(opened.saturating_mul(self.worker_age.saturating_sub(elapsed)));
        LaneSums {
            elapsed,
            main: share_out(elapsed, &self.main, &earlier.main),
            any_in_mpi: self.any_in_mpi.saturating_sub(earlier.any_in_mpi).min(elapsed),
            worker_lanes,
            workers: share_out(worker_lanes, &self.workers, &workers_before),
            worker_count: self.worker_count,
            mpi_calls: self.mpi_calls.saturating_sub(earlier.mpi_calls),
            gpu_runtime_calls: self.gpu_runtime_calls.saturating_sub(earlier.gpu_runtime_calls),
        }
    }
}

impl LaneSums {
    /// These and `other` together.
    #[inline]
    #[must_use]
    pub fn plus(&self, other: &Self) -> Self {
        let worker_count = self.worker_count.max(other.worker_count);
        Self { worker_count, ..self.combine(other, u64::saturating_add) }
    }

    /// Combines each figure with its like in `other`.
    #[inline]
    #[must_use]
    pub fn combine(&self, other: &Self, with: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            elapsed: with(self.elapsed, other.elapsed),
            main: core::array::from_fn(|family| with(self.main[family], other.main[family])),
            any_in_mpi: with(self.any_in_mpi, other.any_in_mpi),
            worker_lanes: with(self.worker_lanes, other.worker_lanes),
            workers: core::array::from_fn(|family| with(self.workers[family], other.workers[family])),
            worker_count: with(self.worker_count, other.worker_count),
            mpi_calls: with(self.mpi_calls, other.mpi_calls),
            gpu_runtime_calls: with(self.gpu_runtime_calls, other.gpu_runtime_calls),
        }
    }
}
