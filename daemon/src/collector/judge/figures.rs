//! The evidence that a job's sums give, over a window or over all of it.

use std::collections::BTreeSet;
use std::time::Duration;

use gputally_model::report::Gap;
use gputally_model::verdict::{Coverage, DeviceUse, Evidence, Hosts, Shares};
use gputally_model::{DeviceSums, Samples};

use super::cards;
use super::idle::{Idleness, Sign};
use super::input::{Subject, Tick, who};
use crate::collector::usage::UsedDevice;

pub(super) fn sign(job: &Subject, used: &UsedDevice, sums: &DeviceSums, tick: &Tick) -> Sign {
    let (inventory, id) = (tick.poll.inventory, &used.device.id);
    let time = sums.time.filter(|_| sums.counts.is_some());
    let unseen = match inventory.gpu(id) {
        Some(_) => cards::utilization(inventory, id).ok(),
        None => (time.is_some() && !used.now.untraced).then_some(0.0),
    };
    let traced = time.map(|time| time.span.saturating_sub(time.idle())).unwrap_or_default();
    // A job that only waits for its end is taken to hold what it has used.
    Sign { unseen: unseen.filter(|_| is_held(used) || job.running.is_empty()), traced }
}

fn is_held(used: &UsedDevice) -> bool {
    used.now.in_use || used.allocated.is_some()
}

pub(super) fn reach(job: &Subject) -> Coverage {
    let view = job.view;
    let mut devices = view.sums.devices.iter().filter_map(|device| device.counts);
    let communicates = view.totals.startup.is_some() || devices.any(|counts| counts.collectives > 0);
    let unconfirmed = view.allocation.and_then(|allocation| allocation.unconfirmed.as_ref());
    let unconfirmed_devices = unconfirmed.map_or(0, |(count, _)| *count);
    let reach = Coverage {
        nodes: 1,
        total_nodes: view.nodes,
        communicates,
        unconfirmed_devices,
        ..Coverage::default()
    };
    let Some(launched) = job.members().map(|(_, view)| view.started).min() else {
        return Coverage { ranks: view.local_ranks, total_ranks: view.total_ranks, ..reach };
    };
    // The ranks of an earlier step say nothing of this one's.
    let present = job.listed.values().filter(|process| process.ended.is_none_or(|(end, _)| end >= launched));
    let ranks: BTreeSet<_> =
        present.filter(|process| super::input::counts(process)).filter_map(|process| process.rank).collect();
    let total_ranks = job.members().filter_map(|(process, _)| process.rank.1).max();
    Coverage { ranks: ranks.len().try_into().unwrap_or(u32::MAX), total_ranks, ..reach }
}

/// All but the evidence's `pause`, `reach` and samples of the hosts.
pub(super) fn evidence(job: &Subject, idleness: &[Idleness], tick: &Tick) -> Evidence {
    let (view, whole) = (job.view, job.view.ended.is_some());
    let stretch = view.timeline.window(if whole { Duration::MAX } else { tick.settings.window }, !whole);
    let sums = if whole { view.sums } else { &stretch.sums };
    let samples = if whole { view.timeline.samples() } else { &stretch.samples };
    let mut missing = None;
    if job.members().any(|(process, _)| process.is_missed()) {
        missing = Some("the daemon has restarted, and has not found all of its processes again".into());
    } else if !whole
        && !sums.elapsed.is_zero()
        && sums.elapsed < stretch.length / 2
        && job.members().next().is_none()
    {
        missing = Some("none of its measured processes is running".into());
    }
    let is_current = missing.is_none();

    let mut devices = Vec::new();
    for (index, (used, idleness)) in job.usage.devices.iter().zip(idleness).enumerate() {
        let (id, time) = (&used.device.id, sums.devices.get(index).and_then(|device| device.time));
        // A device that is held and unused has times even where no process is measured.
        let time = time.filter(|_| !sums.elapsed.is_zero());
        let held = whole || is_held(used);
        let mean = samples.get(index).and_then(Samples::utilization);
        let was_busy = mean.is_some_and(|mean| mean >= tick.settings.idle_below);
        if !held && !time.map_or(was_busy, |time| !time.busy.total().is_zero()) {
            continue;
        }
        let sampled = match cards::utilization(tick.poll.inventory, id) {
            Ok(now) if !whole => Ok(mean.unwrap_or(now)),
            Err(why) if !whole || mean.is_none() => Err(why),
            _ => mean.ok_or_else(|| format!("{id} was never sampled")),
        };
        let shares = time.as_ref().and_then(Shares::of).filter(|_| is_current);
        if shares.is_none() && missing.is_none() {
            missing = match (time, &sampled) {
                (Some(_), _) => {
                    Some(format!("most of the time on {id} is unknown, as when work stays in flight"))
                }
                (None, Err(why)) => Some(format!("{why}, and the work on it is not traced")),
                (None, Ok(_)) => None,
            };
        }
        let users = job.listed.values().filter(|process| whole || process.ended.is_none());
        let mut users =
            users.filter(|process| process.devices.iter().any(|own| own.used && own.device.id == *id));
        devices.push(DeviceUse {
            id: id.clone(),
            held,
            user: users.next().filter(|_| users.next().is_none()).map(|process| who(process)),
            shares,
            sampled: sampled.ok(),
            idle_for: idleness.idle_for(tick.now, whole, tick.settings),
        });
    }
    if devices.is_empty() && view.gaps.contains(&Gap::NoRuntime) {
        missing = Some("no process has used a runtime through the shim, or a device".into());
    }
    let straggler = stretch.straggler.and_then(|serial| job.listed.get(&serial)).map(|process| who(process));
    let hosts = Hosts { time: sums.host, mpi: sums.mpi, straggler, ..Hosts::default() };
    let window = if sums.elapsed.is_zero() { stretch.length.min(view.elapsed) } else { sums.elapsed };
    Evidence {
        window,
        hosts: if is_current { hosts } else { Hosts::default() },
        devices,
        missing,
        ..Evidence::default()
    }
}
