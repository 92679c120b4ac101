//! The node's GPUs: their identities, and their drivers' readings.
//!
//! Each vendor's driver is read in a poller process, so that its hang or crash costs only readings.

mod amd;
mod device_state;
mod driver;
mod energy;
mod health;
mod inventory;
mod kfd;
mod names;
mod nvidia;
mod poller;
mod readings;
mod resolve;
#[cfg(feature = "rocm-smi")]
mod rocm_smi;
mod shared;
mod supervisor;
mod sysfs;
#[cfg(test)]
mod tests;
mod tracker;
mod visible;

use std::sync::Arc;

use driver::{PollerMessage, StopReason};
use gputally_model::report::Vendor;
pub use health::{HardwareFaults, Health, XidCause, XidCount, XidRecord, explain_xid};
pub use inventory::{Backend, BackendState, Gpu, GpuProcess, Inventory, Partition};
pub use names::{any_named, instance_numbers, is_uuid, named};
pub use poller::poller_main;
pub use readings::{Reading, ReadingStatus, Throttle};
pub use shared::Drivers;
pub use supervisor::POLLER_COMMAND;
pub use visible::VisibleDevices;

/// The running pollers. Dropping this stops them, without waiting.
#[derive(derive_more::Deref)]
pub struct Devices(Arc<Drivers>);

impl Devices {
    /// Starts polling. A back end that cannot start says so in its [`Backend`] and in the log.
    pub fn start(settings: &crate::settings::Devices, damage: &HardwareFaults) -> Self {
        let drivers = Arc::new(Drivers::new(damage));
        for vendor in Vendor::ALL {
            let (settings, state) = (settings.clone(), drivers.clone());
            let thread = std::thread::Builder::new().name(format!("{vendor} devices"));
            if let Err(error) = thread.spawn(move || supervisor::supervise(vendor, &settings, &state)) {
                let reason = StopReason::Failed(format!("cannot start a thread: {error}"));
                drivers.apply_message(vendor, PollerMessage::Stopped(reason));
            }
        }
        Self(drivers)
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        self.0.close();
    }
}
