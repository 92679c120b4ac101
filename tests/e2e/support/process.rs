//! Runs the binary and workloads.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal};

use super::Value;

/// The binary under test, blind to the caller's own gputally settings and to the node's daemon.
pub fn gputally() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gputally"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("GPUTALLY_")) {
        command.env_remove(name);
    }
    let own = Path::new(env!("CARGO_TARGET_TMPDIR"));
    command.env("XDG_DATA_HOME", own.join("data")).env("GPUTALLY_RUNTIME_DIR", "/nonexistent");
    command
}

/// The shim that the binary carries.
pub fn shim() -> PathBuf {
    env!("GPUTALLY_SHIM").into()
}

#[derive(Debug, PartialEq)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self
    }

    /// Each line of standard output that is a JSON object: a workload's own account.
    pub fn accounts(&self) -> Vec<Value> {
        let objects = self.stdout.lines().filter(|line| line.starts_with('{'));
        objects.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[track_caller]
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Runs `workload`, with its environment and directory, under `gputally run`. Gives the job's JSON too.
#[track_caller]
pub fn measure(workload: &Command) -> (Value, Finished) {
    let (job, finished) = measure_with(gputally(), workload);
    (job, finished.succeeded())
}

/// As [`measure`], with a given `gputally` command and any exit status.
#[track_caller]
pub fn measure_with(mut command: Command, workload: &Command) -> (Value, Finished) {
    let json = tempfile::NamedTempFile::new().unwrap();
    command.arg("run").arg("--json").arg(json.path()).arg("--");
    command.arg(workload.get_program()).args(workload.get_args());
    command.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(directory) = workload.get_current_dir() {
        command.current_dir(directory);
    }
    let finished = finish(&mut command);
    let job = serde_json::from_slice(&std::fs::read(json.path()).unwrap());
    (job.unwrap_or_else(|error| panic!("no report ({error}): {finished:#?}")), finished)
}

/// A process that a test talks to by lines. Its process group is killed when the test ends.
pub struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Running {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.stdout.read_line(&mut line).unwrap(), 0, "the process closed its output");
        line.trim_end().to_owned()
    }

    pub fn send_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `SIGSTOP`, and waits until every thread has stopped.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        let threads = || std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let stopped = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
        };
        super::wait_for("the process to stop", || threads().all(stopped).then_some(()));
    }

    /// Closes its input and waits for its end.
    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// For MPICH's launcher, which fails if its input ends just as its ranks do.
    pub fn wait_with_input_open(&mut self) -> ExitStatus {
        let _input = self.child.stdin.take();
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
