//! One running process, and the reading of its figures.

use std::cell::Cell;
use std::sync::Arc;
use std::time::SystemTime;

use gputally_abi::codes::Status;
use gputally_model::ProcessName;
use gputally_model::costs::Costs;
use gputally_model::process_facts::ExitStatus;
use gputally_model::report::{self, Dropped, ProcessEnd, Step, ThreadActivity, Totals};
use gputally_model::{DeviceId, Nanos, ProcessNumber, ProcessTime};
use serde::{Deserialize, Serialize};

use super::context::PollContext;
use super::costs::CostReader;
use super::cpu_meter::CpuMeter;
use super::device_reader::DeviceReader;
use super::listed::DriverUses;
use super::process_exit::ProcessExit;
use super::span_figures::{JobContext, SpanFigures};
use super::usage::Usage;
use crate::os::{Clock, ExitWatch, ProcessInfo, ProcessKey, Scale, monotonic};
use crate::segments::{Admitted, HostReader, Reservation, Segment, TorchRank};

/// A process's segment, and what is read anew from it after a restart.
pub(super) struct OpenSegment {
    pub admitted: Admitted,
    states: HostReader,
}

/// How far the daemon has read a segment, so that a later daemon can go on from there.
#[derive(Serialize, Deserialize)]
struct SegmentPosition {
    inode: u64,
    table: DeviceReader,
    /// The outcome of the latest reading.
    member: Option<ProcessTime>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    #[serde(rename = "serial")]
    number: ProcessNumber,
    pub identity: ProcessInfo,
    #[serde(skip)]
    pub shim: Option<OpenSegment>,
    #[serde(rename = "place")]
    position: Option<SegmentPosition>,
    /// The last figures of a process that is not being read, and their time: those of an earlier daemon's last
    /// checkpoint, until the process is found again.
    pub absent: Option<(Arc<report::Process>, Nanos)>,
    #[serde(rename = "sightings")]
    driver_uses: DriverUses,
    pub started: Nanos,
    pub started_wall: SystemTime,
    /// The rank and the number of ranks, as the launcher gave them.
    pub rank: (Option<u32>, Option<u32>),
    #[serde(default)]
    pub is_torch_rank: bool,
    /// Tells of the end of such a rank that has no segment.
    #[serde(skip)]
    pub outside_watch: Option<ExitWatch>,
    /// Counts that rank against its user.
    #[serde(skip)]
    reservation: Option<Reservation>,
    pub step: Step,
    #[serde(default)]
    span: SpanFigures,
    #[serde(default)]
    pub cost_reader: CostReader,
    /// The process was started by one with the same rank, as a data loader's workers are.
    #[serde(default)]
    has_rank_of_ancestor: bool,
    /// That holds, and the process does nothing that only a rank does. So it is shown without one.
    #[serde(default)]
    is_worker: bool,
    /// There was no memory left for the process, so it is [`Self::absent`].
    #[serde(skip)]
    pub is_given_up: bool,
    /// The collector has waited on the process's pidfd, and so knows its place in the order of deaths.
    #[serde(skip)]
    pub was_watched: bool,
    /// A poll has found the process exiting, and left its end to the pidfd.
    #[serde(skip)]
    pub was_dying: Cell<bool>,
}

/// The outcome of one reading.
pub(super) struct ProcessPoll {
    pub view: report::Process,
    pub member: Option<ProcessTime>,
}

impl Process {
    pub fn with_segment(number: ProcessNumber, admitted: Admitted, clock: &Clock) -> Self {
        let segment = &admitted.segment;
        let states = HostReader::new(segment, &segment.scale(clock), monotonic());
        let (started, rank) = (states.first_call, segment.rank());
        let process = Self::without_segment(number, admitted.owner.clone(), clock);
        let position =
            Some(SegmentPosition { inode: admitted.inode, table: DeviceReader::new(started), member: None });
        Self {
            shim: Some(OpenSegment { admitted, states }),
            position,
            started,
            started_wall: clock.wall(started),
            rank,
            ..process
        }
    }

    pub fn without_segment(number: ProcessNumber, identity: ProcessInfo, clock: &Clock) -> Self {
        let (started, driver_uses) = (clock.now(), DriverUses::default());
        Self {
            number,
            identity,
            shim: None,
            position: None,
            absent: None,
            driver_uses,
            started,
            started_wall: clock.wall(started),
            rank: (None, None),
            is_torch_rank: false,
            outside_watch: None,
            reservation: None,
            step: Step::default(),
            span: SpanFigures::default(),
            cost_reader: CostReader::default(),
            has_rank_of_ancestor: false,
            is_worker: false,
            is_given_up: false,
            was_watched: false,
            was_dying: Cell::new(false),
        }
    }

