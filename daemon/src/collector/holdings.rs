//! Which devices a job holds, and what becomes of those that it leaves unused.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::{Allocation, AllocationEvidence, IdentityEvidence};
use gputally_model::{DeviceId, DeviceIndex, DeviceTime, Interval, Nanos, Samples, Sums, Work};
use serde::{Deserialize, Serialize};

use super::Round;
use super::usage::Usage;
use crate::devices::Card;
use crate::jobs::{Finding, Grant, Meaning, Pid, Stat, permitted_cards};

/// In a longer time between two looks, a process could have come and gone.
const LONGEST_BLINK: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Holdings {
    /// The character devices that its cgroup allowed when it last allowed any.
    device_files: Vec<(u32, u32)>,
    /// All that its processes' variables have named.
    variables: Grant,
    allocation: Option<Allocation>,
    /// The number of used devices that `allocation` was worked out with. `None` if there is news.
    #[serde(skip)]
    settled_with: Option<usize>,
    looked: Option<Nanos>,
    /// The time for which it held its devices before any daemon knew of it.
    #[serde(default)]
    pub missed: Duration,
}

impl Holdings {
    pub fn take(&mut self, finding: &Finding) {
        if !finding.device_files.is_empty() {
            self.device_files.clone_from(&finding.device_files);
        }
        self.variables.add(finding.grant.clone());
        self.reconsider();
    }

    pub fn reconsider(&mut self) {
        self.settled_with = None;
    }

    /// Whether a job of which only this is known holds anything.
    pub fn shows_any(finding: &Finding, round: &Round) -> bool {
        let meaning = finding.grant.meaning(round.inventory, round.settings.jobs.slurm_gpu_order, &[]);
        meaning != Meaning::default() || !permitted_cards(round.inventory, &finding.device_files).is_empty()
    }

    /// Call this between the reading of the job's processes and its ledger's update.
    pub fn update(&mut self, registered: Option<&Grant>, is_held: bool, usage: &mut Usage, round: &Round) {
        let used = usage.devices.iter().filter(|device| device.used).count();
        if round.can_resolve && self.settled_with.replace(used) != Some(used) {
            self.settle(registered, usage, round);
        }
        let now = round.clock.now();
        let since = Interval { start: self.looked.replace(now).unwrap_or(now), end: now };
        let devices = usage.devices.iter_mut().enumerate().filter(|(_, device)| device.allocated.is_some());
        for (index, device) in devices {
            let (index, card) = (DeviceIndex(index), round.inventory.card(&device.device.id));
            usage.ledger.set_unused(index, !device.used);
            if !is_held || device.now.in_use {
                continue;
            }
            let card = card.filter(|_| since.length() <= LONGEST_BLINK);
            if let Some(&share) =
                card.and_then(|card| card.utilization.fresh()).filter(|it| (0.0..=1.0).contains(*it))
            {
                let time = since.length();
                usage.ledger.sample(index, Samples { time, busy: time.mul_f64(share), ..Samples::default() });
            }
            if !device.used && !card.is_some_and(shows_its_users) {
                device.unwatched += since.length();
                usage.ledger.record(index, Work::Unknown, since);
            }
        }
    }

    fn settle(&mut self, registered: Option<&Grant>, usage: &mut Usage, round: &Round) {
        let (inventory, order) = (round.inventory, round.settings.jobs.slurm_gpu_order);
        let used: Vec<_> = usage.devices.iter().filter(|it| it.used).map(|it| it.device.id.clone()).collect();
        let permitted = permitted_cards(inventory, &self.device_files);
        let ids = |cards: &[&Card]| cards.iter().map(|card| card.id.clone()).collect::<Vec<DeviceId>>();
        // A job says itself which devices it uses, so those settle nothing that others rely on.
        let mut reserved = ids(&permitted);
        if let Some(Meaning { cards, candidates, .. }) =
            registered.map(|it| it.meaning(inventory, order, &[]))
        {
            reserved = ids(&[cards, candidates].concat());
        }
        let (evidence, meaning) = match registered {
            Some(grant) => (AllocationEvidence::Registration, grant.meaning(inventory, order, &used)),
            None if permitted.is_empty() => {
                (AllocationEvidence::Variables, self.variables.meaning(inventory, order, &used))
            }
            None => (AllocationEvidence::DeviceCgroup, Meaning { cards: permitted, ..Meaning::default() }),
        };
        // A driver that has not answered yet takes nothing away. Only a registration can say "none".
        if meaning == Meaning::default() && !registered.is_some_and(Grant::is_empty) {
            return;
        }
        for device in &mut usage.devices {
            device.allocated.take_if(|earlier| *earlier > evidence && device.used);
        }
        for card in meaning.cards {
            usage.hold(&Arc::new(card.identity(IdentityEvidence::Uuid)), evidence);
        }
        let unconfirmed =
            meaning.doubt.map(|(count, why)| (count.try_into().unwrap_or(u32::MAX), why.reason().into()));
        self.allocation = Some(Allocation { evidence, held: Duration::ZERO, unconfirmed, reserved });
    }

    /// Adds the time for which the job has held its devices to its whole `sums`.
    pub fn view(&self, lifetime: Duration, usage: &Usage, sums: &mut Sums) -> Option<Allocation> {
        let allocation = Allocation { held: lifetime.max(sums.elapsed), ..self.allocation.clone()? };
        let holds_any = usage.devices.iter().any(|device| device.allocated.is_some());
        sums.held = (holds_any && allocation.unconfirmed.is_none()).then_some(allocation.held);
        // Where nothing was measured, the job's length is its life.
        if sums.elapsed.is_zero() {
            for (device, sums) in usage.devices.iter().zip(&mut sums.devices).filter(|(it, _)| !it.used) {
                let incomplete = device.unwatched.saturating_add(self.missed).min(lifetime);
                sums.time = Some(DeviceTime { span: lifetime, incomplete, ..DeviceTime::default() });
            }
        }
        Some(allocation)
    }
}

/// Whether the driver lists the card's processes, by IDs that mean something to the daemon.
fn shows_its_users(card: &Card) -> bool {
    let mut users = card.processes.value.iter().flatten().filter(|process| !process.graphics_only);
    card.processes.fresh().is_some() && users.all(|process| Stat::of(Pid(process.pid)).is_some())
}
