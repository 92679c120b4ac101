//! A job as a scheduler would start it: a script in a directory of its own, with its output in a file.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::support::{Daemon, Value, finish, number, repo, scratch, tools, wait_for};

/// Where a job runs.
pub struct Workplace {
    directory: TempDir,
    /// For the files that Open MPI leaves behind when it is killed.
    shared_memory: TempDir,
    quiet: Duration,
}

impl Workplace {
    /// `quiet` is how long the job's quiet phases last.
    pub fn new(quiet: Duration) -> Self {
        Self { directory: scratch(), shared_memory: tempfile::tempdir_in("/dev/shm").unwrap(), quiet }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Makes `command` run here, with the variables that the corpus's programs and scripts read.
    pub fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(self.path()).env("QUIET_SECONDS", self.quiet.as_secs_f64().to_string());
        command.env("PYTHON", tools("venv/bin/python")).env("PROGRAMS", repo("tests/corpus/programs"));
        command.env("PYTHONDONTWRITEBYTECODE", "1").env("OMPI_MCA_orte_tmpdir_base", self.path());
        command.env("OMPI_MCA_btl_vader_backing_directory", self.shared_memory.path());
        command.env("OMPI_MCA_osc_sm_backing_directory", self.shared_memory.path())
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        self.enter(command.args(["-c", script, "sh"]));
        command
    }

    /// The lines of the job's output that are JSON objects: the ranks' own accounts.
    pub fn accounts(&self, key: &str) -> Vec<f64> {
        let output = self.output();
        let objects =
            output.lines().filter_map(|line| serde_json::from_str::<Value>(&line[line.find('{')?..]).ok());
        objects.filter_map(|object| object.get(key).map(number)).collect()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path().join("output.log")).unwrap_or_default()).into_owned()
    }
}

/// A job that has been started. Dropping it kills all of its processes.
pub struct BatchJob {
    pub id: String,
    child: Child,
    pub place: Workplace,
}

impl BatchJob {
    /// Registers a job on one node. Its script starts `ranks` by `"$@"`.
    pub fn register(daemon: &Daemon, id: &str, place: Workplace, script: &str, ranks: &Command) -> Self {
        let mut shell = place.shell(&format!("read -r _; {script}"));
        daemon.inject(append(&mut shell, ranks)).stdin(Stdio::piped());
        let mut job = Self::start(shell, place, |_| id.to_owned());
        let (pid, user) = (job.child.id().to_string(), rustix::process::geteuid().as_raw().to_string());
        daemon.query(&["register", id, "--user", &user, "--pid", &pid, "--nodes", "1"]);
        job.child.stdin.take();
        job
    }

    /// Starts the script under `gputally run`, which writes `report.json`. `daemon` sees the job too.
    pub fn run(daemon: &Daemon, place: Workplace, script: &str, ranks: &Command) -> Self {
        let mut run = daemon.client();
        run.args(["run", "--json", "report.json", "--config"]).arg(daemon.config_file());
        place.enter(append(run.args(["--", "sh", "-c", script, "sh"]), ranks)).stdin(Stdio::null());
        Self::start(run, place, |pid| format!("run:{pid}"))
    }

    /// Starts a command as it is. `id` names the job, given the ID of its first process.
    pub fn start(mut command: Command, place: Workplace, id: impl FnOnce(u32) -> String) -> Self {
        let output = File::options().create(true).append(true).open(place.path().join("output.log")).unwrap();
        let child =
            command.stdout(output.try_clone().unwrap()).stderr(output).process_group(0).spawn().unwrap();
        Self { id: id(child.id()), child, place }
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn await_end(&mut self) -> ExitStatus {
        wait_for("the job's script to end", || self.status())
    }

    /// The job's report, or null while the daemon does not know of it.
    pub fn report(&self, daemon: &Daemon) -> Value {
        let answer = finish(daemon.client().args(["report", &self.id, "--json"]));
        serde_json::from_str(&answer.stdout).unwrap_or_default()
    }

    /// Waits for the daemon to see the job's end.
    pub fn final_report(&self, daemon: &Daemon) -> Value {
        wait_for("the final report", || {
            Some(self.report(daemon)).filter(|job| job["state"] == "JOB_STATE_ENDED")
        })
    }

    /// Launchers give ranks process groups of their own, so this follows parents to their children.
    pub fn processes(&self) -> Vec<Pid> {
        let mut found = vec![Pid::from_child(&self.child)];
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            for thread in
                fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).into_iter().flatten().flatten()
            {
                let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
                found.extend(
                    children.split_whitespace().filter_map(|child| Pid::from_raw(child.parse().ok()?)),
                );
            }
            next += 1;
        }
        found
    }

    /// Signals each process, children first, so that a rank hears before its launcher can act.
    pub fn signal_all(&self, signal: Signal) {
        for pid in self.processes().into_iter().rev() {
            let _ = kill_process(pid, signal);
        }
    }

    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for BatchJob {
    fn drop(&mut self) {
        if self.status().is_none() {
            self.signal_all(Signal::KILL);
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("The output of {}:\n{}", self.id, self.place.output());
        }
    }
}

/// Adds the words and variables of `inner` to `outer`.
pub fn append<'a>(outer: &'a mut Command, inner: &Command) -> &'a mut Command {
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))))
}
