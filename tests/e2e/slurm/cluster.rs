//! A real Slurm whose nodes each have four made-up GPUs, and namespaces and cgroups of their own.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{NOBODY, install};
use crate::devices::fake_nvml::FakeNvml;
use crate::jobs::node::{Layout, Tree};
use crate::support::{Finished, Running, Value, finish, repo, scratch, wait_for};

const AS_DAEMON: &str = "setpriv --reuid=daemon --regid=daemon --clear-groups \
    --inh-caps=+sys_ptrace,+dac_read_search --ambient-caps=+sys_ptrace,+dac_read_search";

const NODES: [(&str, &str); 2] = [("n1", "127.0.0.1"), ("n2", "127.0.0.2")];

pub struct Cluster {
    daemons: Vec<Running>,
    /// When one of these processes ends, so does every process of its node.
    nodes: Vec<Running>,
    nvml: FakeNvml,
    tree: Tree,
    directory: tempfile::TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        Self::with_nodes(1, "")
    }

    /// `settings` add to each daemon's configuration.
    pub fn with_nodes(count: usize, settings: &str) -> Self {
        let (directory, tree) = (scratch(), Tree::new(Layout::V1));
        let root = directory.path().join("root");
        install(&root);
        let put = |path: &str, bytes: &[u8]| {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), bytes).unwrap();
        };
        put("etc/slurm/slurm.conf", &fs::read(repo("tests/fixtures/slurm.conf")).unwrap());
        let lines = |line: fn(&(&str, &str)) -> String| NODES[..count].iter().map(line).collect::<String>();
        put(
            "etc/slurm/nodes.conf",
            lines(|(name, address)| format!("NodeName={name} NodeAddr={address}\n")).as_bytes(),
        );
        put(
            "etc/hosts",
            (lines(|(name, address)| format!("{address} {name}\n")) + "127.0.0.1 localhost\n").as_bytes(),
        );
        put("etc/slurm/gputally.conf", &fs::read(repo("deploy/slurm/slurm.conf")).unwrap());
        put("etc/slurm/gres.conf", b"Name=gpu File=/run/gpu[0-3]\n");
        put("etc/slurm/cgroup.conf", b"CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n");
        let config = format!(
            "state_dir = '/run/state'\ndevices.nvml_library = '/usr/lib/nvml.so'\njobs.slurm_gpu_order = 'pci'\n\
             jobs.end_grace = '200ms'\njobs.survey_every = '100ms'\nslurm.report_dir = '{}/reports'\n{settings}",
            directory.path().display()
        );
        put("etc/gputally/gputally.toml", config.as_bytes());
        put("usr/lib/nvml.so", &fs::read(FakeNvml::library()).unwrap());
        fs::create_dir_all(root.join("usr/bin")).unwrap();
        finish(Command::new("cp").arg(env!("CARGO_BIN_EXE_gputally")).arg(root.join("usr/bin"))).succeeded();
        fs::create_dir(directory.path().join("work")).unwrap();
        std::os::unix::fs::chown(directory.path().join("work"), Some(NOBODY), None).unwrap();

        let (daemons, nodes) = Default::default();
        let mut cluster = Self { daemons, nodes, nvml: FakeNvml::with_cards(4), tree, directory };
        for (name, _) in &NODES[..count] {
            let mut command = Command::new("env");
            match cluster.nodes.first() {
                Some(first) => command.args([
                    "nsenter",
                    "--net",
                    "--target",
                    &child_of(first.pid()).to_string(),
                    "unshare",
                ]),
                None => command.args(["unshare", "--net"]),
            };
            command.args("--mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc".split(' '));
            command.arg(repo("tests/workloads/slurm_node.sh")).arg(cluster.directory.path()).arg(name);
            let mut node = Running::start(&mut cluster.tree.confine(name, &command));
            node.read_line();
            cluster.nodes.push(node);
        }
        cluster.wait_until_idle();
        cluster
    }

    /// A shell command on the first node, as root.
    fn shell(&self, script: &str) -> Command {
        self.shell_on(0, script)
    }

    fn shell_on(&self, node: usize, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg("--all").arg("--target").arg(child_of(self.nodes[node].pid()).to_string());
        command.args(["sh", "-c", &format!("cd {} && {script}", self.work().display())]);
        self.tree.confine(NODES[node].0, &command)
    }

    pub fn as_root(&self, script: &str) -> Finished {
        finish(&mut self.shell(script))
    }

    /// A command of an ordinary user's.
    pub fn user(&self, command: &str) -> Command {
        self.shell(&format!(
            "exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups env HOME=$PWD {command}"
        ))
    }

    /// Gives the job's number.
    pub fn submit(&self, options: &str, script: &str) -> String {
        fs::write(self.work().join("job.sh"), format!("#!/bin/sh -e\n{script}\n")).unwrap();
        let command = format!("sbatch --parsable --output=%j.out --error=%j.err {options} job.sh");
        finish(&mut self.user(&command)).succeeded().stdout.trim().to_owned()
    }

    /// The user's directory.
    pub fn work(&self) -> PathBuf {
        self.directory.path().join("work")
    }

    /// What the job has written to `out` or `err`.
    pub fn output(&self, job: &str, stream: &str) -> String {
        fs::read_to_string(self.work().join(format!("{job}.{stream}"))).unwrap_or_default()
    }

    /// Waits for the job's end, and gives Slurm's word for it.
    pub fn outcome(&self, job: &str) -> String {
        wait_for(&format!("the end of job {job}"), || {
            let state =
                self.as_root(&format!("sleep 0.2; squeue -h -t all -j {job} -o %T")).stdout.trim().to_owned();
            (!state.is_empty() && !state.ends_with("ING")).then_some(state)
        })
    }

    /// A node that is drained never is.
    pub fn wait_until_idle(&self) {
        let state = || self.as_root("sleep 0.2; timeout 5 sinfo -h -o %t").stdout;
        wait_for("the node to be idle", || (state() == "idle\n").then_some(()));
    }

    pub fn report_file(&self, job: &str) -> PathBuf {
        self.directory.path().join("reports").join(job).join("n1.json")
    }

    /// Waits until the daemon has the job, and `accept` holds for it.
    pub fn job_when(&self, job: &str, accept: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("job {job}"), || {
            let answer = finish(&mut self.user(&format!("gputally report slurm:{job} --json")));
            serde_json::from_str(&answer.stdout).ok().filter(&accept)
        })
    }

    /// Starts the daemon of the first node that has none, as its own user and with the rights that the unit gives it.
    pub fn start_daemon(&mut self) {
        let node = self.daemons.len();
        let mut command = self.shell_on(node, &format!("exec {AS_DAEMON} gputally daemon"));
        self.nvml.script(&mut command).env_remove("FAKE_NVML_CALLS").env_remove("FAKE_NVML_STARTS");
        command.stderr(fs::File::create(self.daemon_log(node)).unwrap());
        self.daemons.push(Running::start(&mut command));
        let gpus = || finish(&mut self.shell_on(node, "gputally gpus")).stdout;
        wait_for("the daemon", || gpus().contains("Fake T4").then_some(()));
    }

    pub fn daemon_log(&self, node: usize) -> PathBuf {
        self.directory.path().join(format!("daemon-{node}.log"))
    }

    /// Moves the calling thread, and so the processes that it starts, into the nodes' network.
    pub fn join_network(&self) {
        let network = fs::File::open(format!("/proc/{}/ns/net", child_of(self.nodes[0].pid()))).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// Stops the daemon that was started last.
    pub fn stop_daemon(&mut self) {
        let mut daemon = self.daemons.pop().unwrap();
        let pid = Pid::from_raw(child_of(daemon.pid()).cast_signed()).unwrap();
        rustix::process::kill_process(pid, Signal::TERM).unwrap();
        daemon.wait();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self
                .as_root("tail -n 30 ../*.log ./*.out ./*.err /run/gputally-slurm/*; squeue -t all; sinfo");
            eprintln!("{}", logs.stdout);
        }
    }
}

/// The process that `unshare` or `nsenter` has started in the namespaces.
fn child_of(pid: u32) -> u32 {
    let children = Path::new("/proc").join(format!("{pid}/task/{pid}/children"));
    wait_for("a child", || fs::read_to_string(&children).ok()?.trim().parse().ok())
}
