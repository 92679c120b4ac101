//! The collector: the thread that owns the jobs' state, and turns it into snapshots.

mod allocation;
mod checkpointer;
mod command_line;
mod context;
mod corrected;
mod costs;
mod cpu_meter;
mod device_events;
mod device_reader;
mod energy;
mod events;
mod evidence;
mod exits;
#[cfg(test)]
mod fuzz;
mod job;
mod job_table;
mod job_update;
mod lifecycle;
mod listed;
mod memory;
#[cfg(test)]
mod memory_tests;
mod node;
mod pace;
mod process;
mod process_exit;
mod process_totals;
mod region_reader;
mod region_rounds;
mod regions;
mod span_figures;
mod suspension;
mod thread;
mod unmeasured;
mod unregistered;
mod usage;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::process_facts::ExitStatus;
use gputally_model::report::ProcessEnd;
use gputally_model::{Nanos, ProcessNumber};
use rustix::event::epoll::{self, EventData, EventFlags};
use tokio::sync::{oneshot, watch};

use self::checkpointer::Checkpointer;
use self::context::PollContext;
use self::corrected::TimeCorrector;
use self::device_events::DeviceEvents;
use self::energy::EnergyMeter;
use self::events::Events;
use self::job_table::JobTable;
use self::listed::Listing;
use self::pace::{MAX_PAUSE, Pace, Urgency};
use self::process::Process;
use self::process_exit::ProcessExit;
use self::suspension::SuspensionWatch;
pub(crate) use self::thread::CollectorThread;
use crate::commands::{Command, CommandRx, JobCommand, Outcome};
use crate::config::Mode;
use crate::devices::{Devices, Inventory};
use crate::jobs::{CgroupPoller, Cgroups, Run};
use crate::kubernetes::PodWatch;
use crate::os::{Clock, ExitWatch, Pid, monotonic};
use crate::places::Places;
use crate::segments::{Registry, Sources, SweepScope};
use crate::settings::Settings;
use crate::snapshot::Snapshot;
use crate::stacks::StackReader;

/// How long device entries wait for the drivers' first round, which may change their IDs.
const DRIVERS_START: Duration = Duration::from_secs(5);
/// How long `run` waits for a failed command's processes to die.
const KILL_GRACE: Duration = Duration::from_millis(300);
/// The epoll key of the registry's waker. The pidfds' keys are process numbers, from 1 up.
const WAKER_KEY: u64 = 0;

struct Collector {
    registry: Arc<Registry>,
    /// `None` once the collector is finishing.
    sources: Option<Sources>,
    /// The registry's waker and every running process's pidfd.
    wakers: OwnedFd,
    events: Events,
    settings: Settings,
    checkpointer: Option<Checkpointer>,
    publisher: watch::Sender<Arc<Snapshot>>,
    _alive: watch::Sender<()>,
    drivers: Devices,
    device_events: DeviceEvents,
    inventory: Arc<Inventory>,
    listings: HashMap<Pid, Vec<Listing>>,
    meter: EnergyMeter,
    places: Places,
    stacks: StackReader,
    job_table: JobTable,
    /// Only the node's daemon looks at cgroups.
    cgroups: Option<Arc<Cgroups>>,
    poller: CgroupPoller,
    pods: Option<PodWatch>,
    /// The commands that wait for the next full poll.
    job_commands: Vec<(JobCommand, oneshot::Sender<Outcome>)>,
    /// A query waits for the threads' states.
    wants_threads: bool,
    clock: Clock,
    corrector: TimeCorrector,
    mode: Mode,
    started: Nanos,
    pace: Pace,
    /// Something has happened since the last full poll.
    changed: bool,
    suspensions: SuspensionWatch,
    /// The status of `run`'s command, until the job has it.
    run_end: Option<ExitStatus>,
    /// `run` has been told to end.
    is_run_cancelled: bool,
}

impl Collector {
    fn run(mut self, inbox: &CommandRx) {
        while self.sources.is_some() {
            let checks = [self.pace.check_due(self.job_table.running_processes()), self.suspensions.due()];
            let due = checks.into_iter().flatten().fold(self.full_poll_due(), Nanos::min);
            let mut exits = self.wait(due.since(monotonic()));
            self.registry.waker.take();
            let mut run = None;
            for command in inbox.batch() {
                match command {
                    Command::Job(command, reply) => self.job_commands.push((command, reply)),
                    Command::Stacks(_, reply) if !self.settings.stacks.enabled => {
                        _ = reply.send(Err(
                            "this site has switched stacks off, with stacks.enabled in the configuration",
                        ));
                    }
                    Command::Stacks(record, reply) => {
                        if let Some(job) = self.job_table.jobs().find(|job| job.record == record) {
                            self.stacks.request(job.stack_targets(), reply);
                        }
                    }
                    Command::ReadThreads => self.wants_threads = true,
                    Command::NameRun(pid, command) => run = Some((pid, command)),
                    Command::CancelRun => self.is_run_cancelled = true,
                    Command::CancelPod(record) => {
                        self.job_table
                            .jobs_mut()
                            .filter(|job| job.record == record)
                            .for_each(|job| job.cancel());
                    }
                    Command::EndRun(status) => {
                        self.run_end = Some(status);
                        if status != ExitStatus::Code(0) {
                            exits.extend(self.await_kills(exits.len()));
                        }
                    }
                    Command::Reconfigure(settings) => _ = self.settings.adopt(&settings),
                    Command::Finish => self.sources.take().into_iter().for_each(Sources::drain),
                }
            }
            if self.sources.is_none() {
                exits.extend(self.wait(Duration::ZERO));
            }
            self.step(&exits, run.filter(|_| self.mode == Mode::Private));
        }
        self.checkpointer.inspect(Checkpointer::close);
    }

