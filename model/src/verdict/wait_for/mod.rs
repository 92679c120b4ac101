//! The wait-for analysis: which ranks wait for which, and which can never be released.
//!
//! The analysis errs only towards release. An operation that may be matched, a rank that is out of sight and
//! a call that is not modelled all count as able to end a wait.

mod graph;
mod launch;
mod matching;

use std::collections::BTreeMap;

use self::launch::Launch;
use self::matching::{Matcher, Sink};
use super::process::{ProcessEvidence, ProcessState};

/// What the analysis finds for one process.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Standing {
    /// The process waits, and nothing can release it.
    pub is_deadlocked: bool,
    /// Some rank waits for the process, which itself waits for no rank.
    pub is_blocker: bool,
    /// The process has ended or finalised, and a deadlocked rank waits for it.
    pub is_missed: bool,
    /// The indexes of the wait and the operation that best explain why the process waits.
    pub cause: Option<(usize, u32)>,
}

/// What the analysis finds for a job.
#[derive(Debug, Default)]
pub(super) struct WaitFor {
    /// One for each process.
    pub standings: Vec<Standing>,
    /// A deadlock comes of different collectives at one number.
    pub has_mismatch: bool,
    /// Both halves of some awaited operation are posted.
    pub has_match: bool,
    /// Some rank waits, and nothing says for which.
    pub has_unknown_wait: bool,
    /// Why some wait could not be followed to its end.
    pub missing: Option<String>,
    /// Why some ranks could be at work unseen.
    pub unseen: Option<String>,
}

impl WaitFor {
    pub fn of(processes: &[ProcessEvidence]) -> Self {
        let mut found = Self { standings: vec![Standing::default(); processes.len()], ..Self::default() };
        let mut launches = BTreeMap::<_, Vec<usize>>::new();
        for (index, process) in processes.iter().enumerate() {
            match &process.mpi {
                Some(mpi) => launches.entry((mpi.launch, mpi.size)).or_default().push(index),
                None if process.state == ProcessState::InMpi => {
                    let why = process.mpi_problem.as_deref().unwrap_or("waits for something unknown");
                    found.missing.get_or_insert_with(|| format!("{} {why}", process.name));
                    found.has_unknown_wait = true;
                }
                None => {}
            }
        }
        let waits = |&index: &usize| processes[index].state == ProcessState::InMpi;
        for indexes in launches.into_values().filter(|indexes| indexes.iter().any(waits)) {
            let outcome = Launch::new(processes, &indexes).and_then(|launch| found.add(&launch));
            found.missing = outcome.err().map(str::to_owned).or(found.missing);
        }
        found
    }

    fn add(&mut self, launch: &Launch) -> Result<(), &'static str> {
        let mut matcher = Matcher::new(launch);
        let waiters: Vec<_> = (0..launch.ranks.len())
            .filter(|&rank| launch.ranks[rank].process.state == ProcessState::InMpi)
            .collect();
        for &waiter in &waiters {
            self.standings[launch.ranks[waiter].index].cause = matcher.add_waiter(waiter)?;
        }
        let Matcher { unmodelled, graph, .. } = matcher;
        let is_released = graph.released();
        let awaited = graph.reachable(waiters.iter().copied(), |_| true);
        let stuck = graph.reachable(waiters.iter().copied(), |node| !is_released[node]);
        for (node, rank) in launch.ranks.iter().enumerate() {
            let standing = &mut self.standings[rank.index];
            standing.is_deadlocked = stuck[node];
            standing.is_blocker = awaited[node] && rank.process.state != ProcessState::InMpi;
            standing.is_missed = stuck[launch.gone_node(node)];
        }
        self.has_mismatch |= stuck[Sink::Mismatch.node(launch)];
        self.has_match |= awaited[Sink::Matched.node(launch)];
        self.has_unknown_wait |= awaited[Sink::Unmodelled.node(launch)];
        let (seen, size) = (launch.ranks.len(), launch.size);
        let unseen = (seen < size as usize).then(|| format!("this covers only {seen} of its {size} ranks"));
        let missing = unmodelled.filter(|_| awaited[Sink::Unmodelled.node(launch)]);
        let missing = missing.or_else(|| unseen.clone().filter(|_| awaited[Sink::Absent.node(launch)]));
        (self.missing, self.unseen) = (self.missing.take().or(missing), self.unseen.take().or(unseen));
        Ok(())
    }
}
