//! What a scheduler says of a job through `RegisterJob`.

use serde::{Deserialize, Serialize};

use super::cgroups::{Cgroups, is_within, joined, parts};
use super::gpu_list::{GpuList, Numbering};
use super::schedulers;
use crate::devices::Inventory;
use crate::os::{Pid, ProcessInfo, ProcessKey, Stat, descends_from};

const MAX_ID: usize = 128;
const MAX_COMMAND: usize = 1024;
/// The sources whose IDs users' own processes can bring about.
const RESERVED: [&str; 5] = ["run", "launch", "session", "sid", "systemd"];

/// A caller's description of a job, unchecked.
#[derive(Clone, Debug, Default)]
pub(crate) struct RegisterRequest {
    pub id: String,
    pub alias: Option<String>,
    pub uid: u32,
    pub command: Option<String>,
    pub pid: Option<u32>,
    pub cgroup: Option<String>,
    /// `None` if the caller does not say.
    pub devices: Option<Vec<String>>,
    pub nodes: Option<u32>,
}

/// The part of a request that decides which processes and devices are the job's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Registration {
    /// The process whose descendants are the job's.
    pub root: Option<ProcessKey>,
    pub cgroup: Option<String>,
    pub devices: Option<GpuList>,
    pub nodes: Option<u32>,
    /// The job's command is left to its processes.
    #[serde(default)]
    pub lacks_command: bool,
}

impl RegisterRequest {
    /// Checks every field. An error is a sentence for the caller.
    pub fn check(&self, cgroups: &Cgroups, inventory: &Inventory) -> Result<Registration, String> {
        std::iter::once(&self.id).chain(&self.alias).try_for_each(|id| check_id(id))?;
        if self.nodes == Some(0) {
            return Err("a job has at least one node; leave the count out if it is unknown".to_owned());
        }
        if self.command.as_ref().is_some_and(|command| command.len() > MAX_COMMAND) {
            return Err(format!("the command is longer than {MAX_COMMAND} bytes"));
        }
        let numbering = schedulers::of_job(&self.id).map_or(Numbering::Driver, |it| it.numbering);
        let gpu_list = |list| GpuList::checked(list, numbering, inventory);
        Ok(Registration {
            root: self.pid.map(root).transpose()?,
            cgroup: self.cgroup.as_deref().map(|path| cgroup(path, cgroups)).transpose()?,
            devices: self.devices.as_deref().map(gpu_list).transpose()?,
            nodes: self.nodes,
            lacks_command: self.command.is_none(),
        })
    }
}

fn check_id(id: &str) -> Result<(), String> {
    let is_plain = |part: &str, marks: &str| {
        !part.is_empty() && part.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
    };
    match id.split_once(':').filter(|_| id.len() <= MAX_ID) {
        Some((source, _)) if RESERVED.contains(&source) => Err(format!(
            "the daemon itself gives out the IDs that start with \"{source}:\"; name your scheduler"
        )),
        Some((source, name)) if is_plain(source, "-_") && is_plain(name, "-_.:+[]") => Ok(()),
        _ => Err(format!(
            "{:?} is no job ID; give the scheduler, a colon and its name for the job, such as lsf:1234, in at \
             most {MAX_ID} letters, digits and -_.:+[]",
            id.chars().take(MAX_ID).collect::<String>()
        )),
    }
}

fn root(pid: u32) -> Result<ProcessKey, String> {
    match Stat::of(Pid(pid)).filter(|stat| !stat.is_over()) {
        Some(_) if pid == 1 => {
            Err("every process descends from process 1; give the job's own first".to_owned())
        }
        Some(stat) => Ok(stat.key(Pid(pid))),
        None if Pid(pid).is_stuck() => {
            Err(format!("process {pid} is stuck in the kernel, and cannot be identified"))
        }
        None => Err(format!("there is no process {pid} in the daemon's PID namespace")),
    }
}

fn cgroup(path: &str, cgroups: &Cgroups) -> Result<String, String> {
    let directories = parts(path);
    let is_plain = !directories.is_empty()
        && !directories.iter().any(|&directory| directory == "." || directory == "..");
    if path.starts_with('/') && is_plain && cgroups.exists(path) {
        return Ok(joined(&directories));
    }
    let path: String = path.chars().take(200).collect();
    Err(format!("{path:?} is no job's cgroup; give a path below the root, as /proc/PID/cgroup shows it"))
}

impl Registration {
    /// Takes a later registration of the same job. What that leaves out stays.
    pub fn amend(&mut self, later: Self) {
        self.root = later.root.or(self.root);
        self.cgroup = later.cgroup.or(self.cgroup.take());
        self.devices = later.devices.or(self.devices.take());
        self.nodes = later.nodes.or(self.nodes);
        self.lacks_command &= later.lacks_command;
    }

    /// Whether a process is in the job of `owner`. A process's own claims count only if it is that user's.
    pub fn takes(&self, process: &ProcessInfo, owner: u32) -> bool {
        let runs_as_owner = process.uid == owner;
        let cgroups = process.cgroups.as_ref().or(process.claimed_cgroups.as_ref().filter(|_| runs_as_owner));
        let by_cgroup = self.cgroup.as_ref().zip(cgroups).is_some_and(|(own, text)| is_within(text, own));
        by_cgroup || self.root.is_some_and(|root| Self::is_under(root, process, runs_as_owner))
    }

    /// An orphan is known by its session, whose number no other process can get while that lasts.
    fn is_under(root: ProcessKey, process: &ProcessInfo, runs_as_owner: bool) -> bool {
        let leader = Stat::of(root.pid).map(|stat| stat.start_time);
        if leader.is_some_and(|start_time| start_time != root.start_time) {
            return false;
        }
        let is_alive = || ProcessKey::of(process).exists();
        let is_root = ProcessKey::of(process) == root;
        runs_as_owner && (is_root || process.process_session == root.pid.0)
            || (leader.is_some() || root.pid.is_stuck()) && is_alive() && descends_from(process.pid, root.pid)
    }
}
