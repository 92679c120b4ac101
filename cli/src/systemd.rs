//! The journal, socket activation, notifications and the watchdog. Each is off without systemd's environment variables.

use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;
use sd_notify::NotifyState;
use tokio::sync::watch::Receiver;
use tracing::level_filters::LevelFilter;
use tracing::{Level, warn};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::print;

/// Logs to the journal, with priorities, if standard error leads there. Else to standard error.
pub fn start_log() {
    let Some(Ok(journal)) = stderr_is_journal().then(tracing_journald::layer) else {
        return print::log_from(Level::INFO);
    };
    let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
    let journal = journal.with_priority_mappings(priorities);
    tracing_subscriber::registry().with(LevelFilter::INFO).with(journal).init();
}

/// `JOURNAL_STREAM` must name standard error: a service's children inherit it even if they redirect their output.
fn stderr_is_journal() -> bool {
    let (named, own) = (std::env::var("JOURNAL_STREAM"), rustix::fs::fstat(std::io::stderr()));
    matches!((named, own), (Ok(named), Ok(own)) if named == format!("{}:{}", own.st_dev, own.st_ino))
}

/// The socket that systemd listens on for us, which must be `path`. Call this before any thread is started.
pub fn api_socket(path: &Path) -> Result<Option<UnixListener>> {
    let mut passed = ListenFd::from_env();
    let count = passed.len();
    ensure!(count <= 1, "systemd passed {count} sockets; leave only {} in the socket unit", path.display());
    let Some(listener) = passed.take_unix_listener(0).context("cannot use the socket that systemd passed")?
    else {
        return Ok(None);
    };
    let address = listener.local_addr()?;
    let bound = address.as_pathname().unwrap_or(Path::new("a socket without a path"));
    ensure!(
        bound.canonicalize().is_ok_and(|bound| path.canonicalize().is_ok_and(|path| path == bound)),
        "systemd listens on {}, but clients will look for {}; make ListenStream and runtime_dir agree",
        bound.display(),
        path.display()
    );
    listener.set_nonblocking(true)?;
    Ok(Some(listener))
}

/// `status` is the line that `systemctl status` shows.
pub fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(&status.replace('\n', " "))]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("")]);
}

/// Feeds the watchdog only on a new snapshot, so that systemd restarts the daemon if the collector or the server's thread is stuck.
pub async fn feed_watchdog<T>(mut snapshots: Receiver<T>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    while snapshots.changed().await.is_ok() {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 4).await;
    }
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!("cannot reach systemd at $NOTIFY_SOCKET: {error}");
    }
}