    /// Marks the process as that rank. Gives true if its end is now watched through the rank's watch.
    pub fn take_torch_rank(&mut self, rank: TorchRank, reservation: Option<Reservation>) -> bool {
        self.is_torch_rank = true;
        let is_watched = !self.has_segment() && reservation.is_some();
        if is_watched {
            (self.rank, self.outside_watch, self.reservation) = (rank.rank, Some(rank.watch), reservation);
        }
        is_watched
    }

    /// Notes whether the process has only inherited its rank from `other`.
    pub fn compare_ranks(&mut self, other: &Self) {
        if self.rank.0.is_some()
            && self.rank.0 == other.rank.0
            && self.identity.lineage.ancestors.contains(&ProcessKey::of(&other.identity))
        {
            (self.has_rank_of_ancestor, self.is_worker) = (true, true);
        }
    }

    fn name(&self) -> ProcessName {
        let is_spawned = self.shim.as_ref().is_some_and(|shim| shim.admitted.segment.is_spawned());
        ProcessName { rank: self.rank.0.filter(|_| !self.is_worker && !is_spawned), pid: self.identity.pid.0 }
    }

    /// An estimate of the bytes that are kept of the process, in the collector and in snapshots.
    pub fn memory(&self) -> usize {
        let slots = self.shim.as_ref().map_or(0, |shim| shim.states.slot_count());
        let tables = self.position.as_ref().map_or(0, |position| position.table.memory());
        8192 + 2048 * slots + 256 * self.span.cpu.threads() + tables + self.mapped_bytes()
    }

    /// See [`Segment::mapped_bytes`].
    pub fn mapped_bytes(&self) -> usize {
        self.shim.as_ref().map_or(0, |shim| shim.admitted.segment.mapped_bytes())
    }

    /// Stops reading the segment, so that the figures stay at the `latest`. Gives false if it was not being read.
    pub fn give_up(&mut self, latest: Option<&report::Process>, now: Nanos) -> bool {
        let Some(shim) = self.shim.take() else { return false };
        let blank = || report::Process { level: Some(shim.admitted.segment.level()), ..self.blank_view() };
        let view = report::Process { threads: Vec::new(), ..latest.cloned().unwrap_or_else(blank) };
        (self.absent, self.is_given_up) = (Some((Arc::new(view), now)), true);
        self.span.cpu.stop();
        true
    }

    /// The process's tables of what costs most, as of its last reading.
    pub fn costs(&mut self, clock: &Clock) -> Costs {
        let name = self.name();
        let read =
            self.shim.as_ref().and_then(|OpenSegment { admitted: Admitted { segment, .. }, .. }| {
                self.cost_reader.read(segment, &segment.scale(clock), ProcessKey::of(&self.identity), name)
            });
        read.unwrap_or_else(|| if self.has_segment() { Costs::unknown() } else { Costs::default() })
    }

    pub fn number(&self) -> ProcessNumber {
        self.number
    }

    pub fn has_segment(&self) -> bool {
        self.position.is_some()
    }

    /// The inode of the process's segment.
    pub fn inode(&self) -> Option<u64> {
        self.position.as_ref().map(|position| position.inode)
    }

    /// Restores the process from a checkpoint that was made `at` that time, with its `view` then.
    pub fn restore(&mut self, view: &report::Process, at: Nanos) {
        self.absent.get_or_insert_with(|| (Arc::new(view.clone()), at));
    }

    /// Starts the process's regions afresh, after the job has done so.
    pub fn reset_regions(&mut self) {
        self.position.iter_mut().for_each(|position| position.table.reset_regions());
        self.absent.iter_mut().for_each(|(view, _)| Arc::make_mut(view).regions.clear());
    }

    /// Whether the process has a segment that this daemon has not found.
    pub fn is_missed(&self) -> bool {
        self.absent.is_some() && self.has_segment()
    }

    /// Whether this is the segment that an earlier daemon read.
    pub fn awaits(&self, admitted: &Admitted) -> bool {
        self.absent.is_some()
            && self.identity.start_time == admitted.owner.start_time
            && self.position.as_ref().is_some_and(|position| position.inode == admitted.inode)
    }

    /// Resumes reading the segment that the process [`Self::awaits`].
    pub fn resume(&mut self, admitted: Admitted, clock: &Clock) {
        let mut states = HostReader::new(&admitted.segment, &admitted.segment.scale(clock), monotonic());
        states.first_call = self.started;
        (self.shim, self.absent) = (Some(OpenSegment { admitted, states }), None);
        self.is_given_up = false;
    }

