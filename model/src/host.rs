//! Host time: threads fold into lanes, and lanes into sums.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Additive;
use crate::additive::{additive, share, take};

additive! {
    /// Host time, summed over lanes.
    pub struct HostSums {
        /// Outside every runtime.
        useful: Duration,
        /// In MPI calls.
        mpi: Duration,
        /// In calls of a GPU runtime.
        gpu_runtime: Duration,
        /// The part of `gpu_runtime` in calls that compile, link or load kernels. Regions do not have it.
        #[serde(default)]
        gpu_compile: Duration,
        /// Workers idle outside parallel regions, less `workers_waiting`.
        openmp_serial_idle: Duration,
        /// Waiting for other OpenMP threads, at barriers and locks.
        openmp_imbalance: Duration,
        /// In OpenMP's scheduling.
        openmp_scheduling: Duration,
        /// Workers idle while their main lane is in MPI.
        workers_waiting: Duration,
        /// All the time of OpenMP workers' lanes, which the fields above include.
        worker_lanes: Duration,
        /// The part of `useful` that may have been in a GPU runtime whose calls were not seen.
        #[serde(rename = "doubtful")]
        uncertain: Duration,
        /// MPI calls, on any thread.
        mpi_calls: u64,
        /// Calls of a GPU runtime, on any thread.
        gpu_runtime_calls: u64,
    }
}

impl HostSums {
    /// The value of `uncertain` in sums from a saved report that left out its useful and GPU runtime time.
    /// Addition saturates, so every sum that includes such a report has this value too.
    pub const UNREPORTED: Duration = Duration::MAX;

    /// Whether useful time can be told from time in a GPU runtime.
    pub fn is_certain(&self) -> bool {
        self.uncertain.is_zero()
    }

    /// Whether the sums include all of the lanes' time. See [`Self::UNREPORTED`].
    pub fn is_complete(&self) -> bool {
        self.uncertain != Self::UNREPORTED
    }

    /// Whether any OpenMP time was measured.
    pub fn has_openmp(&self) -> bool {
        !self.worker_lanes.plus(self.openmp()).is_zero()
    }

    /// Serial idle, imbalance and scheduling together.
    pub fn openmp(&self) -> Duration {
        self.openmp_serial_idle.plus(self.openmp_imbalance).plus(self.openmp_scheduling)
    }
}

/// What one thread did within its process's span.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadTotals {
    /// The thread is an OpenMP worker, and so a lane of its own.
    pub worker: bool,
    /// In MPI calls.
    pub mpi: Duration,
    /// In calls of a GPU runtime.
    pub gpu_runtime: Duration,
    /// The part of `gpu_runtime` in calls that compile, link or load kernels.
    pub gpu_compile: Duration,
    /// Idle outside parallel regions.
    pub serial_idle: Duration,
    /// Waiting for other OpenMP threads, at barriers and locks.
    pub barrier: Duration,
    /// In OpenMP's scheduling.
    pub scheduling: Duration,
    /// MPI calls.
    pub mpi_calls: u64,
    /// Calls of a GPU runtime.
    pub gpu_runtime_calls: u64,
}

impl ThreadTotals {
    fn fold(self, other: &Self) -> Self {
        Self {
            worker: false,
            mpi: self.mpi.max(other.mpi),
            gpu_runtime: self.gpu_runtime.max(other.gpu_runtime),
            gpu_compile: self.gpu_compile.max(other.gpu_compile),
            serial_idle: self.serial_idle.max(other.serial_idle),
            barrier: self.barrier.max(other.barrier),
            scheduling: self.scheduling.max(other.scheduling),
            mpi_calls: self.mpi_calls.plus(other.mpi_calls),
            gpu_runtime_calls: self.gpu_runtime_calls.plus(other.gpu_runtime_calls),
        }
    }

    /// Shares out a lane's span. Up to `main_in_mpi` of its serial idle time is waiting for MPI.
    fn lane(&self, span: Duration, main_in_mpi: Duration) -> HostSums {
        let mut left = span;
        let workers_waiting = self.serial_idle.min(main_in_mpi);
        let (mpi, gpu_runtime) = (take(&mut left, self.mpi), take(&mut left, self.gpu_runtime));
        HostSums {
            mpi,
            gpu_runtime,
            gpu_compile: self.gpu_compile.min(gpu_runtime),
            workers_waiting: take(&mut left, workers_waiting),
            openmp_serial_idle: take(&mut left, self.serial_idle - workers_waiting),
            openmp_imbalance: take(&mut left, self.barrier),
            openmp_scheduling: take(&mut left, self.scheduling),
            useful: left,
            uncertain: Duration::ZERO,
            worker_lanes: if self.worker { span } else { Duration::ZERO },
            mpi_calls: self.mpi_calls,
            gpu_runtime_calls: self.gpu_runtime_calls,
        }
    }
}

