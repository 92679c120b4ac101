//! One process: its progress, and what it does while its job makes none.

use std::time::Duration;

use gputally_abi::codes::Runtime;
use gputally_model::report::{self, Dropped};
use gputally_model::verdict::{Activity, PowerDraw, Wait};
use gputally_model::{Additive, DeviceId, Nanos};
use serde::{Deserialize, Serialize};

use super::cards;
use super::input::{Tick, who};
use super::look::{Finding, Look};
use super::pulse::{Beat, Pulse};
use crate::collector::process::Process;
use crate::os::tasks::KnownPids;

/// Work whose intervals are later than this is in flight. Less is the lag of their delivery.
const LAG: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Member {
    pulse: Pulse,
    /// Its device commands that have ended.
    commands: Option<u64>,
    #[serde(skip)]
    beat: Beat,
    pub rest: Rest,
}

/// What has been seen of a process since its job's last progress.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rest {
    /// When it was last looked at, and when a look last told something.
    pub tried: Nanos,
    told: Option<Nanos>,
    /// The look that the next is compared with, or why there is none.
    look: Option<Result<Look, String>>,
    /// For how long it has been seen to be inactive.
    pub calm: Duration,
    /// No time before this is added to `calm`.
    counted_to: Nanos,
    /// Its latest activity, and the first and last sight of any.
    activity: Option<(Activity, Nanos, Nanos)>,
}

/// A process of a job that makes no progress.
pub(super) struct Sight {
    pub wait: Option<(Nanos, Wait)>,
    pub activity: Option<(Activity, Duration)>,
    pub calm: Duration,
    pub draw: Option<PowerDraw>,
    pub blind: Option<String>,
    pub suspended: bool,
}

fn used(view: &report::Process) -> impl Iterator<Item = (&DeviceId, bool)> {
    let adapters_work = stopped_adapter(view).is_none();
    let used = view.devices.iter().filter(|device| device.used);
    used.map(move |device| (&device.device.id, adapters_work && device.counts.is_some()))
}

fn stopped_adapter(view: &report::Process) -> Option<Runtime> {
    let stopped = view.runtimes.iter().filter(|own| own.status.has_stopped());
    stopped.map(|adapter| adapter.runtime).find(|&runtime| runtime != Runtime::OpenMp)
}

impl Member {
    /// The latest moment at which it made progress, or may have.
    pub fn progress(&mut self, process: &Process, view: &report::Process, tick: &Tick) -> Nanos {
        let (traced, patience) = (used(view).all(|(_, traced)| traced), tick.settings.stall_after / 2);
        let segment = process.segment(tick.poll.clock);
        let beat =
            segment.map(|(segment, scale)| self.pulse.read(segment, &scale, tick.now, traced, patience));
        self.beat = beat.unwrap_or_default();

        let counts = view.devices.iter().filter_map(|device| device.counts);
        let commands =
            counts.flat_map(|counts| [counts.kernels, counts.collectives, counts.copies, counts.fills]);
        let commands = commands.fold(view.totals.drops.get(Dropped::VendorRecords), Additive::plus);
        let completed = self.commands.replace(commands).unwrap_or(0) != commands;
        let is_busy = |id| {
            cards::utilization(tick.poll.inventory, id).is_ok_and(|busy| busy >= tick.settings.idle_below)
        };
        if completed || used(view).any(|(id, traced)| !traced && is_busy(id)) {
            return tick.now;
        }
        self.beat.progress.max(process.started)
    }

    /// Whether it may be waiting, which is cheap to tell.
    pub fn may_wait(&self, process: &Process, view: &report::Process, now: Nanos) -> bool {
        self.beat.waiter.is_some() || used(view).any(|(id, _)| in_flight_since(process, id, now).is_some())
    }

    /// Compares it with the look before. Its job last made `progress` then.
    pub fn look(&mut self, process: &Process, known: &KnownPids, progress: Nanos, tick: &Tick) {
        let rest = &mut self.rest;
        let look = Look::take(&process.identity, process.segment(tick.poll.clock), known);
        rest.tried = tick.now;
        match (&rest.look, &look) {
            (Some(Ok(before)), Ok(look)) => {
                match look.since(before, tick.look_period() * 2, tick.settings) {
                    Finding::Unclear => return,
                    Finding::Active(activity) => rest.stir(Some(activity), progress, tick.now),
                    Finding::Calm => {
                        rest.calm = rest.calm.plus(tick.now.since(rest.counted_to.max(tick.watched_since)))
                    }
                }
                (rest.told, rest.counted_to) = (Some(tick.now), tick.now);
            }
            // The moments between the last progress and the first look count as well.
            (None, Ok(_)) => {
                let earliest = tick.now.before(tick.settings.stall_after / 10);
                rest.counted_to = rest.counted_to.max(progress).max(earliest);
            }
            _ => rest.stir(None, progress, tick.now),
        }
        rest.look = Some(look.map_err(str::to_owned));
    }