    /// The segment while it is mapped, with the scale of its ticks.
    pub fn segment(&self, clock: &Clock) -> Option<(&Segment, Scale)> {
        let segment = &self.shim.as_ref()?.admitted.segment;
        Some((segment, segment.scale(clock)))
    }

    /// The time up to which the process has reported its work on a device that it traces.
    pub fn complete_until(&self, device: &DeviceId) -> Option<Nanos> {
        self.position.as_ref()?.table.complete_until(device)
    }

    pub fn cpu_meter(&self) -> &CpuMeter {
        &self.span.cpu
    }

    pub fn into_watch(self) -> Option<ExitWatch> {
        self.shim.map(|shim| shim.admitted.watch).or(self.outside_watch)
    }

    pub fn watch_mut(&mut self) -> Option<&mut ExitWatch> {
        self.was_watched = true;
        self.shim.as_mut().map(|shim| &mut shim.admitted.watch).or(self.outside_watch.as_mut())
    }

    /// The threads' states. `None` if the threads have changed since the last full poll.
    pub fn quick_poll(&mut self, clock: &Clock) -> Option<Vec<ThreadActivity>> {
        let Some(OpenSegment { admitted: Admitted { segment, .. }, states }) = &mut self.shim else {
            return Some(Vec::new());
        };
        states.quick_poll(segment, &segment.scale(clock), clock.now())
    }

    /// Whether the process's ring could overflow before the next routine poll.
    pub fn is_filling(&self) -> bool {
        let open = self.shim.as_ref().zip(self.position.as_ref());
        open.is_some_and(|(shim, position)| position.table.is_filling(&shim.admitted.segment))
    }

