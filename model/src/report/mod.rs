//! A job's report and the events about it, as plain data.
//!
//! These types are what the history keeps for good, as JSON. So a field keeps its stored name, and a new
//! one needs `#[serde(default)]`. Commands, call and region names, reasons and runtime-only device names
//! are jobs' own text: valid UTF-8, but with any control characters still in it.

mod allocation;
mod device;
mod event;
mod gaps;
mod job;
mod pci;
pub mod pod;
mod process;
mod totals;
mod verdict;

pub use self::allocation::{Allocation, AllocationEvidence, MPS_LABEL, Resources, SHARDS_LABEL, Step};
pub use self::device::{DeviceIdentity, HealthState, IdentityEvidence, Vendor};
pub use self::event::{Event, EventKind};
pub use self::gaps::Gap;
pub use self::job::{Job, JobDevice, JobId, Region};
pub use self::pci::PciAddress;
pub use self::process::{Adapter, Process, ProcessDevice, ProcessEnd, Thread, ThreadActivity};
pub use self::totals::{Dropped, Drops, StateCalls, StateTimes, Totals};
pub use self::verdict::JobVerdict;
