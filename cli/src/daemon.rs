//! `gputally daemon`.

use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result, bail};
use gputally_daemon::server::{self, Operators};
use gputally_daemon::{API_SOCKET, Config, Daemon, Mode, Settings};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, info};

use crate::{arguments, print};

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: arguments::Daemon, runtime_dir: PathBuf) -> Result<()> {
    print::log_from(Level::INFO);
    let operators = arguments.operators_group.as_deref().map(Operators::with_group).transpose()?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let socket = runtime_dir.join(API_SOCKET);
    let devices = arguments.drivers.options();
    let mut settings = Settings::default();
    settings.devices.sysfs = devices.sysfs.clone();
    let state_dir = Some(runtime_dir.clone());
    let daemon = Daemon::start(Config { runtime_dir, state_dir, settings, devices, mode: Mode::Service })?;
    let mut server =
        pin!(server::serve(daemon.listen_api()?, daemon.snapshots(), operators.unwrap_or_default()));
    info!("gputally {} is serving {}", env!("CARGO_PKG_VERSION"), socket.display());

    tokio::select! {
        served = &mut server => {
            served.context("the API server failed")?;
            bail!("the collector has stopped; the log above says why");
        }
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping");
    drop(daemon);
    server.await.context("the API server failed")
}
