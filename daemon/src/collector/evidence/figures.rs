//! The evidence that a job's sums give, over a window or over all of it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use gputally_abi::codes::State;
use gputally_model::process_facts::CpuUse;
use gputally_model::report::Gap;
use gputally_model::verdict::watch::{IdleSample, IdleTracker, Series};
use gputally_model::verdict::{Coverage, DeviceUse, Evidence, Hosts, Shares, too_little};
use gputally_model::{Additive, DeviceSums, Samples};

use super::gpus;
use super::input::{Subject, Tick, commands, is_member, name_of};
use super::sampled::SampledDevices;
use crate::collector::usage::UsedDevice;

pub(super) fn idle_sample(job: &Subject, used: &UsedDevice, sums: &DeviceSums, tick: &Tick) -> IdleSample {
    let (inventory, id) = (tick.poll.inventory, &used.device.id);
    let time = sums.time.filter(|_| sums.counts.is_some());
    let unseen = match inventory.gpu(id) {
        Some(_) => gpus::utilization(inventory, id).ok(),
        None => (time.is_some() && !used.now.untraced).then_some(0.0),
    };
    let traced = time.map(|time| time.span.saturating_sub(time.idle())).unwrap_or_default();
    // A job that only waits for its end is taken to hold what it has used.
    let counts = (is_held(used) || job.running.is_empty()) && !job.view.is_suspended;
    // Where the work is not traced, a launch or a copy by a process on the device stands for its completion.
    let users = job
        .listed
        .values()
        .filter(|it| it.devices.iter().any(|own| own.used && own.counts.is_none() && own.device.id == *id));
    let given = users
        .flat_map(|it| [State::GpuLaunch, State::GpuCopy].map(|state| it.totals.calls.0[state as usize]));
    IdleSample {
        unseen: unseen.filter(|_| counts),
        traced,
        completed: given.fold(commands(sums), Additive::plus),
    }
}

/// The job's use of CPUs over the window, or over all of it once it has ended.
pub(super) fn cpu_use(series: &mut Option<[Series; 2]>, job: &Subject, tick: &Tick) -> CpuUse {
    let CpuUse { covered, running, queued } = job.view.totals.cpu;
    let series = series.get_or_insert_with(|| [(); 2].map(|()| Series::new(tick.now, Default::default())));
    // The account grows only when it is sampled, so a window of it ends at its latest sample.
    if series[0].sums()[0] != covered {
        series[0].push(tick.now, [covered, running], tick.settings.window);
        series[1].push(tick.now, [covered, queued], tick.settings.window);
    }
    let [[covered, running], [_, queued]] = series.each_ref().map(|it| it.growth(job.view.ended.is_some()).1);
    CpuUse { covered, running, queued }
}

fn is_held(used: &UsedDevice) -> bool {
    used.now.in_use || used.allocated.is_some()
}

pub(super) fn coverage(job: &Subject) -> Coverage {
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
        present.filter(|process| is_member(process)).filter_map(|process| process.rank).collect();
    let total_ranks = job.members().filter_map(|(process, _)| process.rank.1).max();
    Coverage { ranks: ranks.len().try_into().unwrap_or(u32::MAX), total_ranks, ..reach }
}

/// The evidence's window, its devices and its hosts' time.
pub(super) fn evidence(
    job: &Subject,
    idleness: &[IdleTracker],
    untraced: &SampledDevices,
    tick: &Tick,
) -> Evidence {
    let (view, whole) = (job.view, job.view.ended.is_some());
    let recent = view.timeline.window(if whole { Duration::MAX } else { tick.settings.window }, !whole);
    let sums = if whole { view.sums } else { &recent.sums };
    let samples = if whole { view.timeline.samples() } else { &recent.samples };
    let lifetime =
        |end: SystemTime| end.duration_since(view.started).unwrap_or_default().minus(view.suspended);
    let length = view.ended.map_or(recent.length, lifetime);
    let mut missing;
    if job.members().any(|(process, _)| process.is_missed()) {
        missing = Some("the daemon has restarted, and has not found all of its processes again".into());
    } else if !whole
        && !sums.elapsed.is_zero()
        && sums.elapsed < recent.length / 2
        && job.members().next().is_none()
    {
        missing = Some("none of its measured processes is running".into());
    } else {
        missing = too_little(sums.elapsed, length);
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
        let sampled = match gpus::utilization(tick.poll.inventory, id) {
            Ok(now) if !whole => Ok(mean.unwrap_or(now)),
            Err(why) if !whole || mean.is_none() => Err(why),
            _ => mean.ok_or_else(|| format!("{id} was never sampled")),
        };
        let users = job.listed.values().filter(|process| whole || process.ended.is_none());
        let mut users =
            users.filter(|process| process.devices.iter().any(|own| own.used && own.device.id == *id));
        let mut device = DeviceUse {
            id: id.clone(),
            held,
            user: users.next().filter(|_| users.next().is_none()).map(|process| name_of(process)),
            shares: time.as_ref().and_then(Shares::of).filter(|_| is_current),
            is_sampled: false,
            late: None,
            xid: gpus::xid(tick.poll.inventory, id, view.started),
            sampled: sampled.as_ref().ok().copied(),
            idle_for: idleness.idle_for(tick.now, whole, &tick.settings.thresholds()),
        };
        if device.shares.is_none() && is_current && sampled.is_ok() {
            untraced.fill_in(&mut device, whole);
        }
        if device.shares.is_none() && missing.is_none() {
            missing = match (time, &sampled) {
                (Some(_), _) => {
                    Some(format!("most of the time on {id} is unknown, as when work stays in flight"))
                }
                (None, Err(why)) => Some(format!("{why}, and the work on it is not traced")),
                (None, Ok(_)) => None,
            };
        }
        devices.push(device);
    }
    if devices.is_empty() && view.gaps.contains(&Gap::NoRuntime) {
        missing = Some(match job.listed.values().any(|process| process.is_torch_rank) {
            true => "its ranks run PyTorch on the CPU, of which only hangs and crashes are seen".into(),
            false => "no process has used a runtime through the shim, or a device".into(),
        });
    }
    let straggler = recent
        .straggler
        .and_then(|process_number| job.listed.get(&process_number))
        .map(|process| name_of(process));
    let hosts = Hosts { time: sums.host, mpi: sums.mpi, straggler, ..Hosts::default() };
    let window = if sums.elapsed.is_zero() { recent.length.min(view.elapsed) } else { sums.elapsed };
    Evidence {
        window,
        hosts: if is_current { hosts } else { Hosts::default() },
        devices,
        missing,
        ..Evidence::default()
    }
}
