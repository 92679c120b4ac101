//! The ranks that stay in one MPI call while others make progress. They may be in a deadlock of their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use gputally_model::verdict::{ProcessEvidence, ProcessState};
use gputally_model::{Nanos, ProcessNumber, mpi_state};

use super::input::{Subject, Tick, ranked_name_of};
use super::member::{Member, Rank, thread_wait};

/// Where no other thread may call MPI, a rank's record cannot change during a call. So the ranks are read
/// only when the set of long calls has changed, and the readings hold together while each call stays open.
#[derive(Default)]
pub(super) struct BlockedRanks {
    /// The tick at which each one's call began, and its reading if that is of use.
    ranks: BTreeMap<ProcessNumber, (u64, Option<Rank>)>,
    read: Nanos,
}

impl BlockedRanks {
    /// `may_read` says whether the budget for sampling allows a reading.
    pub fn evidence(
        &mut self,
        job: &Subject,
        members: &BTreeMap<ProcessNumber, Member>,
        may_read: bool,
        tick: &Tick,
    ) -> Vec<ProcessEvidence> {
        let blocked = job.members().filter_map(|(process, view)| {
            let slot = members.get(&process.number())?.mpi_call()?;
            let age = tick.now.since(slot.open_since);
            (age >= 2 * tick.sample_period()).then_some((process, view, slot.open?.1, age))
        });
        let blocked: Vec<_> = blocked.collect();
        let known = |number, began| self.ranks.get(&number).filter(|(then, _)| *then == began);
        let each = blocked.iter().filter_map(|&(process, view, began, age)| {
            let rank = known(process.number(), began)?.1.as_ref()?;
            Some(ProcessEvidence {
                state_for: age,
                waits: rank.threads.iter().map(|thread| thread_wait(thread, false, process, tick)).collect(),
                mpi: Some(Arc::clone(&rank.state)),
                ..ProcessEvidence::new(ranked_name_of(view, Some(rank.state.rank)), ProcessState::InMpi)
            })
        });
        let evidence = each.collect();
        let has_new = blocked.iter().any(|&(process, _, began, _)| known(process.number(), began).is_none());
        if blocked.is_empty() || has_new && may_read && tick.now.since(self.read) >= tick.sample_period() {
            let readings = blocked.iter().map(|&(process, view, began, _)| {
                let rank = Rank::read(process, view, tick).and_then(Result::ok);
                (process.number(), (began, rank.filter(|rank| !rank.state.thread_multiple)))
            });
            self.ranks = readings.collect();
            self.read = if has_new { tick.now } else { self.read };
            let ranks = self.ranks.values_mut().filter_map(|(_, rank)| rank.as_mut());
            mpi_state::prune(&mut ranks.map(|rank| Arc::make_mut(&mut rank.state)).collect::<Vec<_>>());
        }
        evidence
    }
}
