//! Host time in the four states in which it is shown. Every share of host time comes from here.

use std::time::Duration;

use crate::additive::share;
use crate::{Additive, HostSums};

/// A value for each state of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByState<T> {
    /// Outside every runtime.
    pub useful: T,
    /// In calls of a GPU runtime.
    pub gpu_runtime: T,
    /// Lost in OpenMP.
    pub openmp: T,
    /// In MPI calls, and workers' idle time meanwhile.
    pub mpi: T,
}

/// Host time by state. The four add up to all the time of all lanes.
pub type HostStates = ByState<Duration>;
/// Each state's fraction of all lanes' time. One that cannot be known is `None`.
pub type HostShares = ByState<Option<f64>>;

impl HostStates {
    /// All the time of all lanes.
    pub fn total(&self) -> Duration {
        self.useful.plus(self.gpu_runtime).plus(self.openmp).plus(self.mpi)
    }
}

impl HostSums {
    /// The time by state.
    pub fn states(&self) -> HostStates {
        HostStates {
            useful: self.useful,
            gpu_runtime: self.gpu_runtime,
            openmp: self.openmp(),
            mpi: self.mpi.plus(self.workers_waiting),
        }
    }

    /// The shares by state.
    pub fn shares(&self) -> HostShares {
        let states = self.states();
        let of_all = |part| share(part, states.total());
        let if_certain = |part| of_all(part).filter(|_| self.is_certain());
        HostShares {
            useful: if_certain(states.useful),
            gpu_runtime: if_certain(states.gpu_runtime),
            openmp: of_all(states.openmp),
            mpi: of_all(states.mpi),
        }
    }
}
