//! The node's devices: who they are, and what their drivers say of them.
//!
//! Each vendor's driver is read in a poller process, so that its hang or crash costs only readings.

mod amd;
mod board;
mod control;
mod driver;
mod energy;
mod entry;
mod health;
mod inventory;
mod kfd;
mod nvidia;
mod poller;
mod resolve;
#[cfg(feature = "rocm-smi")]
mod rocm_smi;
mod supervisor;
mod sysfs;
#[cfg(test)]
mod tests;
mod tracker;
mod visible;

use std::path::PathBuf;
use std::sync::Arc;

use gputally_model::report::Vendor;

use board::Board;
pub use control::{Control, Lease};
use driver::{Report, Stopped};
pub use health::{Blame, Damage, Health, Incident, XidCount, explain_xid};
pub use inventory::{
    Backend, BackendState, Card, CardProcess, Detail, Inventory, Partition, Reading, ReadingStatus, Throttle,
};
pub use poller::poller_main;
pub use visible::Visible;

/// The hidden subcommand, without arguments, that must call [`poller_main`].
pub const POLLER_COMMAND: &str = "poll-devices";

/// Where to find the drivers.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where sysfs is mounted.
    pub sysfs: PathBuf,
    /// The NVML library, in place of the one on the loader's path.
    pub nvml_library: Option<PathBuf>,
    /// What reads AMD's cards.
    pub amd_backend: crate::settings::AmdBackend,
}

/// The running pollers. Dropping this ends them, without waiting.
pub struct Devices {
    board: Arc<Board>,
}

impl Devices {
    /// Starts polling. A back end that cannot start says so in its [`Backend`] and in the log.
    pub fn start(options: Options, damage: &Damage) -> Self {
        let board = Arc::new(Board::new(damage));
        for vendor in Vendor::ALL {
            let (options, shared) = (options.clone(), board.clone());
            let thread = std::thread::Builder::new().name(format!("{vendor} devices"));
            if let Err(error) = thread.spawn(move || supervisor::supervise(vendor, &options, &shared)) {
                board.post(
                    vendor,
                    Report::Stopped(Stopped::Failed(format!("cannot start a thread: {error}"))),
                );
            }
        }
        Self { board }
    }

    /// The newest inventory, with overdue readings marked stale. It never waits for a driver.
    pub fn latest(&self) -> Arc<Inventory> {
        self.board.latest()
    }

    /// For letting go of the drivers, from any thread.
    pub fn control(&self) -> Control {
        Control(self.board.clone())
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        self.board.close();
    }
}
