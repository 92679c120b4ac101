//! The node daemon: sources, collector and servers.
//!
//! One thread, the collector, owns all mutable state. It reads segments and the drivers' latest
//! inventory, and publishes a [`Snapshot`]. Servers read snapshots and nothing else.

mod collector;
pub mod devices;
mod history;
mod jobs;
mod runtime_dir;
mod segments;
pub mod server;
pub mod settings;
pub mod snapshot;
pub mod spool;
mod steady_clock;

use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

pub use crate::jobs::run_tag;
use crate::runtime_dir::{RuntimeDir, SOCKET_PATH_BYTES};
pub use crate::segments::unmeasured_openmp;
pub use crate::settings::Settings;
pub use crate::snapshot::Snapshot;

/// The name of the gRPC socket in the runtime directory.
pub const API_SOCKET: &str = "api.sock";
/// The name of the socket to which shims send their segments.
pub const SHIM_SOCKET: &str = "shim.sock";

/// Whose processes a daemon counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Everyone's.
    Service,
    /// Only those of the command that [`Daemon::name_run`] names.
    Private,
}

/// How to start a daemon.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where its sockets go. It is created if need be.
    pub runtime_dir: PathBuf,
    /// Where its history goes. A private daemon keeps none.
    pub state_dir: Option<PathBuf>,
    /// The configuration file's keys, with the flags applied.
    pub settings: Settings,
    /// Whose processes it counts.
    pub mode: Mode,
}

/// Why a daemon cannot start. Each message holds its cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("another daemon is running in {0}; stop it, or choose another directory with --runtime-dir")]
    AlreadyRunning(PathBuf),
    #[error(
        "the socket path {0} is longer than the {SOCKET_PATH_BYTES} bytes that Linux allows; \
         choose a shorter runtime directory"
    )]
    PathTooLong(PathBuf),
    #[error("cannot {action} the runtime directory {path}: {cause}; choose another with --runtime-dir")]
    Directory { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot listen on {path}: {cause}")]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot start the collector: {0}; check the limits on processes and open files")]
    Collector(io::Error),
}

/// A running collector. It needs no async runtime. Dropping it stops it and removes the sockets that it made.
pub struct Daemon {
    collector: collector::Handle,
    directory: RuntimeDir,
}

impl Daemon {
    /// Claims the runtime directory, listens on `shim.sock` and starts collecting.
    pub fn start(config: Config) -> Result<Self, StartError> {
        let directory = RuntimeDir::claim(&config.runtime_dir)?;
        let listeners = match config.mode {
            Mode::Service => directory.offer_startup_lock().and_then(|()| directory.listen_for_users()),
            Mode::Private => directory.listen_for_command(),
        }?;
        let spool =
            (config.mode == Mode::Service).then(|| spool::folder(&config.settings, &config.runtime_dir));
        let collector = collector::Handle::start(listeners, config).map_err(StartError::Collector)?;
        if let Some(folder) = spool {
            spool::follow(folder, collector.snapshots.clone()).map_err(StartError::Collector)?;
        }
        Ok(Self { collector, directory })
    }

    /// The newest snapshot, and those to come: five or more a second while processes run, else about one.
    /// The channel closes when the collector stops.
    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.collector.snapshots.clone()
    }

    /// Binds `api.sock` for the gRPC server. The listener is non-blocking.
    pub fn listen_api(&self) -> Result<UnixListener, StartError> {
        self.directory.listen(API_SOCKET)
    }

    /// Has the collector go on with these settings. [`Settings::adopt`] knows which of them it will notice.
    pub fn reconfigure(&self, settings: Settings) {
        self.collector.reconfigure(settings);
    }

    /// In private mode, names the command once it has been spawned.
    ///
    /// Only now is the limit on open files raised, so that the command does not inherit that.
    pub fn name_run(&self, pid: u32, command: &str) {
        self.collector.name_run(jobs::Pid(pid), command);
    }

    /// Takes the registrations that wait, reads every segment once more and stops.
    ///
    /// In private mode the snapshot has the named command's job, ended, as its only one.
    pub fn finish(mut self) -> Arc<Snapshot> {
        self.collector.finish();
        self.collector.snapshots.borrow().clone()
    }
}
