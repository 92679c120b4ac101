//! Starts and stops the threads that find segments.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use super::intake::Intake;
use super::queues::{Listeners, Queues};
use super::registry::Registry;
use super::sweep::{self, SweepScope};
use crate::os::Waker;

/// How long to wait for the sweep of `/proc`, which takes milliseconds unless a process is stuck.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);

/// The threads that bring segments into a [`Registry`].
pub(crate) struct Sources {
    intake: Option<JoinHandle<()>>,
    stop_intake: Arc<Waker>,
    sweep: mpsc::SyncSender<sweep::Request>,
}

impl Sources {
    pub fn start(listeners: Listeners, registry: &Arc<Registry>) -> io::Result<Self> {
        let (sweep, requests) = mpsc::sync_channel(1024);
        let stop_intake = Arc::new(Waker::new()?);
        let mut sweeper = sweep::Sweeper::new(Arc::clone(registry))?;
        Builder::new().name("sweep".into()).spawn(move || sweeper.run(&requests))?;
        let intake = Intake::new(Queues::new(listeners)?, Arc::clone(registry), sweep.clone());
        let stop = Arc::clone(&stop_intake);
        let intake = Builder::new().name("intake".into()).spawn(move || intake.run(&stop))?;
        Ok(Self { intake: Some(intake), stop_intake, sweep })
    }

    /// Starts looking for segments in `/proc`.
    pub fn sweep(&self, scope: SweepScope) {
        let _ = self.sweep.send(sweep::Request::Sweep(scope));
    }

    /// Stops, once every registration that was sent is in the registry.
    pub fn drain(mut self) {
        self.stop_intake.wake();
        let _ = self.intake.take().map(JoinHandle::join);
        self.await_sweep();
    }

    /// Waits a while for the sweeps that were asked for so far.
    pub fn await_sweep(&self) {
        let (done, wait) = mpsc::channel();
        if self.sweep.try_send(sweep::Request::Tell(done)).is_ok() {
            let _ = wait.recv_timeout(SWEEP_TIMEOUT);
        }
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        self.stop_intake.wake();
    }
}
