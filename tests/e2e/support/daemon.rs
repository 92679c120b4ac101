//! A real `gputally daemon` in a directory of its own.

use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Running, Value, finish, gputally, items, scratch, shim, wait_for};

const CONFIG_FILE: &str = "gputally.toml";

pub struct Daemon {
    pub process: Running,
    command: Command,
    /// The ID of its first process, which names its job.
    run: u32,
    directory: tempfile::TempDir,
}

impl Daemon {
    pub fn start() -> Self {
        Self::start_with(|_| {})
    }

    /// `adjust` adds flags and variables to the daemon's command.
    pub fn start_with(adjust: impl FnOnce(&mut Command)) -> Self {
        Self::configured_with("", adjust)
    }

    /// `config` is the text of its configuration file.
    pub fn configured(config: &str) -> Self {
        Self::configured_with(config, |_| {})
    }

    pub fn configured_with(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let directory = scratch();
        let file = directory.path().join(CONFIG_FILE);
        std::fs::write(&file, config).unwrap();
        let mut command = gputally();
        command.arg("daemon").arg("--config").arg(file).arg("--runtime-dir").arg(directory.path());
        command.stderr(std::fs::File::create(directory.path().join("log")).unwrap());
        adjust(&mut command);
        let process = Running::start(&mut command);
        let daemon = Self { run: process.pid(), process, command, directory };
        daemon.await_socket();
        daemon
    }

    /// Sends the signal, and waits for the daemon's end.
    pub fn stop(&mut self, signal: rustix::process::Signal) {
        self.process.signal(signal);
        self.process.wait();
    }

    /// Starts it again after [`Self::stop`], in the same directory.
    pub fn restart(&mut self) {
        self.process = Running::start(&mut self.command);
        self.await_socket();
    }

    fn await_socket(&self) {
        wait_for("the daemon's socket", || UnixStream::connect(self.dir().join("api.sock")).ok());
    }

    /// The runtime directory.
    pub fn dir(&self) -> &Path {
        self.directory.path()
    }

    pub fn config_file(&self) -> PathBuf {
        self.dir().join(CONFIG_FILE)
    }

    pub fn pause(&self) {
        self.process.pause();
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.dir().join("log")).unwrap()
    }

    /// A copy of the binary that every user can run.
    pub fn reachable_binary(&self) -> PathBuf {
        let copy = self.dir().join("gputally");
        finish(Command::new("cp").arg(env!("CARGO_BIN_EXE_gputally")).arg(&copy)).succeeded();
        copy
    }

    /// The binary, pointed at this daemon.
    pub fn client(&self) -> Command {
        let mut command = gputally();
        command.env("GPUTALLY_RUNTIME_DIR", self.dir());
        command
    }

    /// The JSON answer to a query such as `["jobs", "--all"]`.
    #[track_caller]
    pub fn query(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&finish(self.client().args(arguments).arg("--json")).succeeded().stdout).unwrap()
    }

    /// Waits until the process is listed and `accept` holds for it. A daemon also finds the
    /// processes of other tests, so a test looks only at its own.
    #[track_caller]
    pub fn process_when(&self, pid: u32, accept: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("process {pid}"), || {
            let answer = self.query(&["ps", "--all"]);
            items(&answer["processes"]).iter().find(|found| found["pid"] == pid && accept(found)).cloned()
        })
    }

    /// A command with the shim injected and pointed at this daemon.
    pub fn injected(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.inject(&mut command);
        command
    }

    /// Injects the shim. All that is injected for one daemon is one job, apart from other tests' processes.
    pub fn inject<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(["LD_PRELOAD", "OPENCL_LAYERS", "CUDA_INJECTION64_PATH"].map(|name| (name, shim())));
        command.env("GPUTALLY_RUN", self.run.to_string()).env("NCCL_SET_THREAD_NAME", "1");
        command.env("GPUTALLY_SOCKETS", self.dir().join("shim.sock"))
    }
}
