//! Reads the environment or the title of each of a job's processes once, and keeps what that says of the job.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;

use gputally_model::secrets;
use serde::{Deserialize, Serialize};

use super::device_files;
use super::gpu_list::GpuList;
use super::placement::JobKey;
use super::schedulers::{self, Scheduler};
use crate::os::{Environment, Pid, ProcessKey, Stat, user_of};

/// The most processes of one job that are read in one poll.
const MAX_READS: usize = 8;
/// A process has no environment in the middle of `exec`, and may have no title at its start.
const MAX_TRIES: u8 = 4;
const MAX_LABEL_CHARS: usize = 128;

/// The tries so far and their outcome, by process and name: `exec` changes both the environment and the name.
#[derive(Default)]
pub(super) struct EnvCache(HashMap<(ProcessKey, String), (u8, Option<JobHints>)>);

/// What processes say of their job. All but `alias` is the job's own text.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobHints {
    pub gpus: GpuList,
    /// The major and minor numbers of the devices in a container's own `/dev`.
    pub device_files: BTreeSet<(u32, u32)>,
    pub nodes: Option<u32>,
    /// Another ID of the job.
    pub alias: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub variables: Variables,
}

/// Whether the variables that a job's scheduler has set could be read. The greatest of its processes' counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Variables {
    #[default]
    NotSeen,
    Overwritten,
    Intact,
}

impl EnvCache {
    /// Gathers the hints of the job's present `members`, oldest first, and forgets all other processes.
    pub fn hints(&mut self, job: &JobKey, members: &[(Pid, Stat)]) -> JobHints {
        let (mut earlier, mut reads, mut all) =
            (std::mem::take(&mut self.0), 0..MAX_READS, JobHints::default());
        let own = schedulers::of_job(&job.name);
        for (pid, stat) in members {
            let key = (stat.key(*pid), stat.command.clone());
            let (mut tries, mut hints) = earlier.remove(&key).unwrap_or_default();
            if hints.is_none()
                && tries < MAX_TRIES
                && !schedulers::is_sandbox_command(&stat.command)
                && reads.next().is_some()
            {
                // Only a process of root's may join two IDs of a job.
                let titled = own.filter(|it| {
                    (it.has_alias_in_title)(&job.name, &stat.command) && user_of(*pid) == Some(0)
                });
                let bytes = pid.read(if titled.is_some() { "cmdline" } else { "environ" });
                tries += u8::from(!bytes.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut));
                hints = bytes.ok().filter(|bytes| !bytes.is_empty()).and_then(|bytes| match titled {
                    Some(it) => {
                        Some(JobHints { alias: Some((it.alias_in_title)(&bytes)?), ..JobHints::default() })
                    }
                    None => {
                        let found = of_process(own, *pid, Environment(&bytes));
                        // A read that blocked is no try.
                        tries -= u8::from(found.is_none());
                        found
                    }
                });
            }
            if let Some(hints) = &hints {
                all.gpus.add(hints.gpus.clone());
                all.device_files.extend(&hints.device_files);
                all.nodes = all.nodes.max(hints.nodes);
                all.variables = all.variables.max(hints.variables);
                all.alias = all.alias.take().or(hints.alias.clone());
                hints.add_labels_to(&mut all.labels);
            }
            self.0.insert(key, (tries, hints));
        }
        all
    }
}

impl JobHints {
    /// A label keeps its first value.
    pub fn add_labels_to(&self, labels: &mut BTreeMap<String, String>) {
        for (name, value) in &self.labels {
            labels.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }
}

/// What a process's environment and its `/dev` say. `own` is the scheduler that the job's ID names.
fn of_process(own: Option<&Scheduler>, pid: Pid, environment: Environment) -> Option<JobHints> {
    let has_own_dev = own.is_some_and(|it| it.has_own_dev);
    let device_files = if has_own_dev { device_files::of_container(pid)? } else { BTreeSet::new() };
    let variables = match own.and_then(|it| it.marker) {
        // A scheduler's own daemons set their titles too.
        Some(_) if environment.is_overwritten() && user_of(pid) != Some(0) => Variables::Overwritten,
        Some(marker) if environment.get(marker).is_some() => Variables::Intact,
        _ => Variables::NotSeen,
    };
    Some(JobHints { device_files, variables, ..parse(own, environment) })
}

/// The hints in the environment alone. Without an `own` scheduler, the one whose marker is set counts.
fn parse(own: Option<&Scheduler>, environment: Environment) -> JobHints {
    let is_marked = |it: &&Scheduler| it.marker.is_some_and(|name| environment.get(name).is_some());
    let scheduler = own.or_else(|| schedulers::ALL.into_iter().find(is_marked));
    let nodes = scheduler.and_then(|it| (it.nodes)(environment));
    // This one is torchrun's.
    let nodes = nodes.max(environment.number("GROUP_WORLD_SIZE"));
    let mut gpus = scheduler.map(|it| (it.gpu_list)(environment)).unwrap_or_default();
    // A run or a session may be one of several in its scheduler's job, which holds the GPUs for all.
    let is_narrowed = environment.visible_devices().is_some_and(|list| list.split(',').count() < gpus.len());
    if own.is_none() && (is_narrowed || environment.rank().1 > Some(1)) {
        gpus = GpuList::default();
    }
    let labels = scheduler.into_iter().flat_map(|it| it.labels).filter_map(|&(label, variable)| {
        let value = environment.bytes(variable).filter(|value| !value.is_empty())?;
        Some((label.to_owned(), label_value(value)))
    });
    JobHints {
        gpus,
        nodes: nodes.filter(|&nodes| nodes > 0),
        labels: labels.collect(),
        ..JobHints::default()
    }
}

/// Masks secrets. Invalid bytes and a cut-off end are marked, so that the result does not pass for another value.
fn label_value(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let text = secrets::mask(&text);
    match text.chars().nth(MAX_LABEL_CHARS) {
        Some(_) => text.chars().take(MAX_LABEL_CHARS - 1).chain(['…']).collect(),
        None => text.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_is_not_whole_shows_it() {
        let account = |value: &[u8]| {
            let environment = [b"SLURM_JOB_ID=5\0SLURM_JOB_ACCOUNT=", value].concat();
            parse(None, Environment(&environment)).labels["slurm_account"].clone()
        };
        assert_eq!(account(b"caf\xe9-lab"), "caf\u{fffd}-lab");
        assert_eq!(account(&[b'a'; 128]), "a".repeat(128));
        assert_eq!(account(&[b'a'; 129]), "a".repeat(127) + "…");
    }
}
