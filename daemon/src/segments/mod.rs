//! Segments: the two ways in, the one validation, and reading them. No byte of one is trusted.
//!
//! The socket and the sweep of `/proc` each have a thread, so that neither can hold up the collector.

mod activity;
mod admit;
mod clock;
mod closer;
mod intake;
mod mapping;
mod peer;
mod queues;
mod registry;
mod states;
mod stays;
mod sweep;
mod threads;
mod unmeasured;
mod watch;

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

pub(crate) use activity::{Entry, Ring};
pub(crate) use admit::Admitted;
#[cfg(test)]
pub(crate) use admit::admit_own;
pub(crate) use clock::{Clock, Scale, cpu_time, monotonic};
pub(crate) use mapping::Segment;
pub(crate) use queues::{BACKLOG, Listeners, Missed};
pub(crate) use registry::Registry;
pub(crate) use states::States;
pub(crate) use stays::{Host, Visits, region_name};
pub(crate) use sweep::Scope;
pub use unmeasured::unmeasured_openmp;
pub(crate) use watch::{Bell, Watch};

/// How long a look in `/proc` may take. It takes milliseconds unless a process is stuck.
const LONGEST_LOOK: Duration = Duration::from_secs(2);

fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The threads that bring segments into a [`Registry`].
pub(crate) struct Sources {
    intake: Option<JoinHandle<()>>,
    stop_intake: Arc<Bell>,
    sweep: mpsc::SyncSender<sweep::Request>,
}

impl Sources {
    pub fn start(listeners: Listeners, registry: &Arc<Registry>) -> io::Result<Self> {
        let (sweep, requests) = mpsc::sync_channel(1024);
        let stop_intake = Arc::new(Bell::new()?);
        let sweeper = sweep::Sweeper::new(Arc::clone(registry))?;
        Builder::new().name("sweep".into()).spawn(move || sweeper.run(&requests))?;
        let intake =
            intake::Intake::new(queues::Queues::new(listeners)?, Arc::clone(registry), sweep.clone());
        let stop = Arc::clone(&stop_intake);
        let intake = Builder::new().name("intake".into()).spawn(move || intake.run(&stop))?;
        Ok(Self { intake: Some(intake), stop_intake, sweep })
    }

    /// Starts looking for segments in `/proc`.
    pub fn sweep(&self, scope: Scope) {
        let _ = self.sweep.send(sweep::Request::Sweep(scope));
    }

    /// Stops, once every registration that was sent is in the registry.
    pub fn drain(mut self) {
        self.stop_intake.ring();
        let _ = self.intake.take().map(JoinHandle::join);
        self.await_sweep();
    }

    /// Waits a while for the looks in `/proc` that were asked for so far.
    pub fn await_sweep(&self) {
        let (done, wait) = mpsc::channel();
        if self.sweep.try_send(sweep::Request::Tell(done)).is_ok() {
            let _ = wait.recv_timeout(LONGEST_LOOK);
        }
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        self.stop_intake.ring();
    }
}
