//! The collector: the one thread that owns mutable state, and turns it into snapshots.

mod archive;
mod census;
mod corrected;
mod device_events;
mod energy;
mod events;
#[cfg(test)]
mod fuzz;
mod holdings;
mod job;
mod judge;
mod listed;
mod marks;
mod node;
mod pace;
mod process;
mod regions;
mod registrar;
mod roster;
mod table;
mod tenure;
mod unregistered;
mod usage;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use gputally_model::report::ProcessEnd;
use gputally_model::{Nanos, ProcessNumber};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Resource, Rlimit};
use tokio::sync::watch;

use self::archive::Archive;
use self::corrected::Corrector;
use self::device_events::DeviceEvents;
use self::energy::Meter;
use self::events::Events;
use self::listed::Listing;
use self::pace::{LONGEST_PAUSE, Pace, Urge};
use self::process::Ending;
use self::registrar::Office;
pub(crate) use self::registrar::{Declined, Petition, Registrar};
use self::roster::Roster;
use crate::devices::{Devices, Inventory};
use crate::history::History;
use crate::jobs::{self, Pid, Run};
use crate::segments::{Clock, Listeners, Registry, Scope, Sources, Watch, monotonic};
use crate::settings::Settings;
use crate::snapshot::Node;
use crate::{Config, Mode, Snapshot};

/// How long device entries wait for the drivers' first round, which may change their IDs.
const DRIVERS_START: Duration = Duration::from_secs(5);
/// The key of the registry's bell among the pidfds, whose keys are serials from 1 up.
const BELL: u64 = 0;

/// What holds for every reading in one turn of the collector.
struct Round<'a> {
    clock: &'a Clock,
    settings: &'a Settings,
    events: &'a Events,
    inventory: &'a Inventory,
    listings: &'a HashMap<Pid, Vec<Listing>>,
    /// The time since the last reading, less any for which the daemon was stopped.
    period: Duration,
    /// The collector has been running since its last turn.
    watching: bool,
    /// Device IDs are final.
    can_resolve: bool,
    /// No snapshot will follow this one.
    last: bool,
}

enum Order {
    NameRun(Pid, Arc<str>),
    Reconfigure(Box<Settings>),
    Finish,
}

/// The other threads' end of the collector. Dropping it stops the collector and waits for that.
pub(crate) struct Handle {
    orders: mpsc::Sender<Order>,
    registry: Arc<Registry>,
    thread: Option<JoinHandle<()>>,
    pub snapshots: watch::Receiver<Arc<Snapshot>>,
}

impl Handle {
    pub fn start(listeners: Listeners, config: Config) -> io::Result<Self> {
        let Config { state_dir, settings, mode, .. } = config;
        let state_dir = state_dir.filter(|_| settings.history.enabled);
        let opened = state_dir.map(|directory| History::start(directory, settings.history.clone()));
        let (history, restored) = opened.transpose()?.unzip();
        let restored = restored.unwrap_or_default();
        let registry = Arc::new(Registry::new()?);
        let wakers = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&wakers, &registry.bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let mut clock = restored.clock.map_or_else(Clock::new, Clock::continuing);
        let (sources, mut roster) = (Sources::start(listeners, &registry)?, Roster::default());
        let (office, registrar) = Office::open(&registry, mode == Mode::Service, &settings.jobs)?;
        if let Some(cgroups) = &office.cgroups {
            raise_descriptor_limit();
            roster.resolvers = jobs::resolvers(cgroups);
            sources.sweep(Scope::Everyone);
        }
        let (device_events, damage) = DeviceEvents::resume(&restored.health);
        let drivers = Devices::start(&settings.devices, &damage);
        let sequence = events::serial_number(restored.latest_sequence, clock.wall(clock.now()));
        let (events, resuming) = (Events::new(sequence), !restored.jobs.is_empty());
        if resuming {
            clock.refine(true);
            sources.await_sweep();
        }
        let archive = history.clone().map(|history| Archive::new(history, restored, &mut roster, &mut clock));
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (alive, life) = watch::channel(());
        let node = Arc::new(Node {
            hostname,
            started: SystemTime::now(),
            registrar,
            history,
            drivers: drivers.control(),
            refusals: Arc::default(),
            life,
        });
        let (publisher, snapshots) = watch::channel(Arc::new(Snapshot {
            events: Arc::clone(&events.recent),
            ..Snapshot::empty(node)
        }));
        let (orders, inbox) = mpsc::channel();
        let mut collector = Collector {
            registry: Arc::clone(&registry),
            sources: Some(sources),
            wakers,
            events,
            archive,
            settings,
            inbox,
            publisher,
            _alive: alive,
            drivers,
            device_events,
            inventory: Arc::default(),
            listings: HashMap::new(),
            meter: Meter::default(),
            roster,
            office,
            mode,
            started: clock.now(),
            pace: Pace::at(clock.now()),
            changed: true,
            clock,
            corrector: Corrector::default(),
        };
        if resuming {
            // No client may see a snapshot without the jobs that go on.
            collector.pace = Pace::at(Nanos(0));
            collector.turn(&[], None);
        }
        let thread = std::thread::Builder::new().name("collector".into()).spawn(move || collector.run())?;
        Ok(Self { orders, registry, thread: Some(thread), snapshots })
    }

