//! All that other threads hold of a running daemon.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::sync::watch;

use crate::commands::CommandTx;
use crate::devices::Drivers;
use crate::history::History;
use crate::kubernetes::ApiServer;
use crate::places::Demangler;
use crate::snapshot::Snapshot;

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
}
