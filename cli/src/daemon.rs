//! `gputally daemon`.

use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result, bail};
use gputally_daemon::server;
use gputally_daemon::{API_SOCKET, Daemon};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, info};

use crate::{arguments, configure, print};

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: arguments::Daemon, runtime_dir: Option<PathBuf>) -> Result<()> {
    print::log_from(Level::INFO);
    let (config, operators) = configure::service(&arguments, runtime_dir)?;
    if arguments.check {
        return print::answer(config.settings.to_toml().as_bytes());
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    // A limit on file size is then an error of the history, and not the end of the daemon.
    let _caught = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let socket = config.runtime_dir.join(API_SOCKET);
    let daemon = Daemon::start(config)?;
    let mut server = pin!(server::serve(daemon.listen_api()?, daemon.snapshots(), operators));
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