    pub fn name_run(&self, pid: Pid, command: &str) {
        raise_descriptor_limit();
        self.order(Order::NameRun(pid, command.into()));
    }

    pub fn reconfigure(&self, settings: Settings) {
        self.order(Order::Reconfigure(Box::new(settings)));
    }

    /// Returns once the last snapshot is published.
    pub fn finish(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.order(Order::Finish);
            let _ = thread.join();
        }
    }

    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        self.registry.bell.ring();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Each process takes two descriptors.
fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

struct Collector {
    registry: Arc<Registry>,
    /// `None` once it is finishing.
    sources: Option<Sources>,
    /// The registry's bell and every running process's pidfd.
    wakers: OwnedFd,
    events: Events,
    settings: Settings,
    archive: Option<Archive>,
    inbox: mpsc::Receiver<Order>,
    publisher: watch::Sender<Arc<Snapshot>>,
    _alive: watch::Sender<()>,
    drivers: Devices,
    device_events: DeviceEvents,
    inventory: Arc<Inventory>,
    listings: HashMap<Pid, Vec<Listing>>,
    meter: Meter,
    roster: Roster,
    office: Office,
    clock: Clock,
    corrector: Corrector,
    mode: Mode,
    started: Nanos,
    pace: Pace,
    /// Something has happened since the last reading.
    changed: bool,
}

impl Collector {
    fn run(mut self) {
        while self.sources.is_some() {
            let due = self.glance_due().into_iter().fold(self.reading_due(), Nanos::min);
            let mut exits = self.wait(due.since(monotonic()));
            self.registry.bell.answer();
            let mut run = None;
            for order in self.inbox.try_iter() {
                match order {
                    Order::NameRun(pid, command) => run = Some((pid, command)),
                    Order::Reconfigure(settings) => self.settings = *settings,
                    Order::Finish => self.sources.take().into_iter().for_each(Sources::drain),
                }
            }
            if self.sources.is_none() {
                exits.extend(self.wait(Duration::ZERO));
            }
            self.turn(&exits, run.filter(|_| self.mode == Mode::Private));
        }
        self.archive.inspect(Archive::close);
    }

    fn reading_due(&self) -> Nanos {
        let is_starting = !self.inventory.settled() && self.pace.read.since(self.started) < DRIVERS_START;
        let processes = self.roster.running_processes();
        let urge = match self.changed || is_starting || self.mode == Mode::Private && processes > 0 {
            _ if self.office.has_orders() => Urge::Order,
            true => Urge::News,
            false => Urge::Routine,
        };
        self.pace.reading_due(processes, urge)
    }

    fn glance_due(&self) -> Option<Nanos> {
        self.pace.glance_due(self.roster.running_processes())
    }

    /// Publishes the threads' states if that is due. Says false if only a reading will do.
    fn glance(&mut self, now: Nanos) -> bool {
        if self.glance_due().is_none_or(|due| now < due) {
            return true;
        }
        // It would leave out a process that has ended, whose threads would then show an older state.
        if self.changed {
            return false;
        }
        let Some(glance) = self.roster.glance(&self.clock) else { return false };
        let snapshot = Snapshot { glance: Arc::new(glance), ..Snapshot::clone(&self.publisher.borrow()) };
        self.publisher.send_replace(Arc::new(snapshot));
        self.pace.looked = now;
        true
    }

