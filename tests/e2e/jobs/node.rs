//! A daemon with real cgroups of its own.
//!
//! The cgroups and the daemon lie inside what looks like one container. The daemon takes that for its node and
//! sees the jobs within, while other tests' daemons see only the container, which holds no device.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::devices::fake_nvml::FakeNvml;
use crate::support::{Daemon, Need, Running};

pub const V1: Need = Need::File("/sys/fs/cgroup/devices/devices.list");
pub const V2: Need = Need::File("/sys/fs/cgroup/unified/cgroup.procs");

/// The hierarchies in which a node keeps its jobs.
#[derive(Clone, Copy)]
pub enum Layout {
    V1,
    V2,
    Hybrid,
    /// Those that systemd needs on this machine.
    Systemd,
}

pub struct Node {
    pub daemon: Daemon,
    pub nvml: FakeNvml,
    /// Dropped after the daemon, which is in it.
    pub tree: Tree,
}

impl Node {
    pub fn new(layout: Layout, cards: usize) -> Self {
        Self::with(layout, FakeNvml::with_cards(cards), "")
    }

    /// `config` goes on from the section `[jobs]`.
    pub fn with(layout: Layout, nvml: FakeNvml, config: &str) -> Self {
        Self::with_variables(layout, nvml, config, &[])
    }

    pub fn with_variables(
        layout: Layout,
        nvml: FakeNvml,
        config: &str,
        variables: &[(&str, PathBuf)],
    ) -> Self {
        let tree = Tree::new(layout);
        let grace = if config.contains("end_grace") { "" } else { "end_grace = \"500ms\"" };
        let survey = if config.contains("survey_every") { "" } else { "survey_every = \"100ms\"" };
        let config = format!("[jobs]\n{survey}\n{grace}\n{config}");
        let daemon = Daemon::configured_with(&config, |command| {
            let directory = PathBuf::from(command.get_args().last().unwrap());
            nvml.script(command).arg("--nvml-library").arg(FakeNvml::library());
            command.envs(variables.iter().cloned());
            *command = tree.confine("daemon", command);
            command.stderr(fs::File::create(directory.join("log")).unwrap());
        });
        Self { daemon, nvml, tree }
    }

    /// Starts `cat` in a cgroup, as this user and with only these variables.
    pub fn start(&self, cgroup: &str, user: u32, variables: &str) -> Running {
        let mut command = as_user(user, Path::new("/bin/cat"));
        command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        started(&mut self.tree.confine(cgroup, &command))
    }

    /// Makes the driver list these processes on a card, and no others.
    pub fn list(&self, card: &str, processes: &[&Running]) {
        let entries: Vec<_> = processes.iter().map(|process| format!("{}:4096", process.pid())).collect();
        self.nvml.set(&format!("{card}.compute {}", entries.join(" ")));
    }
}

pub fn as_user(user: u32, program: &Path) -> Command {
    let mut command = Command::new("setpriv");
    command.args([format!("--reuid={user}"), format!("--regid={user}")]).arg("--clear-groups").arg(program);
    command
}

/// Starts a command that echoes, and waits until it does.
pub fn started(command: &mut Command) -> Running {
    let mut process = Running::start(command);
    process.send_line("started");
    process.read_line();
    process
}

/// One test's cgroups. Dropping it removes them.
pub struct Tree {
    /// The test's topmost directory in each hierarchy.
    tops: Vec<PathBuf>,
    name: String,
    container: String,
}

impl Tree {
    pub fn new(layout: Layout) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (pid, count) = (std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let hierarchies = match layout {
            Layout::V1 => &["freezer", "cpuacct", "devices"][..],
            Layout::V2 => &["unified"],
            Layout::Hybrid => &["unified", "freezer", "devices"],
            Layout::Systemd if Path::new("/sys/fs/cgroup/cgroup.procs").exists() => &[""],
            Layout::Systemd => &["systemd", "unified"],
        };
        let name = format!("gputally-test-{pid}-{count}");
        let tops = hierarchies.iter().map(|it| Path::new("/sys/fs/cgroup").join(it).join(&name)).collect();
        Self { tops, name, container: format!("docker/{pid:08x}{count:04x}{:052}", 0) }
    }

    /// A cgroup's path as `/proc/PID/cgroup` shows it.
    pub fn path(&self, cgroup: &str) -> String {
        format!("/{}/{}/{cgroup}", self.name, self.container)
    }

    /// Makes a cgroup, and gives its directory in each hierarchy.
    pub fn make(&self, cgroup: &str) -> Vec<PathBuf> {
        let directories: Vec<_> =
            self.tops.iter().map(|top| top.join(&self.container).join(cgroup)).collect();
        directories.iter().for_each(|directory| fs::create_dir_all(directory).unwrap());
        directories
    }

    /// Gives a user a cgroup in which to make others, as systemd does.
    pub fn delegate(&self, cgroup: &str, user: u32) {
        self.make(cgroup).iter().for_each(|directory| chown(directory, Some(user), Some(user)).unwrap());
    }

    /// Writes to a file of the devices controller.
    pub fn set_devices(&self, cgroup: &str, file: &str, rule: &str) {
        let file = self.make(cgroup).iter().map(|directory| directory.join(file)).find(|file| file.exists());
        fs::write(file.unwrap(), rule).unwrap();
    }

    pub fn move_to(&self, cgroup: &str, pid: u32) {
        self.make(cgroup).iter().for_each(|it| fs::write(it.join("cgroup.procs"), pid.to_string()).unwrap());
    }

    /// The command in a cgroup, with only the variables that it was given.
    pub fn confine(&self, cgroup: &str, command: &Command) -> Command {
        const SCRIPT: &str =
            r#"until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@""#;
        let mut confined = Command::new("/bin/sh");
        confined.args(["-c", SCRIPT, "sh"]).args(self.make(cgroup)).arg("--");
        confined.arg(command.get_program()).args(command.get_args());
        confined.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir("/");
        confined.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        confined
    }
}

impl Drop for Tree {
    /// A cgroup stays busy until the last of its killed processes has gone.
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.tops.iter().all(|top| remove(top)) {
            if Instant::now() > deadline {
                return assert!(std::thread::panicking(), "the test has left processes in {:?}", self.tops);
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }
}

fn remove(directory: &Path) -> bool {
    let Ok(entries) = fs::read_dir(directory) else { return true };
    let children: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
    children.iter().all(|child| remove(child)) && fs::remove_dir(directory).is_ok()
}
