//! The order in which a job's processes ended, and the exit statuses that come late.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::process_facts::ExitStatus;
use gputally_model::report::{Process, ProcessEnd};
use gputally_model::{Nanos, ProcessNumber};

use crate::os::{ExitWatch, Pid, ProcessKey};

/// How long a parent has to reap a process whose status only the reaping tells.
const REAP_TIMEOUT: Duration = Duration::from_secs(10);
/// The most processes of one job that are waited for so. Each holds a descriptor.
const MAX_UNREAPED: usize = 64;

#[derive(Default)]
pub(super) struct Exits {
    /// The end of the latest watched process that was killed, or that ended after one that was.
    latest: Option<SystemTime>,
    unreaped: Vec<(ProcessNumber, ProcessKey, ExitWatch, Nanos)>,
    /// The command of `gputally run`, and what its wait gave.
    pub command: Option<(Pid, ExitStatus)>,
}

impl Exits {
    /// Takes the watched processes in the order of their deaths. A killed process's end is only known as the time
    /// at which the daemon saw it, so those that died later are made to end later.
    pub fn order(&mut self, process: &mut Process) {
        let Some((time, cause @ (ProcessEnd::Killed | ProcessEnd::Exited))) = &mut process.ended else {
            return;
        };
        let earliest = self.latest.map(|latest| latest + Duration::from_micros(1)).filter(|it| it > time);
        *time = earliest.unwrap_or(*time);
        if earliest.is_some() || *cause == ProcessEnd::Killed {
            self.latest = Some(*time);
        }
    }

    /// Asks again for a process's status in later updates.
    pub fn await_reaping(&mut self, number: ProcessNumber, key: ProcessKey, watch: ExitWatch, now: Nanos) {
        if matches!(watch, ExitWatch::Pidfd(_)) && self.unreaped.len() < MAX_UNREAPED {
            self.unreaped.push((number, key, watch, now));
        }
    }

    /// Gives the listed processes the statuses that have come, and says whether there were any.
    pub fn fill_in(&mut self, listed: &mut BTreeMap<ProcessNumber, Arc<Process>>, now: Nanos) -> bool {
        let mut found = Vec::new();
        self.unreaped.retain(|(number, key, watch, since)| {
            let is_unreaped = key.exists();
            let status = watch.exit_status(*key);
            found.extend(status.map(|status| (*number, status)));
            status.is_none() && now.since(*since) < REAP_TIMEOUT && is_unreaped
        });
        if let Some((pid, status)) = self.command {
            let has_died =
                |it: &Process| matches!(it.ended, Some((_, ProcessEnd::Killed | ProcessEnd::Exited)));
            let command = listed.iter().rfind(|(_, process)| process.pid == pid.0 && has_died(process));
            found.extend(command.map(|(&number, _)| (number, status)));
        }
        let mut any = false;
        for (number, status) in found {
            let is_new = |it: &&mut Arc<Process>| {
                it.exit != Some(status) && !matches!(it.exit, Some(ExitStatus::Aborted(_)))
            };
            if let Some(process) = listed.get_mut(&number).filter(is_new) {
                (Arc::make_mut(process).exit, any) = (Some(status), true);
            }
        }
        any
    }
}