/// One process's lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lanes {
    /// The time of all lanes.
    pub host: HostSums,
    /// What the MPI efficiencies need, if the process is a rank.
    pub main: RankSums,
}

impl Lanes {
    /// Folds the threads of a process that was measured for `span`. The main lane gets the largest total of
    /// its threads, so where their calls take turns, add one that has the time for which any was in a call.
    pub fn fold(span: Duration, threads: &[ThreadTotals]) -> Self {
        let non_workers = threads.iter().filter(|thread| !thread.worker);
        let main = non_workers.fold(ThreadTotals::default(), ThreadTotals::fold).lane(span, Duration::ZERO);
        let mut lanes = Self { host: main, main: RankSums { lanes: 1, span, mpi: main.mpi } };
        for worker in threads.iter().filter(|thread| thread.worker) {
            lanes.host = lanes.host.plus(worker.lane(span, main.mpi));
            lanes.main.lanes += 1;
        }
        lanes
    }

    /// Takes the time for which any thread was in MPI, workers included, as the rank's MPI time.
    pub fn set_any_in_mpi(&mut self, time: Duration) {
        self.main.mpi = time.min(self.main.span).max(self.main.mpi);
    }

    /// Adds `count` workers' lanes, of which only the sums over `time` are known. They were idle for the rest.
    pub fn add_workers(&mut self, count: u32, time: Duration, sums: &ThreadTotals) {
        let all = self.main.span.saturating_mul(count);
        let serial_idle = sums.serial_idle.plus(all.minus(time));
        let workers = ThreadTotals { worker: true, serial_idle, ..*sums }
            .lane(all, self.main.mpi.saturating_mul(count));
        self.host = self.host.plus(workers);
        self.main.lanes = self.main.lanes.saturating_add(count);
    }
}

/// One rank's span and its time in MPI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSums {
    /// The rank's lanes, the main one included.
    pub lanes: u32,
    /// The rank's measured span.
    pub span: Duration,
    /// The time for which any of its threads was in MPI.
    pub mpi: Duration,
}

impl RankSums {
    /// The share of the rank's span in which none of its threads was in MPI.
    pub fn outside_mpi(&self) -> Option<f64> {
        share(self.span.minus(self.mpi), self.span)
    }

    pub(crate) fn since(self, earlier: Self) -> Self {
        Self { lanes: self.lanes, span: self.span.minus(earlier.span), mpi: self.mpi.minus(earlier.mpi) }
    }
}

/// What the MPI efficiencies need of any number of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MpiSums {
    /// Each rank's span times its lanes.
    pub weight: Duration,
    /// Each rank's time outside MPI times its lanes.
    pub outside: Duration,
    /// The largest share outside MPI of any rank.
    pub best_rank: f64,
    /// The largest mean share of any node, once nodes have been merged.
    pub best_node: Option<f64>,
}

impl MpiSums {
    /// Adds a rank on the same node.
    pub fn add(&mut self, rank: RankSums) {
        self.weight = self.weight.plus(rank.span.saturating_mul(rank.lanes));
        self.outside = self.outside.plus(rank.span.minus(rank.mpi).saturating_mul(rank.lanes));
        self.best_rank = self.best_rank.max(rank.outside_mpi().unwrap_or(0.0));
    }

    /// The ranks' mean share outside MPI.
    pub fn mean(&self) -> Option<f64> {
        share(self.outside, self.weight)
    }

    pub(crate) fn merge_node(&mut self, other: &Self) {
        let nodes = [&*self, other].map(|sums| sums.best_node.or(sums.mean()));
        *self = Self {
            weight: self.weight.plus(other.weight),
            outside: self.outside.plus(other.outside),
            best_rank: self.best_rank.max(other.best_rank),
            best_node: nodes.into_iter().flatten().reduce(f64::max),
        };
    }
}
