//! The ranks that have ended, as far as a verdict needs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use gputally_model::Nanos;
use gputally_model::mpi_state::MpiState;
use gputally_model::nccl_state::{self, NcclCommunicator};
use gputally_model::process_facts::ExitStatus;
use gputally_model::report::{self, ProcessEnd};
use gputally_model::verdict::{DeathCause, FirstDeath, ProcessEvidence, ProcessState};
use serde::{Deserialize, Serialize};

use super::input::{Subject, Tick, ranked_name_of};
use crate::segments::Segment;

/// The most ended ranks that are remembered.
const MAX_RANKS: usize = 1024;

/// What a process that has ended had told its peers.
#[derive(Default)]
pub(super) struct Posted {
    mpi: Option<MpiState>,
    nccl: Vec<NcclCommunicator>,
}

impl Posted {
    pub fn read(segment: &Segment, view: &report::Process) -> Self {
        let mpi = view.totals.startup.and_then(|_| segment.mpi().ok()).map(|reading| reading.state);
        let mut nccl = segment.nccl(u64::MAX);
        nccl.iter_mut().for_each(|communicator| nccl_state::prune(std::iter::once(communicator)));
        Self { mpi, nccl }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Deaths {
    /// The first abnormal end since the job last went on, and when it was seen.
    first: Option<(FirstDeath, Nanos)>,
    /// The first rank to exit with status 0 but without `MPI_Finalize`.
    #[serde(default)]
    left_early: Option<FirstDeath>,
    /// How many abnormal ends there were, and how many of them were kills.
    #[serde(default)]
    counts: (u32, u32),
    /// When the latest abnormal end was seen.
    pub latest: Option<Nanos>,
    /// The ranks of the latest launch that have ended, and when each was seen to.
    ranks: BTreeMap<u32, (ProcessEvidence, Nanos)>,
}

impl Deaths {
    /// Takes note of a process's end, and says whether that was a normal one.
    pub fn note(
        &mut self,
        view: &report::Process,
        Posted { mpi, nccl }: Posted,
        was_signalled: Option<bool>,
        now: Nanos,
    ) -> bool {
        let Some((at, end)) = view.ended else { return false };
        let status = view.exit.or((end != ProcessEnd::Killed).then_some(ExitStatus::Code(0)));
        let name = ranked_name_of(view, mpi.as_ref().map(|mpi| mpi.rank));
        if let Some(rank) = name.rank.filter(|_| self.ranks.len() < MAX_RANKS) {
            let mpi = mpi.map(|mpi| Arc::new(mpi.after_end()));
            let ended = ProcessEvidence::new(name, ProcessState::Ended(view.exit));
            self.ranks.insert(rank, (ProcessEvidence { mpi, nccl, ..ended }, now));
        }
        let death =
            |cause| FirstDeath { process: name, status, at, cause, last_call: view.last_call.clone() };
        let Some(cause) = DeathCause::of(status, was_signalled) else {
            // A rank that leaves without `MPI_Finalize` has given up, as from a signal's handler.
            let is_normal = end != ProcessEnd::Outlived
                && (view.totals.startup.is_none() || view.totals.shutdown.is_some());
            self.latest = self.latest.max((!is_normal).then_some(now));
            if !is_normal && end == ProcessEnd::Exited && was_signalled != Some(true) {
                let cause = if was_signalled.is_some() { DeathCause::Failure } else { DeathCause::Unclear };
                let death = death(cause);
                match &mut self.first {
                    Some((first, _)) if death.explains(first) => *first = death,
                    _ => _ = self.left_early.get_or_insert(death),
                }
            }
            return is_normal;
        };
        let death = death(cause);
        self.counts = (self.counts.0.saturating_add(1), self.counts.1.saturating_add(death.is_kill().into()));
        self.first = Some(match self.first.take() {
            Some((mut first, seen)) => {
                first.note_rival(&death, view.totals.cpu);
                (first.merge(death), seen)
            }
            None => (self.left_early.take().filter(|it| it.explains(&death)).unwrap_or(death), now),
        });
        self.latest = Some(now);
        false
    }

    /// Forgets the deaths that the job has got over, by starting anew or by making `progress` well after them.
    pub fn update(&mut self, job: &Subject, progress: Nanos, tick: &Tick) {
        let has_ranks = job.has_ranks();
        let is_restart = job.members().any(|(process, view)| match view.rank {
            Some(rank) => self
                .ranks
                .get(&rank)
                .is_some_and(|(ended, seen)| ended.name.pid != view.pid && process.started > *seen),
            None => !has_ranks && self.latest.is_some_and(|seen| process.started > seen),
        });
        if is_restart {
            *self = Self::default();
        }
        if let (Some((first, _)), Some(status)) = (&mut self.first, job.view.command_status)
            && first.is_kill()
            && matches!(self.counts, (all @ 2.., kills) if all == kills)
        {
            first.note_launcher(status);
        }
        let grace = tick.settings.thresholds().diagnose_after();
        self.first.take_if(|_| self.latest.is_some_and(|seen| progress.since(seen) > grace));
    }

    pub fn cancel(&mut self) {
        self.first.iter_mut().for_each(|(death, _)| death.cause = DeathCause::Cancellation);
    }

    pub fn is_cancelled(&self) -> bool {
        self.first.as_ref().is_some_and(|(death, _)| death.cause == DeathCause::Cancellation)
    }

    /// Processes without ranks may be independent of each other, so one's death counts only once none is left.
    pub fn first(&self, is_any_running: bool) -> Option<FirstDeath> {
        let (death, _) = self.first.as_ref()?;
        (death.process.rank.is_some() || !is_any_running).then(|| death.clone())
    }

    /// The first rank to die, if its watchdog may have ended it.
    pub fn timed_out_rank(&self) -> Option<&ProcessEvidence> {
        let (death, _) = self.first.as_ref().filter(|(death, _)| death.may_be_timeout())?;
        Some(&self.ranks.get(&death.process.rank?)?.0)
    }

    /// The ended ranks that others may wait for. On another node, nobody waits for one that has finalised.
    pub fn ranks(&self, is_any_running: bool) -> impl Iterator<Item = ProcessEvidence> {
        let all = self.ranks.values().map(|(rank, _)| rank);
        let is_awaited = move |rank: &&ProcessEvidence| {
            !rank.nccl.is_empty() || rank.mpi.as_ref().is_some_and(|mpi| is_any_running || !mpi.finalized)
        };
        all.filter(is_awaited).cloned()
    }
}
