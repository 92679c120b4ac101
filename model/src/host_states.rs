//! Host time in the four states in which it is shown. Every share of host time comes from here.

use std::time::Duration;

use crate::additive::share;
use crate::{Additive, HostSums};

/// Host time by state. The four add up to all the time of all lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostStates {
    /// Outside every runtime.
    pub useful: Duration,
    /// In calls of a GPU runtime.
    pub gpu_runtime: Duration,
    /// Lost in OpenMP.
    pub openmp: Duration,
    /// In MPI calls, and workers' idle time meanwhile.
    pub mpi: Duration,
}

impl HostStates {
    /// All the time of all lanes.
    pub fn total(&self) -> Duration {
        self.useful.plus(self.gpu_runtime).plus(self.openmp).plus(self.mpi)
    }
}

/// Each state's fraction of all lanes' time. One that cannot be known is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostShares {
    /// Outside every runtime.
    pub useful: Option<f64>,
    /// In calls of a GPU runtime.
    pub gpu_runtime: Option<f64>,
    /// Lost in OpenMP.
    pub openmp: Option<f64>,
    /// In MPI calls, and workers' idle time meanwhile.
    pub mpi: Option<f64>,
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
