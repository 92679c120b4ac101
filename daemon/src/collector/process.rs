//! One running process.

use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::SystemTime;

use gputally_abi::codes::{Level, Runtime, Status, process_flag};
use gputally_abi::layout::Header;
use gputally_model::report::{self, ProcessEnd, Step, ThreadActivity, Totals};
use gputally_model::{DeviceId, Nanos, ProcessNumber, ProcessTime};

use super::Round;
use super::listed::Sightings;
use super::table::Table;
use super::usage::Usage;
use crate::jobs::{Identity, Stat};
use crate::segments::{Admitted, Clock, Scale, Segment, States, Watch, monotonic};

/// A process's segment, and what is read anew from it after a restart.
struct Shim {
    admitted: Admitted,
    states: States,
}

/// The daemon's place in a segment, from which a later daemon can go on.
#[derive(Serialize, Deserialize)]
struct Place {
    inode: u64,
    table: Table,
    /// The outcome of the latest reading.
    member: Option<ProcessTime>,
}

/// How the end of a process was noticed.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    /// What it was, unless the segment shows an ordinary exit.
    pub cause: ProcessEnd,
    /// It happened just now, rather than at some time since the process was last seen.
    pub just_now: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    serial: ProcessNumber,
    pub identity: Identity,
    #[serde(skip)]
    shim: Option<Shim>,
    place: Option<Place>,
    /// Its figures at an earlier daemon's last checkpoint, and the time of that, until it is found again.
    absent: Option<(Arc<report::Process>, Nanos)>,
    sightings: Sightings,
    pub started: Nanos,
    started_wall: SystemTime,
    /// Its rank and the number of ranks, as its launcher gave them.
    pub rank: (Option<u32>, Option<u32>),
    pub step: Step,
}

/// The outcome of one reading.
pub(super) struct Report {
    pub view: report::Process,
    pub member: Option<ProcessTime>,
}

impl Process {
    pub fn with_segment(serial: ProcessNumber, admitted: Admitted, clock: &Clock) -> Self {
        let segment = &admitted.segment;
        let states = States::new(segment, &clock.scale(segment.format.clock), monotonic());
        let (started, rank) = (states.first_call, rank(&segment.fixed().header));
        let process = Self::without_segment(serial, admitted.owner.clone(), clock);
        let place = Some(Place { inode: admitted.inode, table: Table::new(started), member: None });
        Self {
            shim: Some(Shim { admitted, states }),
            place,
            started,
            started_wall: clock.wall(started),
            rank,
            ..process
        }
    }

    pub fn without_segment(serial: ProcessNumber, identity: Identity, clock: &Clock) -> Self {
        let (started, sightings) = (clock.now(), Sightings::default());
        Self {
            serial,
            identity,
            shim: None,
            place: None,
            absent: None,
            sightings,
            started,
            started_wall: clock.wall(started),
            rank: (None, None),
            step: Step::default(),
        }
    }

    pub fn serial(&self) -> ProcessNumber {
        self.serial
    }

    pub fn has_segment(&self) -> bool {
        self.place.is_some()
    }

    /// That of its segment.
    pub fn inode(&self) -> Option<u64> {
        self.place.as_ref().map(|place| place.inode)
    }

    /// Takes it back from a checkpoint that was made `at` that time, with its `view` then.
    pub fn restore(&mut self, view: &report::Process, at: Nanos) {
        self.absent.get_or_insert_with(|| (Arc::new(view.clone()), at));
    }

    /// Whether it has a segment that this daemon has not found.
    pub fn is_missed(&self) -> bool {
        self.absent.is_some() && self.has_segment()
    }

    /// Whether this is the segment that an earlier daemon read.
    pub fn awaits(&self, admitted: &Admitted) -> bool {
        self.absent.is_some()
            && self.identity.start_time == admitted.owner.start_time
            && self.place.as_ref().is_some_and(|place| place.inode == admitted.inode)
    }

    /// Goes on with the segment that it [`Self::awaits`].
    pub fn resume(&mut self, admitted: Admitted, clock: &Clock) {
        let mut states =
            States::new(&admitted.segment, &clock.scale(admitted.segment.format.clock), monotonic());
        states.first_call = self.started;
        (self.shim, self.absent) = (Some(Shim { admitted, states }), None);
    }

