//! Adds up a job's processes, and finds what its figures leave out.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use gputally_abi::codes::{Level, Status};
use gputally_model::report::{Adapter, Gap, Process, ProcessEnd, Totals};
use gputally_model::{DeviceIndex, Sums};

use super::usage::Usage;

/// The most different adapter problems that one job reports.
const MAX_ADAPTER_PROBLEMS: usize = 16;
/// More ranks than any node runs.
const MAX_RANKS: usize = 8192;
/// A running job's intervals lag by up to this.
const LAG: Duration = Duration::from_secs(2);
/// A process's last flush comes about this long before its end.
const LAST_FLUSH: Duration = Duration::from_millis(10);

/// Sums over any number of processes, in bounded memory.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ProcessTotals {
    pub totals: Totals,
    with_shim: u64,
    without_shim: u64,
    level_states: u64,
    ended_in_init: u64,
    /// Processes whose figures stop at a checkpoint.
    pub lost: u64,
    /// MPI ranks to which no launcher gave a number.
    unnumbered_ranks: u32,
    /// MPI ranks that others have spawned, and whose numbers start from 0 again.
    #[serde(default)]
    spawned_ranks: u32,
    #[serde(rename = "troubles")]
    adapter_problems: Vec<(Adapter, u64)>,
}

impl ProcessTotals {
    pub fn add(&mut self, process: &Process) {
        self.totals = self.totals.plus(&process.totals);
        let has_shim = process.level.is_some();
        let called_init = process.totals.startup.is_some();
        self.with_shim += u64::from(process.host.is_some() || called_init);
        // A rank on gloo has no segment even with the shim.
        let is_on_gloo = process.is_torch_rank && process.devices.is_empty();
        self.without_shim += u64::from(!has_shim && !is_on_gloo);
        self.lost += u64::from(has_shim && matches!(process.ended, Some((_, ProcessEnd::Unseen))));
        let uses_device = process.devices.iter().any(|device| device.used);
        self.level_states += u64::from(process.level == Some(Level::States) && uses_device);
        self.ended_in_init += u64::from(called_init && process.ended.is_some() && process.host.is_none());
        let unnumbered = process.mpi.is_some() && process.rank.is_none();
        self.unnumbered_ranks = self.unnumbered_ranks.saturating_add(unnumbered.into());
        self.spawned_ranks =
            self.spawned_ranks.saturating_add((process.is_spawned && process.rank.is_some()).into());
        let adapter_problems = process.runtimes.iter().filter(|adapter| adapter.status != Status::Active);
        adapter_problems.for_each(|adapter| self.add_adapter_problem(adapter));
    }

    /// Counts one process in which an adapter is not fully active.
    pub fn add_adapter_problem(&mut self, adapter: &Adapter) {
        if let Some((_, processes)) = self.adapter_problems.iter_mut().find(|(known, _)| known == adapter) {
            *processes += 1;
        } else if self.adapter_problems.len() < MAX_ADAPTER_PROBLEMS {
            self.adapter_problems.push((adapter.clone(), 1));
        }
    }

    /// The gaps that processes leave.
    pub fn gaps(&self, ranks: &Ranks, refused: Option<&(u64, Arc<str>)>) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if self.with_shim == 0
            && self.without_shim == 0
            && self.adapter_problems.is_empty()
            && refused.is_none()
        {
            gaps.push(Gap::NoRuntime);
        }
        let here = ranks.here(self);
        gaps.extend(
            ranks.total(self).filter(|&total| here < total).map(|total| Gap::RanksElsewhere { here, total }),
        );
        gaps.extend(
            self.adapter_problems
                .iter()
                .cloned()
                .map(|(adapter, processes)| Gap::Adapter { adapter, processes }),
        );
        let drops = self.totals.drops.iter();
        gaps.extend(drops.filter(|drop| drop.1 > 0).map(|(what, count)| Gap::Dropped { what, count }));
        gaps.extend((self.level_states > 0).then_some(Gap::LevelStates(self.level_states)));
        gaps.extend((self.without_shim > 0).then_some(Gap::WithoutShim(self.without_shim)));
        gaps.extend((self.ended_in_init > 0).then_some(Gap::EndedInInit(self.ended_in_init)));
        gaps.extend((self.lost > 0).then_some(Gap::NotFoundAgain(self.lost)));
        gaps.extend(refused.cloned().map(|(count, reason)| Gap::Refused { count, reason }));
        gaps
    }
}

/// The ranks of a job that have been seen.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ranks {
    numbers: BTreeSet<u32>,
    total: Option<u32>,
}

impl Ranks {
    pub fn add(&mut self, process: &Process, (rank, total): (Option<u32>, Option<u32>)) {
        if process.is_spawned {
            return;
        }
        self.numbers.extend(rank.filter(|_| self.numbers.len() < MAX_RANKS));
        self.total = self.total.max(total);
    }

    pub fn here(&self, process_totals: &ProcessTotals) -> u32 {
        let others = process_totals.unnumbered_ranks.saturating_add(process_totals.spawned_ranks);
        u32::try_from(self.numbers.len()).unwrap_or(u32::MAX).saturating_add(others)
    }

    pub fn total(&self, process_totals: &ProcessTotals) -> Option<u32> {
        Some(self.total?.saturating_add(process_totals.spawned_ranks))
    }
}

/// The gaps in a job's device time.
pub(super) fn device_gaps(usage: &Usage, sums: &Sums, running: bool) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (index, (used, sums)) in usage.devices.iter().zip(&sums.devices).enumerate() {
        let device = || used.device.id.clone();
        if used.was_untraced || used.now.untraced {
            gaps.push(Gap::Untraced(device()));
        }
        let Some(time) = sums.time else { continue };
        let forced = usage.ledger.was_forced(DeviceIndex(index));
        let tolerated = if running { LAG } else { LAST_FLUSH.min(time.span / 100) };
        if forced || time.incomplete > tolerated {
            gaps.push(Gap::UnknownDeviceTime { device: device(), time: time.incomplete, forced });
        }
        if !time.estimated.is_zero() {
            gaps.push(Gap::EstimatedDeviceTime { device: device(), time: time.estimated });
        }
    }
    gaps
}