    /// Waits for news, and gives the processes that have exited.
    fn wait(&self, mut limit: Duration) -> Vec<ProcessNumber> {
        const BATCH: usize = 256;
        let mut exits = Vec::new();
        loop {
            let mut events = Vec::with_capacity(BATCH);
            let timeout = std::mem::take(&mut limit).try_into().ok();
            let _ = epoll::wait(&self.wakers, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
            exits.extend(
                events.iter().map(|event| event.data.u64()).filter(|&key| key != BELL).map(ProcessNumber),
            );
            if events.len() < BATCH {
                return exits;
            }
        }
    }

    fn turn(&mut self, exits: &[ProcessNumber], run: Option<(Pid, Arc<str>)>) {
        let (last, previous_turn) = (self.sources.is_none(), self.clock.now());
        self.clock.refine(self.mode == Mode::Service);
        let now = self.clock.now();
        let publishing = last || now >= self.reading_due() || !self.glance(now);
        let inventory = &self.drivers.latest();
        let new_inventory = publishing && !Arc::ptr_eq(inventory, &self.inventory);
        if new_inventory {
            (self.listings, self.inventory) = (listed::listings(inventory), Arc::clone(inventory));
        }
        let round = Round {
            clock: &self.clock,
            settings: &self.settings,
            events: &self.events,
            inventory,
            listings: &self.listings,
            period: self.pace.span(now),
            watching: now.since(previous_turn) <= LONGEST_PAUSE,
            can_resolve: last || inventory.settled() || now.since(self.started) > DRIVERS_START,
            last,
        };

        if let Some((pid, command)) = run {
            self.roster.open_run(Run::new(pid), command, &round);
            self.sources.iter().for_each(|sources| sources.sweep(Scope::DescendantsOf(pid)));
            self.changed = true;
        }
        for &serial in exits {
            self.roster.end(serial, Ending { cause: ProcessEnd::Killed, just_now: round.watching }, &round);
            self.changed = true;
        }
        // A command can register before it is named, so its segments wait until then.
        if !self.roster.resolvers.is_empty() {
            self.changed |= take_arrivals(&self.registry, &self.wakers, &mut self.roster, &round);
        }
        if !publishing {
            return;
        }
        self.office.work(&mut self.roster, &round);
        if new_inventory {
            self.roster.add_listed(&round);
            self.meter.read(inventory, |pid, device, amount| self.roster.charge(pid, device, amount));
        }
        let mut jobs = self.roster.update(&round, self.archive.as_mut());
        if new_inventory {
            self.device_events.raise(&round, &jobs);
        }
        self.archive.iter_mut().for_each(|archive| archive.check(&round));
        let events = self.events.publish(&self.clock, self.archive.is_some());
        if let Some(archive) = &self.archive {
            archive.save_events(events);
        }
        let (segments_accepted, refusals) = self.registry.counts();
        let mut node = Arc::clone(&self.publisher.borrow().node);
        let correction = self.clock.steady().correction;
        self.corrector.correct(correction, &mut jobs, &mut node, self.clock.wall(self.started));
        self.publisher.send_replace(Arc::new(Snapshot {
            taken: correction.apply(self.clock.wall(now)),
            node,
            devices: node::devices(inventory, &self.meter, self.roster.jobs()),
            inventory: Arc::clone(inventory),
            jobs,
            registrations: self.roster.registrations(),
            segments_accepted,
            refusals,
            jobs_forgotten: self.roster.forgotten,
            glance: Arc::default(),
            events: Arc::clone(&self.events.recent),
        }));
        self.office.reply();
        (self.pace, self.changed) = (Pace::at(now), false);
    }
}

/// Gives what has arrived to its jobs, and says whether there was anything.
fn take_arrivals(registry: &Registry, wakers: &OwnedFd, roster: &mut Roster, round: &Round) -> bool {
    let arrivals = registry.take_arrivals();
    let any = !arrivals.is_empty();
    for admitted in arrivals.segments {
        if let Some(process) = roster.admit(admitted, round)
            && let key = EventData::new_u64(process.serial().0)
            && let Some(watch) = process.watch_mut()
            && let Watch::Pidfd(pidfd) = watch
            && epoll::add(wakers, pidfd, key, EventFlags::IN | EventFlags::ONESHOT).is_err()
        {
            *watch = Watch::Polled;
        }
    }
    for (sender, reason) in arrivals.refusals {
        roster.note_refusal(&sender, reason, round);
    }
    for (process, adapter) in arrivals.unmeasured {
        roster.note_unmeasured(&process, adapter, round);
    }
    arrivals.missed.iter().for_each(|missed| roster.note_missed(missed));
    any
}
