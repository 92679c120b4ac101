//! What the daemon did not see.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Adapter, Dropped};
use crate::DeviceId;

/// Something that a job's figures leave out, or only estimate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gap {
    /// No process used a runtime through the shim. A static binary looks the same.
    NoRuntime,
    /// Only some of the ranks ran on this node.
    RanksElsewhere {
        /// The ranks seen here.
        here: u32,
        /// The ranks on all nodes.
        total: u32,
    },
    /// An adapter was not fully active.
    Adapter {
        /// The adapter's status and reason.
        adapter: Adapter,
        /// In how many processes.
        processes: u64,
    },
    /// Things went unmeasured.
    Dropped {
        /// Of what kind.
        what: Dropped,
        /// How many.
        count: u64,
    },
    /// This many processes used a device at level `states`, which gives no device time.
    LevelStates(u64),
    /// This many processes were seen only by a driver.
    WithoutShim(u64),
    /// This many processes ended inside `MPI_Init`, and so have no span.
    EndedInInit(u64),
    /// A process used the device without tracing it, so its work is in no count.
    Untraced(DeviceId),
    /// Part of a device's time is unknown. The short lag of a running job is not a gap.
    UnknownDeviceTime {
        /// The device.
        device: DeviceId,
        /// How much.
        time: Duration,
        /// The daemon stopped waiting for its intervals, to bound its memory.
        forced: bool,
    },
    /// Part of a device's busy time rests on summed durations, and may be too high.
    EstimatedDeviceTime {
        /// The device.
        device: DeviceId,
        /// How much.
        time: Duration,
    },
    /// Segments of the job's processes were refused.
    Refused {
        /// How many.
        count: u64,
        /// Why the last one was refused.
        reason: Arc<str>,
    },
    /// This many processes were still running when `run` ended.
    StillRunning(u64),
    /// No daemon was running for this long.
    DaemonDown(Duration),
    /// This many processes stop at a checkpoint, since no later daemon could read them.
    NotFoundAgain(u64),
    /// The job stops at its last checkpoint, since no later daemon resumed it.
    CutShort,
    /// Some processes may have failed to register, and ended before a scan of `/proc` found them.
    MayHaveMissedProcesses,
}