    /// A launcher that gives up can exit before the ranks that it has killed. Gives their exits, after the `known`.
    fn await_kills(&mut self, known: usize) -> Vec<ProcessNumber> {
        let (end, mut exits) = (monotonic().after(KILL_GRACE), Vec::new());
        while known + exits.len() < self.job_table.running_processes() && monotonic() < end {
            exits.extend(self.wait(end.since(monotonic())));
            self.registry.waker.take();
        }
        exits
    }

    fn full_poll_due(&self) -> Nanos {
        let is_starting =
            !self.inventory.settled() && self.pace.last_full.since(self.started) < DRIVERS_START;
        let processes = self.job_table.running_processes();
        let is_changing = self.changed || is_starting || self.mode == Mode::Private && processes > 0;
        let urgency = match (self.job_table.jobs().any(|job| job.is_held_up()), is_changing) {
            _ if !self.job_commands.is_empty() => Urgency::Command,
            (true, true) => Urgency::DiagnosisAndChange,
            (true, false) => Urgency::Diagnosis,
            (false, true) => Urgency::Change,
            (false, false) => Urgency::Routine,
        };
        self.pace.full_poll_due(processes, urgency)
    }

    /// Looks at the rings if that is due, and publishes the threads' states if a query waits for them.
    /// Gives false if a full poll is needed instead.
    fn quick_poll(&mut self, now: Nanos) -> bool {
        if self.pace.check_due(self.job_table.running_processes()).is_some_and(|due| now >= due) {
            if self.job_table.is_filling() {
                return false;
            }
            self.pace.last_check = now;
        }
        if !std::mem::take(&mut self.wants_threads) || self.publisher.borrow().has_fresh_threads(now) {
            return true;
        }
        // A quick poll would leave out a process that has ended, whose threads would then show an older state.
        if self.changed {
            return false;
        }
        let Some(states) = self.job_table.quick_poll(&self.clock) else { return false };
        let snapshot = Snapshot {
            thread_states: Arc::new(states),
            threads_read: now,
            ..Snapshot::clone(&self.publisher.borrow())
        };
        self.publisher.send_replace(Arc::new(snapshot));
        true
    }

