//! The doctor's connection to a daemon: the node's, or else a private one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use gputally_daemon::{API_SOCKET, Daemon, SHIM_SOCKET, Settings, server};
use gputally_proto::v1 as pb;
use tempfile::TempDir;

use crate::client::Client;
use crate::{configure, inject, run};

pub struct DaemonLink {
    runtime_dir: PathBuf,
    private: Option<(Daemon, TempDir)>,
    pub timeout: Duration,
}

impl DaemonLink {
    pub fn of_node(runtime_dir: &Path, timeout: Duration) -> Self {
        Self { runtime_dir: runtime_dir.to_owned(), private: None, timeout }
    }

    pub fn private(settings: Settings, timeout: Duration) -> Result<Self> {
        let dir = run::private_dir()?;
        let daemon = Daemon::start(configure::private_from(settings, dir.path()))?;
        daemon.name_run(std::process::id(), "gputally doctor");
        Ok(Self { runtime_dir: dir.path().to_owned(), private: Some((daemon, dir)), timeout })
    }

    pub fn name(&self) -> &'static str {
        if self.private.is_some() { "a private daemon" } else { "the node's daemon" }
    }

    /// `GPUTALLY_SOCKETS` for a child. For the node's daemon it is what a job would have.
    pub fn sockets(&self) -> Result<OsString> {
        match self.private {
            None => Ok(inject::sockets(None, &self.runtime_dir)?.1),
            Some(_) => Ok(self.runtime_dir.join(SHIM_SOCKET).into()),
        }
    }

    pub fn node(&self) -> Result<pb::Node> {
        let Some((daemon, _)) = &self.private else { return self.query(Client::node) };
        Ok(server::overview(daemon.handles(), &daemon.handles().snapshot()).0)
    }

    pub fn devices(&self) -> Result<Vec<pb::Device>> {
        let Some((daemon, _)) = &self.private else { return self.query(Client::devices) };
        Ok(server::overview(daemon.handles(), &daemon.handles().snapshot()).1)
    }

    /// The running process of this name. A PID would not do, since ours may be of another namespace.
    pub fn process(&self, name: &str) -> Result<Option<pb::Process>> {
        let all = match &self.private {
            Some((daemon, _)) => server::report(&daemon.handles().snapshot()).unwrap_or_default().processes,
            None => self.query(async |client| client.processes(false, "").await)?,
        };
        Ok(all.into_iter().find(|process| process.command == name))
    }

    /// Polls until there is a value or the timeout passes.
    pub fn wait_for<T>(&self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            let found = poll()?;
            if found.is_some() || began.elapsed() > self.timeout {
                return Ok(found);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn query<T>(&self, call: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = async { call(&Client::connect(&self.runtime_dir).await?).await };
        runtime.block_on(async { tokio::time::timeout(self.timeout, answer).await }).map_err(|_| {
            anyhow!(
                "{} gave no answer in {}; see whether the daemon is stopped, or run `systemctl restart gputally`",
                self.runtime_dir.join(API_SOCKET).display(),
                humantime::format_duration(self.timeout)
            )
        })?
    }
}
