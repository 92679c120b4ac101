//! The poller process: it loads one vendor's driver and reports to the daemon on its standard input,
//! which is a socket.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use gputally_model::report::Vendor;
use rustix::process::Signal;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::driver::{Driver, Identity, Report, Sample, Slot, Stopped, Task, locked, monotonic};
use super::{amd, nvidia};

const PERIOD: Duration = Duration::from_secs(1);

/// Listing processes takes a driver-wide lock for milliseconds, so it is done less often.
const ROUNDS_PER_PROCESS_LIST: usize = 2;

/// Counts of memory errors are slow to fetch, and rarely change.
const ROUNDS_PER_WEAR: usize = 6;

/// The whole life of a poller process. Call it before any thread is started.
pub fn poller_main() -> ExitCode {
    let mut input = io::stdin().lock();
    let Some((task, daemon)) = connect(&mut input) else {
        eprintln!("gputally: only the daemon starts this command; to see the devices, use `gputally gpus`");
        return ExitCode::FAILURE;
    };
    if let Err(error) = confine() {
        daemon.stop(Stopped::Failed(format!("the poller cannot give up its privileges: {error}")));
    }
    let told = daemon.clone();
    std::panic::set_hook(Box::new(move |panic| told.stop(Stopped::Failed(format!("the poller {panic}")))));
    thread::spawn(move || {
        daemon.stop(match task.vendor {
            Vendor::Nvidia => poll::<nvidia::Nvidia>(&task, &daemon),
            #[cfg(feature = "rocm-smi")]
            Vendor::Amd if task.amd_backend == crate::settings::AmdBackend::RocmSmi => {
                poll::<super::rocm_smi::RocmSmi>(&task, &daemon)
            }
            Vendor::Amd => poll::<amd::Amd>(&task, &daemon),
        })
    });
    // This thread makes no driver call, so it always sees the daemon hang up.
    let _ = io::copy(&mut input, &mut io::sink());
    leave()
}

fn connect(input: &mut io::StdinLock) -> Option<(Task, Arc<Daemon>)> {
    let socket = UnixStream::from(input.as_fd().try_clone_to_owned().ok()?);
    socket.peer_addr().ok()?;
    let task = serde_json::from_str(&input.lines().next()?.ok()?).ok()?;
    Some((task, Arc::new(Daemon(Mutex::new(socket)))))
}

/// Threads inherit all of this. Emptying the permitted set empties the ambient one too.
fn confine() -> io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(rustix::thread::set_name(c"gputally-poll")?)
}

/// Ends the process without a vendor library's exit handlers, which can wait for a hung call.
#[allow(unsafe_code)]
fn leave() -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(0) }
}

struct Daemon(Mutex<UnixStream>);

impl Daemon {
    fn tell(&self, report: &Report) {
        let Ok(mut line) = serde_json::to_vec(report) else { return };
        line.push(b'\n');
        if locked(&self.0).write_all(&line).is_err() {
            leave();
        }
    }

    fn stop(&self, why: Stopped) -> ! {
        self.tell(&Report::Stopped(why));
        leave()
    }
}

/// Keeps one thread for each slot, and asks each for a round. A thread that hangs holds up no other.
fn poll<D: Driver>(task: &Task, daemon: &Arc<Daemon>) -> Stopped {
    let driver = match D::open(task) {
        Ok(driver) => Arc::new(driver),
        Err(stopped) => return stopped,
    };
    daemon.tell(&Report::Loaded(driver.version()));
    let (source, told) = (driver.clone(), daemon.clone());
    thread::spawn(move || {
        while let Some(alarm) = source.next_alarm() {
            told.tell(&Report::Alarm(alarm));
        }
    });
    let mut workers: BTreeMap<Slot, SyncSender<()>> = BTreeMap::new();
    loop {
        if let Some(reason) = driver.spoiled() {
            return Stopped::Failed(format!("{reason}; the library is being loaded again"));
        }
        let slots = match driver.slots() {
            Ok(slots) => slots,
            Err(fault) => return Stopped::Failed(format!("cannot list the cards: {}", fault.reason)),
        };
        daemon.tell(&Report::Slots(slots.clone()));
        for slot in slots {
            let worker = workers.entry(slot.clone()).or_insert_with(|| {
                let (ask, asked) = mpsc::sync_channel(1);
                let (driver, daemon) = (driver.clone(), daemon.clone());
                thread::spawn(move || serve(&*driver, &slot, &asked, &daemon));
                ask
            });
            let _ = worker.try_send(());
        }
        thread::sleep(PERIOD);
    }
}

fn serve(driver: &impl Driver, slot: &Slot, asked: &Receiver<()>, daemon: &Daemon) {
    // Each device counts its own rounds, so that its first sample is whole.
    let mut rounds = BTreeMap::<String, usize>::new();
    for () in asked {
        let (identities, devices) = match driver.devices(slot) {
            Ok(devices) => (Ok(devices.iter().map(|(identity, _)| identity.clone()).collect()), devices),
            Err(fault) => (Err(fault), Vec::new()),
        };
        daemon.tell(&Report::Devices(slot.clone(), identities));
        rounds.retain(|id, _| devices.iter().any(|(identity, _)| identity.id == *id));
        for (Identity { id, .. }, device) in devices {
            let round = *rounds.entry(id.clone()).and_modify(|round| *round += 1).or_default();
            let began = monotonic();
            let processes = round.is_multiple_of(ROUNDS_PER_PROCESS_LIST).then(|| driver.processes(&device));
            let sensors = driver.sensors(&device);
            let wear = round.is_multiple_of(ROUNDS_PER_WEAR).then(|| driver.wear(&device));
            let sample = Sample { id, began, sensors, processes, wear };
            daemon.tell(&Report::Sample(Box::new(sample)));
        }
        daemon.tell(&Report::Done(slot.clone()));
    }
}