    /// Waits for a waker or an exit, and gives the processes that have exited, in the order of their deaths.
    fn wait(&mut self, mut limit: Duration) -> Vec<ProcessNumber> {
        const BATCH: usize = 256;
        let mut exits = Vec::new();
        loop {
            let mut events = Vec::with_capacity(BATCH);
            let timeout = std::mem::take(&mut limit).try_into().ok();
            let woken =
                epoll::wait(&self.wakers, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
            // A stop cuts the wait short. The exits during the stop must not seem to come after it.
            if woken == Err(rustix::io::Errno::INTR) {
                self.suspensions.was_interrupted = true;
                continue;
            }
            exits.extend(
                events
                    .iter()
                    .map(|event| event.data.u64())
                    .filter(|&key| key != WAKER_KEY)
                    .map(ProcessNumber),
            );
            if events.len() < BATCH {
                return exits;
            }
        }
    }

    fn step(&mut self, exits: &[ProcessNumber], run: Option<(Pid, Arc<str>)>) {
        let (last, previous_step) = (self.sources.is_none(), self.clock.now());
        self.clock.refine(self.mode == Mode::Service);
        let now = self.clock.now();
        let has_switched = self.suspensions.check(self.job_table.jobs_mut(), now);
        self.changed |= !exits.is_empty();
        let publishing = last || has_switched || now >= self.full_poll_due() || !self.quick_poll(now);
        let inventory = &self.drivers.latest();
        let new_inventory = publishing && !Arc::ptr_eq(inventory, &self.inventory);
        if new_inventory {
            (self.listings, self.inventory) = (listed::listings(inventory), Arc::clone(inventory));
        }
        let pods = self.pods.as_ref().and_then(PodWatch::latest);
        let poll = PollContext {
            pods: pods.as_deref(),
            clock: &self.clock,
            places: &self.places,
            stacks: &self.stacks,
            settings: &self.settings,
            events: &self.events,
            inventory,
            listings: &self.listings,
            period: self.pace.span(now),
            jobs: self.job_table.jobs().filter(|job| !job.running.is_empty()).count(),
            watching: now.since(previous_step) <= MAX_PAUSE,
            can_resolve: last || inventory.settled() || now.since(self.started) > DRIVERS_START,
            last,
        };

        if let Some((pid, command)) = run {
            self.job_table.open_run(Run::new(pid), command, &poll);
            self.sources.iter().for_each(|sources| sources.sweep(SweepScope::DescendantsOf(pid)));
            self.changed = true;
        }
        if self.is_run_cancelled {
            self.job_table.jobs_mut().for_each(|job| job.was_signalled = Some(true));
        }
        if let Some(status) = self.run_end.take() {
            for job in self.job_table.jobs_mut() {
                job.exits.command = job.lifecycle.launcher.map(|command| (command.pid, status));
            }
        }
        for &process_number in exits {
            self.job_table.end(
                process_number,
                ProcessExit { cause: ProcessEnd::Killed, just_now: poll.watching },
                &poll,
            );
        }
        // A command can register before it is named, so its segments wait until then.
        if self.job_table.resolver.is_some() {
            self.changed |= take_arrivals(&self.registry, &self.wakers, &mut self.job_table, &poll);
        }
        if !publishing {
            return;
        }
        let mut replies = Vec::new();
        if let Some(cgroups) = &self.cgroups {
            let commands = self.job_commands.drain(..);
            replies.extend(
                commands.map(|(command, reply)| (reply, self.job_table.execute(command, cgroups, &poll))),
            );
        }
        self.job_table.follow(&self.poller, self.cgroups.is_some(), &poll);
        if new_inventory {
            self.job_table.add_listed(&poll);
            self.meter.read(inventory, |pid, device, amount| self.job_table.charge(pid, device, amount));
        }
        self.job_table.memory.unwritten_jobs =
            self.checkpointer.as_ref().map(Checkpointer::unwritten_jobs).unwrap_or_default();
        let mut jobs = self.job_table.update(&poll);
        self.checkpointer
            .iter_mut()
            .for_each(|checkpointer| checkpointer.save_jobs(&jobs, &mut self.job_table, &poll));
        self.job_table.trim(&mut jobs, |job| {
            self.checkpointer.as_ref().is_none_or(|checkpointer| checkpointer.has(job))
        });
        if new_inventory {
            self.device_events.raise(&poll, &jobs);
        }
        self.checkpointer.iter_mut().for_each(|checkpointer| checkpointer.check(&poll));
        let events = self.events.publish(&self.clock, self.checkpointer.is_some());
        if let Some(checkpointer) = &self.checkpointer {
            checkpointer.save_events(events);
        }
        let (segments_accepted, refusals) = self.registry.counts();
        let mut node = Arc::clone(&self.publisher.borrow().node);
        let correction = self.clock.steady().correction;
        self.corrector.correct(correction, &mut jobs, &mut node, self.clock.wall(self.started));
        self.publisher.send_replace(Arc::new(Snapshot {
            taken: correction.apply(self.clock.wall(now)),
            node,
            devices: node::devices(inventory, &self.meter, self.job_table.jobs()),
            inventory: Arc::clone(inventory),
            jobs,
            pods: pods.clone(),
            registrations: self.job_table.registrations(),
            segments_accepted,
            refusals,
            jobs_forgotten: self.job_table.forgotten,
            thread_states: Arc::default(),
            threads_read: now,
            events: Arc::clone(&self.events.recent),
        }));
        replies.into_iter().for_each(|(reply, outcome)| _ = reply.send(outcome));
        (self.pace, self.changed, self.wants_threads) = (Pace::at(now), false, false);
    }
}

/// Hands new segments and notices to their jobs, and says whether there were any.
fn take_arrivals(
    registry: &Registry,
    wakers: &OwnedFd,
    job_table: &mut JobTable,
    poll: &PollContext,
) -> bool {
    let arrivals = registry.take_arrivals();
    let any = !arrivals.is_empty();
    let watch_exit = |process: Option<&mut Process>| {
        if let Some(process) = process
            && let key = EventData::new_u64(process.number().0)
            && let Some(watch) = process.watch_mut()
            && let ExitWatch::Pidfd(pidfd) = watch
            && epoll::add(wakers, pidfd, key, EventFlags::IN | EventFlags::ONESHOT).is_err()
        {
            *watch = ExitWatch::Polled;
        }
    };
    arrivals.segments.into_iter().for_each(|admitted| watch_exit(job_table.admit(admitted, poll)));
    arrivals.torch_ranks.into_iter().for_each(|rank| watch_exit(job_table.add_torch_rank(rank, poll)));
    for (sender, reason) in arrivals.refusals {
        job_table.note_refusal(&sender, reason, poll);
    }
    for (process, adapter) in arrivals.unmeasured {
        job_table.note_unmeasured(&process, adapter, poll);
    }
    arrivals.missed.iter().for_each(|missed| job_table.note_missed(missed));
    any
}
