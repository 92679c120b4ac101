//! The node daemon: sources, collector and servers.
//!
//! Imports point down: `os`; the sources (`segments`, `devices`, `kubernetes`, `jobs`, `places`, `stacks`, `history`); the `snapshot` and the
//! `commands`; the `collector`, which builds the first and obeys the second; and the `server`. Slurm's `spool`
//! sends commands as the server does, through the [`Handles`].

mod collector;
mod commands;
mod config;
mod devices;
mod handles;
mod history;
pub mod hostlist;
mod jobs;
mod kubernetes;
mod os;
mod places;
mod runtime_dir;
mod segments;
pub mod server;
pub mod settings;
mod snapshot;
pub mod spool;
mod stacks;
pub mod tls;

use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use gputally_model::process_facts::ExitStatus;
use tokio::sync::watch;

use crate::commands::Command;
pub use crate::config::{Config, Mode};
pub use crate::devices::{POLLER_COMMAND, poller_main};
pub use crate::handles::Handles;
pub use crate::jobs::run_tag;
use crate::kubernetes::ApiServer;
pub use crate::kubernetes::{Kubelet, Notes, PodGroup};
pub use crate::os::kernel_keeps_exit_statuses;
pub use crate::os::sample::check_socket_counters;
pub use crate::places::{DEMANGLE_COMMAND, LOOKUP_COMMAND, demangle_main, lookup_main};
use crate::runtime_dir::RuntimeDir;
pub use crate::runtime_dir::{API_SOCKET, SHIM_SOCKET, StartError, shim_queues};
pub use crate::segments::{MpiReading, MpiThread, RankFile, unmeasured_openmp};
pub use crate::settings::Settings;
pub use crate::snapshot::Snapshot;
pub use crate::stacks::{STACKS_COMMAND, stacks_main};

/// A running collector, which needs no async runtime. Dropping it stops it and removes the sockets that it made.
pub struct Daemon {
    collector: collector::CollectorThread,
    directory: RuntimeDir,
}

impl Daemon {
    /// Claims the runtime directory, listens on `shim.sock` and starts collecting.
    pub fn start(config: Config) -> Result<Self, StartError> {
        let directory = RuntimeDir::claim(&config.runtime_dir)?;
        let listeners = directory.listen_for_segments(config.mode)?;
        let spool =
            (config.mode == Mode::Service).then(|| spool::location(&config.settings, &config.runtime_dir));
        let account = config.settings.kubernetes.service_account.as_deref();
        let api_server = account.map(ApiServer::new).transpose().map_err(StartError::ApiServer)?;
        let collector = collector::CollectorThread::start(listeners, api_server.map(Arc::new), config)
            .map_err(StartError::Collector)?;
        if let Some(directory) = spool {
            spool::follow(directory, collector.handles.clone()).map_err(StartError::Collector)?;
        }
        Ok(Self { collector, directory })
    }

    /// The newest snapshot, and those to come: one for each poll of the collector.
    /// The channel closes when the collector stops.
    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.collector.handles.snapshots.clone()
    }

    /// What a server needs of the daemon.
    pub fn handles(&self) -> &Handles {
        &self.collector.handles
    }

    /// Binds `api.sock` for the gRPC server. The listener is non-blocking.
    pub fn listen_api(&self) -> Result<UnixListener, StartError> {
        self.directory.listen(API_SOCKET)
    }

    /// Gives the collector new settings. [`Settings::adopt`] knows which of them take effect.
    pub fn reconfigure(&self, settings: Settings) {
        self.handles().commands.send(Command::Reconfigure(Box::new(settings)));
    }

    /// In private mode, names the command once it has been spawned.
    ///
    /// Only now is the limit on open files raised, so that the command does not inherit that.
    pub fn name_run(&self, pid: u32, command: &str) {
        self.collector.name_run(os::Pid(pid), command);
    }

    /// In private mode, says that the command has been told to end, so that no death from now on is a failure.
    pub fn cancel_run(&self) {
        self.handles().commands.send(Command::CancelRun);
    }

    /// In private mode, says how the command ended.
    pub fn end_run(&self, status: std::process::ExitStatus) {
        self.handles().commands.send(Command::EndRun(ExitStatus::from_wait_status(status.into_raw())));
    }

    /// Takes the registrations that wait, reads every segment once more and stops.
    ///
    /// In private mode the snapshot has the named command's job, ended, as its only one.
    pub fn finish(mut self) -> Arc<Snapshot> {
        self.collector.finish();
        self.handles().snapshot()
    }
}
