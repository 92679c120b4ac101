//! Folds a process's threads into lanes, in the same way for the shim and for the daemon.

use crate::clock::Ticks;
use crate::codes::{Role, State};
use crate::layout::{Fixed, Part, Slot};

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
        use State::{GpuCopy, GpuLaunch, GpuMemory, GpuOther, GpuSync, StartupLock};
        Some(match state {
            State::Useful => return None,
            State::MpiSetup => Self::MpiSetup,
            State::Mpi => Self::Mpi,
            GpuLaunch | GpuCopy | GpuSync | GpuMemory | GpuOther | StartupLock => Self::GpuRuntime,
            State::OpenMpSerialIdle => Self::SerialIdle,
            State::OpenMpBarrier => Self::Barrier,
            State::OpenMpScheduling => Self::Scheduling,
        })
    }
}

/// A process's cumulative totals at one moment, open calls included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneTotals {
    /// Ticks by [`Family`]: the largest total of any thread that is not a worker.
    pub main: [u64; FAMILIES],
    /// Ticks by [`Family`], summed over the workers.
    pub workers: [u64; FAMILIES],
    /// The number of workers' lanes.
    pub worker_count: u64,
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

impl Fixed {
    /// Folds the slots that are in use, at `now`. It never waits for a writer.
    #[inline]
    pub fn lanes(&self, now: Ticks) -> LaneTotals {
        let mut lanes = LaneTotals::default();
        self.slots.iter().take(self.header.used(Part::Slots)).for_each(|slot| lanes.fold(slot, now));
        lanes
    }
}

impl LaneTotals {
    #[inline]
    fn fold(&mut self, slot: &Slot, now: Ticks) {
        use State::{GpuCopy, GpuLaunch, GpuMemory, GpuOther, GpuSync};
        let current = slot.current();
        let mut own = [0_u64; FAMILIES];
        let mut add = |state: State, ticks: u64| {
            if let Some(family) = Family::of(state) {
                own[family as usize] = own[family as usize].wrapping_add(ticks);
            }
        };
        let ticks = slot.totals.ticks.each_ref().map(|word| word.peek());
        State::ALL.iter().for_each(|&state| add(state, ticks[state as usize]));
        if let Some((activity, since, total)) = current
            && let Some(state) = activity.state()
        {
            // The call may have ended since, so its state's total is replaced by the guarded one.
            let open = total.wrapping_add(now.0.saturating_sub(since.0));
            add(state, open.wrapping_sub(ticks[state as usize]));
        }

        if slot.owner.peek() >> 32 == Role::Worker as u64 {
            self.worker_count = self.worker_count.wrapping_add(1);
            self.workers.iter_mut().zip(own).for_each(|(sum, own)| *sum = sum.wrapping_add(own));
        } else {
            self.main.iter_mut().zip(own).for_each(|(most, own)| *most = own.max(*most));
        }
        let calls = |sum: u64, state: State| sum.wrapping_add(slot.totals.calls[state as usize].peek());
        self.mpi_calls = self.mpi_calls.wrapping_add(slot.totals.calls[State::Mpi as usize].peek());
        self.gpu_runtime_calls = [GpuLaunch, GpuCopy, GpuSync, GpuMemory, GpuOther]
            .into_iter()
            .fold(self.gpu_runtime_calls, calls);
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
        LaneSums {
            elapsed,
            main: share_out(elapsed, &self.main, &earlier.main),
            worker_lanes,
            workers: share_out(worker_lanes, &self.workers, &earlier.workers),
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
            worker_lanes: with(self.worker_lanes, other.worker_lanes),
            workers: core::array::from_fn(|family| with(self.workers[family], other.workers[family])),
            worker_count: with(self.worker_count, other.worker_count),
            mpi_calls: with(self.mpi_calls, other.mpi_calls),
            gpu_runtime_calls: with(self.gpu_runtime_calls, other.gpu_runtime_calls),
        }
    }
}
