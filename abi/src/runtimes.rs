//! The one table that describes the runtimes, for the shim and the daemon.

use core::ops::Range;

use crate::codes::{Runtime, Status};

/// What is known of a runtime without its adapter.
#[derive(Clone, Copy)]
pub struct Traits {
    /// The name that users know.
    pub name: &'static str,
    /// Time in the runtime's calls is GPU runtime time, which is unknown while its adapter has stopped.
    pub drives_gpu: bool,
    /// Timing the runtime's device work costs enough that a site may leave it off by default.
    pub is_costly_to_trace: bool,
    /// Once the adapter has seen work on one device, it sees the work on every device.
    pub sees_every_device: bool,
    /// How many of the runtime's calls the shim can tell apart.
    calls: usize,
}

impl Runtime {
    /// The runtime's row of the table.
    #[inline(always)]
    pub const fn traits(self) -> Traits {
        let (name, drives_gpu, is_costly_to_trace, sees_every_device, calls) = match self {
            Self::Mpi => ("MPI", false, false, false, 1792),
            Self::OpenCl => ("OpenCL", true, false, false, 256),
            Self::Cuda => ("CUDA", true, true, true, 4096),
            Self::Hip => ("HIP", true, true, true, 2048),
            Self::OpenMp => ("OpenMP", false, false, false, 255),
        };
        Traits { name, drives_gpu, is_costly_to_trace, sees_every_device, calls }
    }

    /// The runtime's share of the numbers by which the shim knows calls. Number 0 is no runtime's.
    #[inline(always)]
    pub const fn call_numbers(self) -> Range<usize> {
        let (mut first, mut index) = (1, 0);
        while index < self as usize {
            first += Self::ALL[index].traits().calls;
            index += 1;
        }
        first..first + self.traits().calls
    }
}

/// One more than the greatest of the [`Runtime::call_numbers`].
pub const CALL_NUMBERS: usize = Runtime::ALL[Runtime::ALL.len() - 1].call_numbers().end;

impl Status {
    /// Whether the adapter sees none of its runtime's calls.
    pub const fn has_stopped(self) -> bool {
        matches!(self, Self::Failed | Self::SteppedAside)
    }
}
