//! Starts and stops the collector's thread.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::SystemTime;

use gputally_model::Nanos;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Resource, Rlimit};
use tokio::sync::watch;

use super::checkpointer::Checkpointer;
use super::corrected::TimeCorrector;
use super::device_events::DeviceEvents;
use super::energy::EnergyMeter;
use super::events::Events;
use super::job_table::JobTable;
use super::pace::Pace;
use super::suspension::SuspensionWatch;
use super::{Collector, WAKER_KEY};
use crate::commands::{self, Command};
use crate::config::{Config, Mode};
use crate::devices::Devices;
use crate::handles::Handles;
use crate::history::History;
use crate::jobs::{CgroupPoller, Cgroups, Resolver, slurm_gpu_order, waited_cpu};
use crate::kubernetes::{ApiServer, PodWatch};
use crate::os::steady_clock::serial_number;
use crate::os::{Clock, Pid};
use crate::places::Places;
use crate::segments::{Listeners, Registry, Sources, SweepScope};
use crate::settings::SlurmGpuOrder;
use crate::snapshot::{Node, Snapshot};
use crate::stacks::StackReader;

/// The other threads' end of the collector. Dropping it stops the collector and waits for that.
pub(crate) struct CollectorThread {
    thread: Option<JoinHandle<()>>,
    pub handles: Handles,
}

impl CollectorThread {
    pub fn start(
        listeners: Listeners,
        api_server: Option<Arc<ApiServer>>,
        config: Config,
    ) -> io::Result<Self> {
        let Config { runtime_dir, state_dir, mut settings, mode } = config;
        let state_dir = state_dir.filter(|_| settings.history.enabled);
        let opened = state_dir.map(|directory| History::start(directory, settings.history.clone()));
        let (history, restored) = opened.transpose()?.unzip();
        let restored = restored.unwrap_or_default();
        let registry = Arc::new(Registry::new()?);
        let wakers = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&wakers, &registry.waker, EventData::new_u64(WAKER_KEY), EventFlags::IN)?;
        let mut clock = restored.clock.map_or_else(Clock::new, Clock::continuing);
        let (sources, mut job_table) = (Sources::start(listeners, &registry)?, JobTable::default());
        // A run's CPU time counts from here.
        waited_cpu();
        let cgroups =
            (mode == Mode::Service).then(|| Arc::new(Cgroups::mounted().with_flux_user(&settings.jobs)));
        let poller = CgroupPoller::start(cgroups.clone().unwrap_or_default(), settings.jobs.survey_every)?;
        job_table.has_history = history.is_some();
        if let Some(cgroups) = &cgroups {
            raise_descriptor_limit();
            registry.lingering.start();
            job_table.memory.lingering = registry.lingering.clone();
            job_table.resolver = Some(Resolver::Node(Arc::clone(cgroups)));
            sources.sweep(SweepScope::Everyone);
        }
        let (device_events, damage) = DeviceEvents::resume(&restored.health);
        let drivers = Devices::start(&settings.devices, &damage);
        let sequence = serial_number(restored.latest_sequence, clock.wall(clock.now()));
        let (events, resuming) = (Events::new(sequence), !restored.jobs.is_empty());
        if resuming {
            clock.refine(true);
            sources.await_sweep();
        }
        let checkpointer =
            history.clone().map(|history| Checkpointer::new(history, restored, &mut job_table, &mut clock));
        let hostname = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hostname = settings.node_name.clone().unwrap_or_else(hostname);
        if settings.jobs.slurm_gpu_order == SlurmGpuOrder::Unknown {
            settings.jobs.slurm_gpu_order = slurm_gpu_order(&hostname);
        }
        let watch_pods = || PodWatch::start(&settings, &hostname, &runtime_dir, api_server.clone());
        let pods = (mode == Mode::Service).then(watch_pods).transpose()?;
        let node = Arc::new(Node { hostname, started: SystemTime::now() });
        let (publisher, snapshots) = watch::channel(Arc::new(Snapshot {
            events: Arc::clone(&events.recent),
            ..Snapshot::empty(node)
        }));
        let ((commands, inbox), (keep_alive, alive)) =
            (commands::channel(&registry.waker), watch::channel(()));
        let handles = Handles {
            snapshots,
            history,
            api_server,
            demangler: Arc::default(),
            commands,
            drivers: Arc::clone(&drivers),
            refusals: Arc::default(),
            alive,
        };
        let mut collector = Collector {
            registry,
            sources: Some(sources),
            wakers,
            events,
            checkpointer,
            settings,
            publisher,
            _alive: keep_alive,
            drivers,
            device_events,
            inventory: Arc::default(),
            listings: HashMap::new(),
            meter: EnergyMeter::default(),
            places: Places::start(),
            stacks: StackReader::default(),
            job_table,
            cgroups,
            poller,
            pods,
            job_commands: Vec::new(),
            wants_threads: false,
            mode,
            started: clock.now(),
            pace: Pace::at(clock.now()),
            changed: true,
            run_end: None,
            is_run_cancelled: false,
            suspensions: SuspensionWatch::default(),
            clock,
            corrector: TimeCorrector::default(),
        };
        if resuming {
            // No client may see a snapshot that lacks the resumed jobs.
            collector.pace = Pace::at(Nanos(0));
            collector.step(&[], None);
        }
        let thread =
            std::thread::Builder::new().name("collector".into()).spawn(move || collector.run(&inbox))?;
        Ok(Self { thread: Some(thread), handles })
    }

    pub fn name_run(&self, pid: Pid, command: &str) {
        raise_descriptor_limit();
        self.handles.commands.send(Command::NameRun(pid, command.into()));
    }

    /// Returns once the last snapshot is published.
    pub fn finish(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.handles.commands.send(Command::Finish);
            let _ = thread.join();
        }
    }
}

impl Drop for CollectorThread {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Each process takes two descriptors.
fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
