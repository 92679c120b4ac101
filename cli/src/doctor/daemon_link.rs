//! The doctor's connection to a daemon: the node's, or else a private one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use gputally_daemon::{API_SOCKET, Daemon, SHIM_SOCKET, Settings, server};
use gputally_proto::v1 as pb;
use tempfile::TempDir;

use crate::client::{Client, PAGE_SIZE};
use crate::{configure, inject, run};

pub struct DaemonLink {
    source: Source,
    pub timeout: Duration,
}

enum Source {
    Node(PathBuf),
    Private(Daemon, TempDir),
}

impl DaemonLink {
    pub fn of_node(runtime_dir: &Path, timeout: Duration) -> Self {
        Self { source: Source::Node(runtime_dir.to_owned()), timeout }
    }

    pub fn private(settings: Settings, timeout: Duration) -> Result<Self> {
        let dir = run::private_dir()?;
        let daemon = Daemon::start(configure::private_from(settings, dir.path()))?;
        daemon.name_run(std::process::id(), "gputally doctor");
        Ok(Self { source: Source::Private(daemon, dir), timeout })
    }

    pub fn name(&self) -> &'static str {
        match self.source {
            Source::Node(_) => "the node's daemon",
            Source::Private(..) => "a private daemon",
        }
    }

    /// `GPUTALLY_SOCKETS` for a child. For the node's daemon it is what a job would have.
    pub fn sockets(&self) -> Result<OsString> {
        match &self.source {
            Source::Node(runtime_dir) => Ok(inject::sockets(None, runtime_dir)?.1),
            Source::Private(_, dir) => Ok(dir.path().join(SHIM_SOCKET).into()),
        }
    }

    pub fn node(&self) -> Result<pb::Node> {
        match &self.source {
            Source::Private(daemon, _) => {
                Ok(server::overview(daemon.handles(), &daemon.handles().snapshot()).0)
            }
            Source::Node(runtime_dir) => self.query(runtime_dir, async |client| {
                let answer =
                    client.call(async |service| service.get_node(pb::GetNodeRequest {}).await).await?;
                answer.node.context("the daemon's answer is empty")
            }),
        }
    }

    pub fn devices(&self) -> Result<Vec<pb::Device>> {
        match &self.source {
            Source::Private(daemon, _) => {
                Ok(server::overview(daemon.handles(), &daemon.handles().snapshot()).1)
            }
            Source::Node(runtime_dir) => self.query(runtime_dir, async |client| {
                let request = pb::ListDevicesRequest { page_size: PAGE_SIZE, ..Default::default() };
                Ok(client.call(async |service| service.list_devices(request).await).await?.devices)
            }),
        }
    }

    /// The running process of this name. A PID would not do, since ours may be of another namespace.
    pub fn process(&self, name: &str) -> Result<Option<pb::Process>> {
        let all = match &self.source {
            Source::Private(daemon, _) => {
                server::report(&daemon.snapshots().borrow()).map(|job| job.processes).unwrap_or_default()
            }
            Source::Node(runtime_dir) => self.query(runtime_dir, async |client| {
                let list = client.list(async |service, page_token| {
                    let request =
                        pb::ListProcessesRequest { page_size: PAGE_SIZE, page_token, ..Default::default() };
                    Ok(service
                        .list_processes(request)
                        .await?
                        .map(|page| (page.processes, page.next_page_token)))
                });
                list.await
            })?,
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

    fn query<T>(&self, runtime_dir: &Path, call: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = async { call(&Client::connect(runtime_dir).await?).await };
        runtime.block_on(async { tokio::time::timeout(self.timeout, answer).await }).map_err(|_| {
            anyhow!(
                "{} gave no answer in {}; see whether the daemon is stopped, or run `systemctl restart gputally`",
                runtime_dir.join(API_SOCKET).display(),
                humantime::format_duration(self.timeout)
            )
        })?
    }
}
