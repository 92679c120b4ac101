//! What a job's processes say in their variables and titles. Each is read once, on a thread that may hang.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::schedulers::{self, Scheduler};
use super::{Finding, Grant, JobKey, Life, Pid, Stat, Variables, file_later, user_of};

/// The most processes of one job that are asked in a round.
const MOST_ASKED: usize = 8;
/// A later answer is taken in a later round.
const PATIENCE: Duration = Duration::from_millis(20);
/// A process has no variables in the middle of `exec`, and a slurmstepd no title at its start.
const TRIES: u8 = 4;

/// By process and name: it has new variables after `exec`, which changes its name.
#[derive(Default)]
pub(super) struct Hearings(HashMap<(Life, String), Hearing>);

#[derive(Default)]
struct Hearing {
    tries: u8,
    awaited: Option<Receiver<Option<Vec<u8>>>>,
    heard: Option<Heard>,
}

#[derive(Default)]
struct Heard {
    grant: Grant,
    nodes: Option<u32>,
    alias: Option<String>,
}

impl Hearings {
    /// Adds what the job's present `members` have said to the finding, and forgets all others.
    pub fn hear(&mut self, job: &JobKey, members: &[(Pid, Stat)], finding: &mut Finding) {
        let (mut earlier, mut turns) = (std::mem::take(&mut self.0), 0..MOST_ASKED);
        for (pid, stat) in members {
            let key = (stat.life(*pid), stat.command.clone());
            let mut hearing = earlier.remove(&key).unwrap_or_default();
            let has_turn = || turns.next().is_some();
            // Only root's word may join two names of a job.
            let is_stepd = || {
                stat.command == "slurmstepd" && job.name.starts_with("slurm:s") && user_of(*pid) == Some(0)
            };
            if hearing.heard.is_none() && is_stepd() {
                let alias =
                    hearing.ask(*pid, "cmdline", has_turn).and_then(|it| schedulers::job_in_title(&it));
                hearing.heard = alias.map(|alias| Heard { alias: Some(alias), ..Heard::default() });
            } else if hearing.heard.is_none() {
                hearing.heard = hearing.ask(*pid, "environ", has_turn).map(|it| read(job, Variables(&it)));
            }
            if let Some(heard) = &hearing.heard {
                finding.grant.add(heard.grant.clone());
                finding.nodes = finding.nodes.max(heard.nodes);
                finding.alias = finding.alias.take().or(heard.alias.clone());
            }
            self.0.insert(key, hearing);
        }
    }
}

impl Hearing {
    fn ask(&mut self, pid: Pid, file: &'static str, has_turn: impl FnOnce() -> bool) -> Option<Vec<u8>> {
        let mut patience = Duration::ZERO;
        if self.awaited.is_none() && self.tries < TRIES && has_turn() {
            let (sender, answer) = mpsc::channel();
            file_later(pid, file, move |bytes| _ = sender.send(bytes))?;
            (self.awaited, self.tries, patience) = (Some(answer), self.tries + 1, PATIENCE);
        }
        let answer = self.awaited.as_ref()?.recv_timeout(patience);
        self.awaited.take_if(|_| answer != Err(RecvTimeoutError::Timeout));
        answer.ok()?
    }
}

fn read(job: &JobKey, variables: Variables) -> Heard {
    let is_marked = |it: &&dyn Scheduler| it.marker().is_some_and(|name| variables.get(name).is_some());
    let source = job.name.split(':').next();
    let own = schedulers::ALL.into_iter().find(|scheduler| Some(scheduler.source()) == source);
    let scheduler = own.or_else(|| schedulers::ALL.into_iter().find(is_marked));
    // The second is torchrun's.
    let nodes = scheduler.and_then(|it| it.nodes(variables)).max(variables.number("GROUP_WORLD_SIZE"));
    let mut grant = scheduler.map(|it| it.grant(variables)).unwrap_or_default();
    // A run or a session may be one of several in its scheduler's job, which holds the devices for all.
    let is_narrowed = variables.visible_devices().is_some_and(|list| list.split(',').count() < grant.len());
    if own.is_none() && (is_narrowed || variables.rank().1 > Some(1)) {
        grant = Grant::default();
    }
    Heard { grant, nodes: nodes.filter(|&nodes| nodes > 0), alias: None }
}
