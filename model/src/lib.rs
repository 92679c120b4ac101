//! Pure accounting of host and device time. Nothing here reads a clock or does I/O.
//!
//! A [`Ledger`] takes what one job's processes report and keeps cumulative sums. Its [`Timeline`]
//! gives the [`Sums`] of the whole job or of a window, nodes merge by adding those, and an
//! [`Efficiency`] is derived last. Inputs come from jobs, so all arithmetic saturates.

#![forbid(unsafe_code)]

mod additive;
pub mod costs;
mod device;
mod device_id;
mod efficiency;
mod exit_status;
mod host;
mod host_states;
mod interval;
mod ledger;
pub mod mpi_state;
pub mod nccl_state;
mod occupancy;
mod pending_work;
pub mod process_facts;
mod process_name;
mod region;
pub mod report;
pub mod secrets;
mod spread;
pub mod stacks;
mod suspension;
mod timeline;
pub mod verdict;

pub use additive::Additive;
pub use device::{Busy, ByteSplit, DeviceCounts, DeviceSums, DeviceTime, Migrations, Samples};
pub use device_id::DeviceId;
pub use efficiency::{Efficiency, Sums};
pub use host::{HostSums, Lanes, MpiSums, RankSums, ThreadTotals};
pub use host_states::{HostShares, HostStates};
pub use interval::{Interval, Nanos};
pub use ledger::{DeviceIndex, Ledger, ProcessTime};
pub use occupancy::Work;
pub use pending_work::{DeviceProgress, PendingRegionWork, UnreportedWork};
pub use process_name::ProcessName;
pub use region::{RegionLedger, RegionSums, RegionTime};
pub use spread::Spread;
pub use suspension::{Excluded, ExcludedLanes};
pub use timeline::{ProcessNumber, Timeline, Window};
