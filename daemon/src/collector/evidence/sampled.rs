//! Samples the devices whose work is not traced, but whose processes' calls the shim sees.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use gputally_model::report;
use gputally_model::verdict::watch::{SlotSample, UseSample, UseTracker};
use gputally_model::verdict::{DeviceUse, Spin};
use gputally_model::{Additive, DeviceId, Nanos, ProcessNumber};
use serde::{Deserialize, Serialize};

use super::devices::{sees_gpu_calls, used};
use super::gpus;
use super::input::{Subject, Tick};
use super::progress::Progress;

/// So much of each copy or wait is the call's own cost, and no sign of data on the move.
const CALL_COST: Duration = Duration::from_micros(20);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SampledDevices {
    /// Each with whether a process on the device has used NCCL.
    trackers: BTreeMap<DeviceId, (UseTracker, bool)>,
    #[serde(skip)]
    hosts: HashMap<ProcessNumber, Host>,
}

/// A process's slots at the last tick, and when it last copied.
#[derive(Default)]
struct Host {
    slots: Vec<SlotSample>,
    copied: Option<Nanos>,
}

/// What one process did since the last tick.
struct HostActivity<'a> {
    view: &'a report::Process,
    waited: Duration,
    /// A thread that launches kernels stayed in one call, or only polled.
    is_held: bool,
    counts: Vec<(u64, Option<u64>)>,
}

impl SampledDevices {
    pub fn update(&mut self, job: &Subject, progress: &Progress, tick: &Tick) {
        let mut earlier = std::mem::take(&mut self.hosts);
        let untraced =
            job.members().filter(|(_, view)| sees_gpu_calls(view) && used(view).any(|(_, traced)| !traced));
        let hosts = untraced.filter_map(|(process, view)| {
            let (segment, _) = process.segment(tick.poll.clock)?;
            let host = self
                .hosts
                .entry(process.number())
                .or_insert(earlier.remove(&process.number()).unwrap_or_default());
            let (waited, is_held) = host.update(progress.slots(process.number()), tick);
            Some(HostActivity { view, waited, is_held, counts: segment.nccl_counts() })
        });
        let hosts: Vec<_> = hosts.collect();
        let mut extremes = HashMap::<u64, (u64, u64)>::new();
        for &(id, count) in hosts.iter().flat_map(|host| &host.counts) {
            let Some(count) = count else { continue };
            let (least, most) = extremes.entry(id).or_insert((count, count));
            (*least, *most) = (count.min(*least), count.max(*most));
        }
        // As with traced work, the time after the job's last process is in no share.
        let counts = !job.view.is_suspended && job.members().next().is_some();
        let elapsed = if counts { tick.elapsed } else { Duration::ZERO };
        for device in &job.usage.devices {
            let id = &device.device.id;
            let is_user = |view: &report::Process| used(view).any(|(own, _)| own == id);
            let users: Vec<_> = hosts.iter().filter(|host| is_user(host.view)).collect();
            if users.is_empty() && !self.trackers.contains_key(id) {
                continue;
            }
            let is_known = gpus::is_alone(tick.poll.inventory, id, job)
                && job.members().all(|(_, view)| !is_user(view) || sees_gpu_calls(view));
            let utilization = gpus::utilization(tick.poll.inventory, id).ok().filter(|_| is_known);
            let sample = utilization.and_then(|utilization| sample(id, utilization, &users, &extremes, tick));
            let (tracker, uses_nccl) =
                self.trackers.entry(id.clone()).or_insert_with(|| (UseTracker::new(tick.now), false));
            tracker.update(tick.now, elapsed, sample, tick.settings.window);
            *uses_nccl |= users.iter().any(|host| !host.counts.is_empty());
        }
    }

    /// Gives a device its sampled shares, if there are any.
    pub fn fill_in(&self, device: &mut DeviceUse, whole: bool) {
        if let Some((tracker, uses_nccl)) = self.trackers.get(&device.id)
            && let Some((shares, late)) = tracker.shares(whole)
        {
            (device.shares, device.is_sampled, device.late) = (Some(shares), true, uses_nccl.then_some(late));
        }
    }

    /// Frees all but the whole job's sums.
    pub fn release(&mut self) {
        self.trackers.values_mut().for_each(|(tracker, _)| tracker.release());
        self.hosts = HashMap::new();
    }
}

/// `extremes` has the least and the most collectives that this node's members of each communicator have entered.
fn sample(
    id: &DeviceId,
    utilization: f64,
    users: &[&HostActivity],
    extremes: &HashMap<u64, (u64, u64)>,
    tick: &Tick,
) -> Option<UseSample> {
    let spin = gpus::spin(tick.poll.inventory, id, tick.settings);
    // Without NCCL's counts, a rank's device that spins may be in a collective or in a kernel.
    let is_unclear =
        |host: &&HostActivity| host.is_held && host.counts.is_empty() && host.view.rank.is_some();
    if spin == Spin::Spins && users.iter().any(is_unclear) {
        return None;
    }
    let any_count = |host: &HostActivity, holds: fn(u64, (u64, u64)) -> bool| {
        host.counts
            .iter()
            .any(|(id, count)| count.zip(extremes.get(id)).is_some_and(|(own, &all)| holds(own, all)))
    };
    let waits = |host: &&HostActivity| {
        host.is_held
            && match spin {
                Spin::Spins => !host.counts.is_empty(),
                Spin::Unknown => any_count(host, |own, (least, _)| own > least),
                Spin::DoesNotSpin => false,
            }
    };
    let each_device =
        |host: &&HostActivity| host.waited / used(host.view).count().try_into().unwrap_or(1).max(1);
    Some(UseSample {
        utilization,
        is_waiting: !users.is_empty() && users.iter().all(waits),
        waited: users.iter().map(each_device).max().unwrap_or_default(),
        is_late: users.iter().any(|host| any_count(host, |own, (least, most)| own == least && own < most)),
    })
}

impl Host {
    /// Gives [`HostActivity::waited`] and [`HostActivity::is_held`].
    fn update(&mut self, slots: &[SlotSample], tick: &Tick) -> (Duration, bool) {
        let pairs = || self.slots.iter().zip(slots);
        if pairs().any(|(before, after)| after.copies != before.copies) {
            self.copied = Some(tick.now);
        }
        let waited = pairs().map(|(before, after)| {
            let calls = after.copies.minus(before.copies).plus(after.sync_calls.minus(before.sync_calls));
            let cost = CALL_COST.saturating_mul(calls.try_into().unwrap_or(u32::MAX));
            after.time_on_device.minus(before.time_on_device).minus(cost)
        });
        let waited =
            waited.max().filter(|_| self.copied.is_some_and(|at| tick.now.since(at) < tick.settings.window));
        let is_held = pairs().filter(|(_, after)| after.launches > 0).any(|(before, after)| {
            after.open.is_some() && after.open == before.open
                || after.sync_calls > before.sync_calls && after.achieved == before.achieved
        });
        self.slots = slots.to_vec();
        (waited.unwrap_or_default(), is_held)
    }
}
