//! `gputally daemon`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use gputally_daemon::server;
use gputally_daemon::{API_SOCKET, Daemon, Settings};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tracing::{error, info, warn};

use crate::view::text::escaped;
use crate::{arguments, configure, print, systemd};

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: arguments::Daemon, runtime_dir: Option<PathBuf>) -> Result<()> {
    systemd::start_log();
    let (config, operators) = configure::service(&arguments, runtime_dir.clone())?;
    if arguments.check {
        server::Tcp::check(&config.settings.tcp)?;
        server::check_metrics(&config.settings.metrics)?;
        return print::answer(config.settings.to_toml().as_bytes());
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangups = signal(SignalKind::hangup())?;

    // With SIGXFSZ caught, a file size limit fails the history's write instead of killing the daemon.
    let _caught = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let (socket, settings) = (config.runtime_dir.join(API_SOCKET), config.settings.clone());
    let passed = systemd::api_socket(&socket)?;
    let tcp = server::Tcp::bind(&settings.tcp)?;
    let daemon = Daemon::start(config)?;
    let listener = passed.map_or_else(|| daemon.listen_api(), Ok)?;
    server::serve_metrics(&settings.metrics, daemon.handles().clone())?;
    server::post_pod_events(daemon.handles().clone())?;
    let identifier = server::Identifier::new(operators, &settings);
    let mut server = pin!(server::serve(listener, tcp, daemon.handles().clone(), identifier));
    info!("gputally {} is serving {}", env!("CARGO_PKG_VERSION"), socket.display());
    systemd::ready("");
    tokio::spawn(systemd::feed_watchdog(daemon.snapshots()));

    let read = move || Ok(configure::service(&arguments, runtime_dir.clone())?.0.settings);
    tokio::select! {
        served = &mut server => {
            served.context("the API server failed")?;
            bail!("the collector has stopped; the log above says why");
        }
        never = reload(&daemon, settings, hangups, Arc::new(read)) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping");
    systemd::stopping();
    drop(daemon);
    server.await.context("the API server failed")
}

type ReadSettings = Arc<dyn Fn() -> Result<Settings> + Send + Sync>;

/// Reads the settings again at each SIGHUP.
async fn reload(
    daemon: &Daemon,
    mut settings: Settings,
    mut hangups: Signal,
    read: ReadSettings,
) -> Infallible {
    loop {
        hangups.recv().await;
        match read_on_thread(Arc::clone(&read)).await {
            Ok(wanted) => {
                let applied = settings.adopt(&wanted);
                daemon.reconfigure(settings.clone());
                let changed = if applied.is_empty() { "nothing".to_owned() } else { applied.join(", ") };
                let waiting = settings.differences(&wanted).join(", ");
                let mut status = String::new();
                if !waiting.is_empty() {
                    status = format!("a restart is needed for {waiting}");
                    warn!("{status}");
                }
                info!("reloaded the configuration, and changed {changed}");
                systemd::ready(&status);
            }
            Err(cause) => {
                let status = format!("the old settings stay in force: {}", escaped(&format!("{cause:#}")));
                error!("{status}");
                systemd::ready(&status);
            }
        }
    }
}

/// Reads the settings on a thread of its own, since the file or the group database may be on a server that hangs.
async fn read_on_thread(read: ReadSettings) -> Result<Settings> {
    let (reply, answer) = oneshot::channel();
    std::thread::Builder::new().name("reload".into()).spawn(move || _ = reply.send(read()))?;
    answer.await?
}
