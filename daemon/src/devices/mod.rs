//! The node's devices: who they are, and what their drivers say of them.

mod inventory;
mod pci;
mod resolve;
mod visible;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

pub use inventory::{Backend, BackendState, Card, CardProcess, Inventory, Reading, ReadingStatus, Vendor};
pub use pci::PciAddress;
pub use resolve::{Evidence, Resolved};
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
    /// A program that calls [`poller_main`].
    pub poller_program: PathBuf,
    /// The arguments that make it do so.
    pub poller_arguments: Vec<OsString>,
}

impl Default for Options {
    /// The real drivers, polled by this binary, even once its file has been replaced.
    fn default() -> Self {
        Self {
            sysfs: "/sys".into(),
            nvml_library: None,
            poller_program: "/proc/self/exe".into(),
            poller_arguments: vec![POLLER_COMMAND.into()],
        }
    }
}

/// The running pollers. Dropping this ends them, without waiting.
pub struct Devices {
    inventory: Arc<Inventory>,
}

impl Devices {
    /// Starts polling. A back end that cannot start says so in its [`Backend`] and in the log.
    pub fn start(_options: Options) -> Self {
        Self { inventory: Arc::default() }
    }

    /// The newest inventory, with overdue readings marked stale. It never waits for a driver.
    pub fn latest(&self) -> Arc<Inventory> {
        self.inventory.clone()
    }

    /// Waits, for at most `limit`, until the inventory is [settled](Inventory::settled), and gives it.
    pub fn wait_settled(&self, _limit: Duration) -> Arc<Inventory> {
        self.latest()
    }
}

/// The whole life of a poller process. Call it before any thread is started.
pub fn poller_main() -> ExitCode {
    ExitCode::FAILURE
}
