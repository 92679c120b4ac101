//! All that other threads hold of a running daemon.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::sync::watch;

use crate::commands::{Command, CommandTx};
use crate::devices::Drivers;
use crate::history::History;
use crate::kubernetes::ApiServer;
use crate::os::monotonic;
use crate::places::Demangler;
use crate::snapshot::Snapshot;

const THREADS_TIMEOUT: Duration = Duration::from_millis(500);

/// The snapshots, and the ways to ask or tell the daemon something.
#[derive(Clone)]
pub struct Handles {
    pub(crate) snapshots: watch::Receiver<Arc<Snapshot>>,
    /// Holds ended jobs and earlier events, unless none are kept.
    pub(crate) history: Option<History>,
    /// Only a daemon in a pod has one.
    pub(crate) api_server: Option<Arc<ApiServer>>,
    pub(crate) commands: CommandTx,
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) refusals: Arc<ApiRefusals>,
    pub(crate) demangler: Arc<tokio::sync::Mutex<Demangler>>,
    /// Closes when the collector stops. Waiting for that on the snapshots would wake a thread for each.
    pub(crate) alive: watch::Receiver<()>,
}

impl Handles {
    /// The newest snapshot.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    /// A snapshot with fresh states of threads, or the newest if the collector is slow to give one.
    pub(crate) async fn snapshot_with_threads(&self) -> Arc<Snapshot> {
        let (asked, mut snapshots) = (monotonic(), self.snapshots.clone());
        if !self.snapshot().has_fresh_threads(asked) {
            self.commands.send(Command::ReadThreads);
            let fresh = async { snapshots.wait_for(|it| it.has_fresh_threads(asked)).await.is_ok() };
            let _ = tokio::time::timeout(THREADS_TIMEOUT, fresh).await;
        }
        self.snapshot()
    }

    /// Waits until the collector stops.
    pub(crate) async fn stopped(&self) {
        let _ = self.alive.clone().changed().await;
    }
}

/// How often each of the API's limits has been met.
#[derive(Debug, Default)]
pub(crate) struct ApiRefusals {
    pub connections: AtomicU64,
    pub watchers: AtomicU64,
    pub requests: AtomicU64,
    pub calls: AtomicU64,
    pub unread_bytes: AtomicU64,
}