    /// Reads the process, for the last time if it has an `ending`.
    pub fn read(
        &mut self,
        poll: &PollContext,
        ending: Option<ProcessExit>,
        job: &JobContext,
        usage: &mut Usage,
    ) -> ProcessPoll {
        self.absent.take_if(|_| self.position.is_none() && ending.is_none() && poll.can_resolve);
        if let Some((view, at)) = self.absent.clone() {
            return self.repeat_checkpoint((*view).clone(), ending.map(|_| at), poll, usage);
        }
        let now = monotonic();
        let mut report = ProcessPoll { view: self.blank_view(), member: None };
        let (mut until, mut exited) = (now, false);
        self.rank = self.shim.as_ref().map_or(self.rank, |shim| shim.admitted.segment.rank());
        let name = self.name();
        if let (
            Some(OpenSegment { admitted: Admitted { segment, watch, .. }, states }),
            Some(SegmentPosition { table, member, .. }),
        ) = (&mut self.shim, &mut self.position)
        {
            let scale = segment.scale(poll.clock);
            states.is_listed_by_driver = !self.driver_uses.is_empty();
            let key = ProcessKey::of(&self.identity);
            let has_died = ending.is_some_and(|ending| ending.cause == ProcessEnd::Killed);
            // A launcher kills a rank that has called `MPI_Abort`, so its own word counts for more.
            let status = has_died.then(|| match segment.declared_exit() {
                aborted @ Some(ExitStatus::Aborted(_)) => aborted,
                declared => watch.exit_status(key).or(declared),
            });
            let mut reading = states.read(segment, &scale, now, ending.is_none_or(|ending| ending.just_now));
            let was_suspended = job.was_suspended && self.span.has_been_read();
            self.span.exclude_suspended(&mut reading, was_suspended);
            self.cost_reader.advance(segment, &scale, reading.until, was_suspended);
            if ending.is_none_or(|ending| ending.just_now) {
                self.span.sample_cpu(&reading, key, job, &usage.ledger);
            }
            reading.totals.cpu = self.span.cpu.total;
            if poll.can_resolve || ending.is_some() {
                table.read(segment, &states.adapters, now, ending.is_some(), poll.inventory, usage);
            }
            let regions = table.read_regions(
                (segment, name),
                || states.host(segment, scale, now, was_suspended),
                ending.is_some(),
                usage,
            );
            (until, exited) = (reading.until, reading.exited);
            let rank = reading.is_rank;
            report.member =
                reading.measured.map(|(span, lanes)| ProcessTime { number: self.number, span, lanes, rank });
            *member = report.member;
            report.view = report::Process {
                rank: self.rank.0,
                is_spawned: segment.is_spawned(),
                level: Some(segment.level()),
                exit: status.flatten(),
                last_call: longest_call(&reading.threads)
                    .or_else(|| ending.and_then(|_| segment.last_mpi_call())),
                elapsed: reading.measured.map(|(_, lanes)| lanes.main.span).unwrap_or_default(),
                host: reading.measured.map(|(_, lanes)| lanes.host),
                timeline_key: reading
                    .measured
                    .map(|(span, _)| (self.number, usage.ledger.job_time(span.end))),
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
        if let Some(watch) = self.outside_watch.as_ref().filter(|_| ending.is_some()) {
            report.view.exit = watch.exit_status(ProcessKey::of(&self.identity));
            exited = matches!(report.view.exit, Some(ExitStatus::Code(_)));
        }
        match ending {
            None => self.add_driver_uses(poll, now, usage, &mut report.view),
            Some(ending) => {
                self.close(until, usage);
                let view = &mut report.view;
                self.driver_uses.complete(view, &[]);
                view.ended =
                    Some((poll.clock.wall(until), if exited { ProcessEnd::Exited } else { ending.cause }));
                view.threads = Vec::new();
                view.totals.pinned_bytes = view.totals.pinned_bytes.map(|_| 0);
            }
        }
        let view = &mut report.view;
        let acts_as_rank =
            self.is_torch_rank || view.totals.startup.is_some() || view.devices.iter().any(|it| it.used);
        self.is_worker = self.has_rank_of_ancestor && !acts_as_rank;
        view.worker_of = view.rank.take_if(|_| self.is_worker);
        report
    }

    /// Gives the figures of the checkpoint again: for good, if they are to `end` at its time.
    fn repeat_checkpoint(
        &mut self,
        mut view: report::Process,
        end: Option<Nanos>,
        poll: &PollContext,
        usage: &mut Usage,
    ) -> ProcessPoll {
        let name = self.name();
        let unsummed = self.position.as_mut().map(|it| it.table.repeat_regions(name, end.is_some(), usage));
        view.totals.drops.add(Dropped::Regions, unsummed.unwrap_or(0));
        if let Some(end) = end {
            self.close(end, usage);
            view.mark_lost(poll.clock.wall(end));
        } else {
            self.position.iter().for_each(|position| position.table.expect_more(usage));
            self.driver_uses.expect_more(usage);
        }
        ProcessPoll { view, member: self.position.as_ref().and_then(|position| position.member) }
    }

    fn close(&self, end: Nanos, usage: &mut Usage) {
        self.position.iter().for_each(|position| position.table.close(end, usage));
        self.driver_uses.close(usage);
    }

    fn add_driver_uses(
        &mut self,
        poll: &PollContext,
        now: Nanos,
        usage: &mut Usage,
        view: &mut report::Process,
    ) {
        let listed =
            poll.listings.get(&self.identity.pid).filter(|_| poll.can_resolve).map_or(&[][..], Vec::as_slice);
        let table = self.position.as_ref().map(|position| &position.table);
        table.inspect(|table| table.expect_more(usage));
        // Once these adapters have seen work they see all of it, so another GPU only holds a context.
        // Before that, CUDA may merely have been started by another API, as NVIDIA's OpenCL does.
        let sees_all = table.is_some_and(DeviceReader::uses_any)
            && view.runtimes.iter().any(|adapter| {
                adapter.runtime.traits().sees_every_device && adapter.status == Status::Active
            });
        let covers = |device: &_| sees_all || table.is_some_and(|table| table.uses(device));
        self.driver_uses.update(listed, covers, now, poll.inventory, usage);
        let rank = self.driver_uses.find_ordinals(self.identity.pid, poll.inventory);
        if let Some(rank) = rank.filter(|_| self.position.is_none()) {
            (self.rank, view.rank) = (rank, rank.0);
        }
        self.driver_uses.complete(view, listed);
    }

    fn blank_view(&self) -> report::Process {
        report::Process {
            pid: self.identity.pid.0,
            uid: self.identity.uid,
            command: Arc::clone(&self.identity.command),
            rank: self.rank.0,
            worker_of: None,
            is_spawned: false,
            is_torch_rank: self.is_torch_rank,
            step: self.step.clone(),
            level: None,
            started: self.started_wall,
            ended: None,
            exit: None,
            last_call: None,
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

/// The call that a thread has been in for longest.
fn longest_call(threads: &[report::Thread]) -> Option<Arc<str>> {
    let in_calls = threads.iter().map(|thread| &thread.activity).filter(|activity| activity.call.is_some());
    in_calls.max_by_key(|activity| activity.state_age)?.call.clone()
}