    /// Its segment while that is mapped, with the scale of its ticks.
    pub fn segment(&self, clock: &Clock) -> Option<(&Segment, Scale)> {
        let segment = &self.shim.as_ref()?.admitted.segment;
        Some((segment, clock.scale(segment.format.clock)))
    }

    /// The time up to which it has reported its work on a device that it traces.
    pub fn complete_until(&self, device: &DeviceId) -> Option<Nanos> {
        self.place.as_ref()?.table.complete_until(device)
    }

    pub fn watch_mut(&mut self) -> Option<&mut Watch> {
        self.shim.as_mut().map(|shim| &mut shim.admitted.watch)
    }

    /// Looks for the ends that no pidfd tells of.
    pub fn poll_end(&self, round: &Round) -> Option<Ending> {
        let Some(Shim { admitted: Admitted { segment, watch, .. }, .. }) = &self.shim else {
            let listed = round.listings.contains_key(&self.identity.pid);
            if self.absent.is_some() {
                let left = !self.has_segment() && round.can_resolve && !listed;
                let gone = left || Watch::Polled.has_exited(&self.identity);
                return gone.then_some(Ending { cause: ProcessEnd::Unseen, just_now: false });
            }
            return (!listed).then_some(Ending { cause: ProcessEnd::LeftDevices, just_now: true });
        };
        let killed = Some(Ending { cause: ProcessEnd::Killed, just_now: round.watching });
        if !matches!(watch, Watch::Pidfd(_)) && watch.has_exited(&self.identity) {
            return killed;
        }
        if segment.fixed().header.flags.get() & process_flag::LOCKED == 0 || !segment.is_unlocked() {
            return None;
        }
        // An exit frees the lock too, a little before the pidfd fires.
        if Stat::of(self.identity.pid).is_some_and(|stat| stat.dying) || watch.has_exited(&self.identity) {
            return killed;
        }
        Some(Ending { cause: ProcessEnd::Replaced, just_now: false })
    }

    /// What its threads are doing. `None` if it has other threads than at its last reading, or its ring is filling.
    pub fn glance(&mut self, clock: &Clock) -> Option<Vec<ThreadActivity>> {
        let (Some(Shim { admitted: Admitted { segment, .. }, states }), Some(place)) =
            (&mut self.shim, &self.place)
        else {
            return Some(Vec::new());
        };
        let scale = clock.scale(segment.format.clock);
        states.glance(segment, &scale, clock.now()).filter(|_| !place.table.is_filling(segment))
    }

    /// Reads the process, for the last time if it has an `ending`.
    pub fn read(&mut self, round: &Round, ending: Option<Ending>, usage: &mut Usage) -> Report {
        self.absent.take_if(|_| self.place.is_none() && ending.is_none() && round.can_resolve);
        if let Some((view, at)) = self.absent.clone() {
            return self.repeat((*view).clone(), ending.map(|_| at), round, usage);
        }
        let now = monotonic();
        let mut report = Report { view: self.blank_view(), member: None };
        let (mut until, mut exited) = (now, false);
        if let (
            Some(Shim { admitted: Admitted { segment, .. }, states }),
            Some(Place { table, member, .. }),
        ) = (&mut self.shim, &mut self.place)
        {
            let scale = round.clock.scale(segment.format.clock);
            states.holds_a_card = !self.sightings.is_empty();
            let reading = states.read(segment, &scale, now, ending.is_none_or(|ending| ending.just_now));
            if round.can_resolve || ending.is_some() {
                table.read(segment, &states.adapters, now, ending.is_some(), round.inventory, usage);
            }
            let regions =
                table.read_regions(segment, || states.host(segment, scale, now), ending.is_some(), usage);
            (until, exited, self.rank) = (reading.until, reading.exited, rank(&segment.fixed().header));
            let rank = reading.is_rank;
            report.member =
                reading.measured.map(|(span, lanes)| ProcessTime { serial: self.serial, span, lanes, rank });
            *member = report.member;
            report.view = report::Process {
                rank: self.rank.0,
                // It falls once the process uses a runtime for which the site has a lower one.
                level: Level::from_code(segment.fixed().header.level.get()).or(Some(segment.format.level)),
                elapsed: reading.measured.map(|(span, _)| span.length()).unwrap_or_default(),
                host: reading.measured.map(|(_, lanes)| lanes.host),
                timeline_key: reading.measured.map(|(span, _)| (self.serial, span.end)),
                mpi: reading.measured.filter(|_| rank).map(|(_, lanes)| lanes.main),
                totals: reading.totals,
                runtimes: Arc::clone(&states.adapters),
                threads: reading.threads,
                devices: table.view().collect(),
                regions,
                ..report.view
            };
            table.add_drops(&mut report.view.totals.drops);
        }
        match ending {
            None => self.carry_on(round, now, usage, &mut report.view),
            Some(ending) => {
                self.close(until, usage);
                let view = &mut report.view;
                self.sightings.complete(view, &[]);
                view.ended =
                    Some((round.clock.wall(until), if exited { ProcessEnd::Exited } else { ending.cause }));
                view.threads = Vec::new();
                view.totals.pinned_bytes = view.totals.pinned_bytes.map(|_| 0);
            }
        }
        report
    }

