//! The poller process: it loads one vendor's driver and reports to the daemon on its standard input,
//! which is a socket.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use gputally_model::report::Vendor;

use super::driver::{Driver, GpuSample, GpuSlot, PollerConfig, PollerMessage, StopReason};
use super::{amd, nvidia};
use crate::os::{drop_privileges, lock, monotonic, socket_to_daemon};

const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Listing processes takes a driver-wide lock for milliseconds, so it is done less often.
const ROUNDS_PER_PROCESS_LIST: usize = 2;

/// Counts of memory errors are slow to fetch, and rarely change.
const ROUNDS_PER_MEMORY_HEALTH: usize = 6;

/// The main function of a poller process. Call it before any thread is started.
pub fn poller_main() -> ExitCode {
    let mut input = io::stdin().lock();
    let Some((config, daemon)) = connect(&mut input) else {
        eprintln!("gputally: only the daemon starts this command; to see the devices, use `gputally gpus`");
        return ExitCode::FAILURE;
    };
    if let Err(error) = drop_privileges(c"gputally-poll") {
        daemon.stop(StopReason::Failed(format!("the poller cannot give up its privileges: {error}")));
    }
    std::panic::set_hook(Box::new(|panic| daemon.stop(StopReason::Failed(format!("the poller {panic}")))));
    thread::spawn(move || {
        daemon.stop(match config.vendor {
            Vendor::Nvidia => poll::<nvidia::Nvidia>(&config, daemon),
            #[cfg(feature = "rocm-smi")]
            Vendor::Amd if config.amd_backend == crate::settings::AmdBackend::RocmSmi => {
                poll::<super::rocm_smi::RocmSmi>(&config, daemon)
            }
            Vendor::Amd => poll::<amd::Amd>(&config, daemon),
        })
    });
    // This thread makes no driver call, so it always sees the daemon hang up.
    let _ = io::copy(&mut input, &mut io::sink());
    exit_now()
}

fn connect(input: &mut io::StdinLock) -> Option<(PollerConfig, &'static DaemonLink)> {
    let socket = socket_to_daemon()?;
    let config = serde_json::from_str(&input.lines().next()?.ok()?).ok()?;
    Some((config, Box::leak(Box::new(DaemonLink(Mutex::new(socket))))))
}

/// Ends the process without a vendor library's exit handlers, which can wait for a hung call.
#[allow(unsafe_code)]
fn exit_now() -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(0) }
}

struct DaemonLink(Mutex<UnixStream>);

impl DaemonLink {
    fn send(&self, message: &PollerMessage) {
        let Ok(mut line) = serde_json::to_vec(message) else { return };
        line.push(b'\n');
        if lock(&self.0).write_all(&line).is_err() {
            exit_now();
        }
    }

    fn stop(&self, why: StopReason) -> ! {
        self.send(&PollerMessage::Stopped(why));
        exit_now()
    }
}

/// Keeps one thread for each slot, and asks each to poll once a period. A thread that hangs holds up no other.
fn poll<D: Driver>(config: &PollerConfig, daemon: &'static DaemonLink) -> StopReason {
    let report = Box::leak(Box::new(|xid| daemon.send(&PollerMessage::Xid(xid))));
    let driver = match D::open(config, report) {
        Ok(driver) => Arc::new(driver),
        Err(stopped) => return stopped,
    };
    daemon.send(&PollerMessage::Loaded(driver.version()));
    let mut workers: BTreeMap<GpuSlot, SyncSender<()>> = BTreeMap::new();
    loop {
        let slots = match driver.slots() {
            Ok(slots) => slots,
            Err(stopped) => return stopped,
        };
        daemon.send(&PollerMessage::Slots(slots.clone()));
        for slot in slots {
            let worker = workers.entry(slot.clone()).or_insert_with(|| {
                let (trigger, triggers) = mpsc::sync_channel(1);
                let driver = driver.clone();
                thread::spawn(move || poll_slot(&*driver, &slot, &triggers, daemon));
                trigger
            });
            let _ = worker.try_send(());
        }
        thread::sleep(POLL_PERIOD);
    }
}

fn poll_slot(driver: &impl Driver, slot: &GpuSlot, triggers: &Receiver<()>, daemon: &DaemonLink) {
    // Each device counts its own rounds, so that its first sample is complete.
    let mut rounds = BTreeMap::<_, usize>::new();
    for () in triggers {
        let devices = driver.devices(slot);
        let infos = devices.as_ref().map(|all| all.iter().map(|(info, _)| info.clone()).collect());
        daemon.send(&PollerMessage::Devices(slot.clone(), infos.map_err(Clone::clone)));
        let devices = devices.unwrap_or_default();
        rounds.retain(|id, _| devices.iter().any(|(identity, _)| identity.id == *id));
        for (info, device) in devices {
            let round = *rounds.entry(info.id.clone()).and_modify(|round| *round += 1).or_default();
            let began = monotonic();
            let processes = round.is_multiple_of(ROUNDS_PER_PROCESS_LIST).then(|| driver.processes(&device));
            let sensors = driver.sensors(&info, &device);
            let memory_health =
                round.is_multiple_of(ROUNDS_PER_MEMORY_HEALTH).then(|| driver.memory_health(&info, &device));
            let sample = GpuSample { id: info.id, began, sensors, processes, memory_health };
            daemon.send(&PollerMessage::Sample(Box::new(sample)));
        }
        daemon.send(&PollerMessage::Done(slot.clone()));
    }
}