    /// Adds what the segment and the drivers say to what the looks have found.
    pub fn sight(
        &mut self,
        process: &Process,
        view: &report::Process,
        progress: Nanos,
        tick: &Tick,
    ) -> Sight {
        let Devices { in_flight, draw, blind } = self.devices(process, view, tick);
        let rest = &mut self.rest;
        let mut calls = view.threads.iter().filter_map(|thread| thread.doing.call.as_deref());
        let activity = match draw.filter(|draw| draw.share() >= tick.settings.high_power) {
            Some(_) => Some(Activity::Kernel),
            None => calls.any(is_file_access).then_some(Activity::Io),
        };
        let hidden = rest.look.as_ref().and_then(|look| look.as_ref().err()).map(String::as_str);
        let hidden = hidden.or(stopped_adapter(view).map(|_| "uses a runtime that the shim does not see"));
        let hidden =
            hidden.or((view.totals.drops.get(Dropped::Threads) > 0).then_some("has unmeasured threads"));
        let blind = blind.or_else(|| hidden.map(|why| format!("{} {why}", who(view))));
        // Counters tell what a process did while the daemon was away, but nothing tells what power a device drew.
        if activity.is_some() || blind.is_some() || tick.was_away() && draw.is_some() {
            rest.stir(activity, progress, tick.now);
        }

        let waiter = self.beat.waiter.map(|waiter| {
            let thread = view.threads.iter().map(|it| &it.doing).find(|it| Some(it.thread) == waiter.thread);
            let call = thread.map(|thread| Wait::In(thread.call.as_deref().unwrap_or("a call").into()));
            (waiter.since, call.unwrap_or(Wait::Polling))
        });
        let since = waiter.as_ref().map(|waiter| waiter.0).into_iter().chain(in_flight).min();
        let stall_after = tick.settings.stall_after;
        let is_current = rest.told
            >= Some(tick.watched_since.max(tick.now.before(stall_after.max(tick.look_period() * 4))));
        let activity = rest.activity.filter(|&(_, _, last)| {
            if blind.is_some() { tick.now.since(last) < stall_after } else { rest.calm < stall_after }
        });
        Sight {
            wait: since.map(|since| (since, waiter.map_or(Wait::InFlight, |waiter| waiter.1))),
            activity: activity.map(|(activity, first, last)| (activity, last.since(first))),
            calm: if is_current { rest.calm } else { Duration::ZERO },
            suspended: matches!(&rest.look, Some(Ok(look)) if look.suspended),
            draw,
            blind,
        }
    }

    fn devices(&self, process: &Process, view: &report::Process, tick: &Tick) -> Devices {
        let is_unplaced = self.beat.on_device && used(view).next().is_none();
        let blind = is_unplaced.then(|| format!("the device that {} waits for is unknown", who(view)));
        let mut all = Devices { in_flight: None, draw: None, blind };
        for (id, traced) in used(view) {
            let busy = cards::utilization(tick.poll.inventory, id);
            let in_flight = in_flight_since(process, id, tick.now).filter(|_| traced);
            match busy {
                // A command that has ended can go unreported until the process's next call.
                Ok(busy) if busy < tick.settings.idle_below => continue,
                Err(why) if !traced => all.blind = Some(why),
                _ if in_flight.is_none() && !self.beat.on_device => {}
                _ => match cards::draw(tick.poll.inventory, id) {
                    Ok(draw) => all.draw = PowerDraw::highest(all.draw.into_iter().chain([draw])),
                    Err(why) => all.blind = Some(format!("{why}, so a kernel may be running")),
                },
            }
            all.in_flight = all.in_flight.into_iter().chain(in_flight).min();
        }
        all
    }
}

/// The devices of one process.
struct Devices {
    in_flight: Option<Nanos>,
    draw: Option<PowerDraw>,
    blind: Option<String>,
}

fn in_flight_since(process: &Process, device: &DeviceId, now: Nanos) -> Option<Nanos> {
    process.complete_until(device).filter(|&complete| now.since(complete) > LAG)
}

/// A file system's client can spin in user space, where no counter shows its I/O.
fn is_file_access(call: &str) -> bool {
    call.strip_prefix("MPI_File_")
        .is_some_and(|rest| ["read", "write", "sync"].iter().any(|verb| rest.starts_with(verb)))
}

impl Rest {
    /// The process is active, or could be.
    fn stir(&mut self, activity: Option<Activity>, progress: Nanos, now: Nanos) {
        if let Some(activity) = activity {
            let unbroken = if self.calm.is_zero() { progress } else { self.counted_to };
            let first = self.activity.map_or(unbroken, |(_, first, _)| first);
            self.activity = Some((activity, first, now));
        }
        (self.calm, self.counted_to) = (Duration::ZERO, now);
    }

    /// The whole job is suspended, which is no sign of a stall.
    pub fn suspend(&mut self, now: Nanos) {
        self.stir(None, now, now);
    }
}