    /// Gives the figures of the checkpoint again: for good, if they are to `end` at its time.
    fn repeat(
        &mut self,
        mut view: report::Process,
        end: Option<Nanos>,
        round: &Round,
        usage: &mut Usage,
    ) -> Report {
        self.place.iter_mut().for_each(|place| place.table.repeat_regions(end.is_some(), usage));
        if let Some(end) = end {
            self.close(end, usage);
            view.mark_lost(round.clock.wall(end));
        } else {
            self.place.iter().for_each(|place| place.table.announce(usage));
            self.sightings.announce(usage);
        }
        Report { view, member: self.place.as_ref().and_then(|place| place.member) }
    }

    fn close(&self, end: Nanos, usage: &mut Usage) {
        self.place.iter().for_each(|place| place.table.close(end, usage));
        self.sightings.close(usage);
    }

    fn carry_on(&mut self, round: &Round, now: Nanos, usage: &mut Usage, view: &mut report::Process) {
        let listed = round
            .listings
            .get(&self.identity.pid)
            .filter(|_| round.can_resolve)
            .map_or(&[][..], Vec::as_slice);
        let table = self.place.as_ref().map(|place| &place.table);
        table.inspect(|table| table.announce(usage));
        // Once these adapters have seen work they see all of it, so another card only holds a context.
        // Before that, CUDA may merely have been started by another API, as NVIDIA's OpenCL does.
        let sees_all = table.is_some_and(Table::uses_any)
            && view.runtimes.iter().any(|adapter| {
                matches!(adapter.runtime, Runtime::Cuda | Runtime::Hip) && adapter.status == Status::Active
            });
        let covers = |device: &_| sees_all || table.is_some_and(|table| table.uses(device));
        self.sightings.update(listed, covers, now, round.inventory, usage);
        let rank = self.sightings.find_ordinals(self.identity.pid, round.inventory);
        if let Some(rank) = rank.filter(|_| self.place.is_none()) {
            (self.rank, view.rank) = (rank, rank.0);
        }
        self.sightings.complete(view, listed);
    }

    fn blank_view(&self) -> report::Process {
        report::Process {
            pid: self.identity.pid.0,
            uid: self.identity.uid,
            command: Arc::clone(&self.identity.command),
            rank: self.rank.0,
            step: self.step.clone(),
            level: None,
            started: self.started_wall,
            ended: None,
            elapsed: std::time::Duration::ZERO,
            host: None,
            timeline_key: None,
            mpi: None,
            totals: Totals::default(),
            runtimes: Arc::default(),
            threads: Vec::new(),
            devices: Vec::new(),
            unmapped_reason: None,
            regions: Vec::new(),
        }
    }
}

fn rank(header: &Header) -> (Option<u32>, Option<u32>) {
    let rank = header.rank.get().checked_sub(1).and_then(|rank| rank.try_into().ok());
    (rank, header.ranks.get().try_into().ok().filter(|&ranks| ranks > 0))
}
