//! The NVIDIA back end, and the life of a poller process.

mod health;
mod mig;
mod readings;
mod release;

use std::fs;
use std::process::Command;

use gputally_proto::v1::RegisterJobRequest;
use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, getpgid};
use serde_json::json;

use super::fake_nvml::{FakeNvml, GPU_IS_LOST, NOT_SUPPORTED, NVML, VERSION_MISMATCH, uuid};
use super::{
    LOST, OK, READINGS, STALE, UNSUPPORTED, assert_readings, backend_in, call, device_in, device_when,
    processes, text,
};
use crate::support::{
    Daemon, Need, Running, Value, case, finish, items, number, repo, scratch, shim, tools, wait_for,
};

const NVIDIA: &str = "VENDOR_NVIDIA";
const TOTAL: Option<f64> = Some(17_179_869_184.0);

/// Above the kernel's limit, so that it is no real process.
const PID: u32 = 5_000_001;

pub fn cases() -> Vec<Trial> {
    let own = vec![
        case!(nvidias_own_client_reads_the_fake, NVML, Need::Tool("venv/bin/python")),
        case!(planted_values_are_shown, NVML),
        case!(unsupported_and_all_ones_are_not_numbers, NVML),
        case!(every_kind_of_process_is_listed_while_the_list_grows, NVML),
        case!(a_hung_gpu_holds_up_neither_the_others_nor_shutdown, NVML),
        case!(a_crash_is_named_and_survived, NVML),
        case!(a_lost_gpu_stays_listed_and_the_others_keep_their_ids, NVML),
        case!(a_failed_start_is_named_once_and_tried_again, NVML),
        case!(the_poller_is_confined_and_dies_with_the_daemon, NVML),
        case!(a_named_library_that_cannot_load_is_reported),
    ];
    [own, health::cases(), mig::cases(), readings::cases(), release::cases()].into_iter().flatten().collect()
}

/// A job of one process, which the driver lists on a device.
struct GpuJob {
    process: Running,
    job: String,
}

impl GpuJob {
    /// `device` is its name in the script.
    fn on(device: &str, fake: &FakeNvml, daemon: &Daemon) -> Self {
        let process = Running::start(&mut Command::new("cat"));
        let job =
            register(daemon, device, RegisterJobRequest { pid: Some(process.pid()), ..Default::default() });
        fake.set(&format!("{device}.compute {}:64", process.pid()));
        daemon.process_when(process.pid(), |listed| {
            listed["jobId"] == job && !items(&listed["devices"]).is_empty()
        });
        Self { process, job }
    }

    fn pid(&self) -> u32 {
        self.process.pid()
    }
}

/// Gives the job's ID.
fn register(daemon: &Daemon, name: &str, request: RegisterJobRequest) -> String {
    let (id, uid) = (format!("test:{name}"), Some(rustix::process::geteuid().as_raw()));
    let request = RegisterJobRequest { id: id.clone(), uid, ..request };
    call(daemon, async |client| client.register_job(request).await).unwrap();
    id
}

/// For a device, or an event of one.
fn has_health(holder: &Value, state: &str) -> bool {
    holder["health"]["state"] == format!("HEALTH_STATE_{state}")
}

/// Waits until the device's health is in this state, for a reason that contains `reason`.
#[track_caller]
fn device_that_is(daemon: &Daemon, id: &str, state: &str, reason: &str) -> Value {
    device_when(daemon, id, |device| {
        has_health(device, state) && text(&device["health"]["reason"]).contains(reason)
    })
}

/// Waits for `count` events of a kind, and fails if there are more.
#[track_caller]
fn events_when(daemon: &Daemon, kind: &str, count: usize) -> Vec<Value> {
    let events = wait_for(&format!("{count} events of {kind}"), || {
        let mut events = items(&daemon.query(&["events"])["events"]).to_vec();
        events.retain(|event| event["kind"] == format!("EVENT_KIND_{kind}"));
        (events.len() >= count).then_some(events)
    });
    assert_eq!(events.len(), count, "{events:#?}");
    events
}

fn nvidias_own_client_reads_the_fake() {
    let (fake, directory) = (FakeNvml::with_cards(2), scratch());
    fake.set("1.compute 41:4096 42:8192");
    fs::copy(FakeNvml::library(), directory.path().join("libnvidia-ml.so.1")).unwrap();
    let mut client = Command::new(tools("venv/bin/python"));
    client.arg(repo("tests/workloads/nvml_client.py")).env("LD_LIBRARY_PATH", directory.path());
    let expected = json!({
        "uuid": uuid(1), "name": "Fake T4", "pci": "00000000:1B:00.0", "minor": 3, "utilization": 17,
        "memory": [1024, 17_179_869_184_u64], "power": 71500, "temperature": 61, "processes": [[41, 4096], [42, 8192]],
    });
    assert_eq!(finish(fake.script(&mut client)).succeeded().accounts()[1], expected);
}

fn planted_values_are_shown() {
    let fake = FakeNvml::with_cards(2);
    let daemon = fake.daemon();
    let [first, second] = [0, 1].map(|card| device_in(&daemon, &uuid(card), OK, ""));
    assert_readings(&first, [Some(0.07), Some(24.0), TOTAL, Some(70.5), Some(60.0)]);
    assert_readings(&second, [Some(0.17), Some(1024.0), TOTAL, Some(71.5), Some(61.0)]);
    assert_eq!(
        [&second["pciAddress"], &second["name"], &second["vendor"]],
        ["0000:1b:00.0", "Fake T4", NVIDIA]
    );
    assert_eq!(
        [&first["index"], &first["minorNumber"], &second["index"], &second["minorNumber"]],
        [0, 2, 1, 3]
    );

    let table = finish(daemon.client().arg("gpus")).succeeded().stdout;
    assert!(table.lines().any(|row| row.contains(&uuid(1)) && row.contains("17%")), "{table}");
    fake.set("0.utilization 0");
    device_when(&daemon, &uuid(0), |device| device["utilization"]["value"].as_f64() == Some(0.0));
}

fn unsupported_and_all_ones_are_not_numbers() {
    let fake = FakeNvml::with_cards(2);
    fake.set(&format!("0.utilization {NOT_SUPPORTED}\n0.memory {NOT_SUPPORTED}\n0.compute {NOT_SUPPORTED}"));
    fake.set(&format!("1.utilization 0xffff\n1.temperature 0xffffffff\n1.memory {} 4096", u64::MAX));
    let daemon = fake.daemon();
    let [first, second] = [0, 1].map(|card| device_in(&daemon, &uuid(card), UNSUPPORTED, ""));
    assert_readings(&first, [None, None, None, Some(70.5), Some(60.0)]);
    assert_readings(&second, [None, None, Some(4096.0), Some(71.5), None]);
    assert_eq!([&first["processCount"]["status"], &second["processCount"]["status"]], [UNSUPPORTED, OK]);

    let table = finish(daemon.client().arg("gpus")).succeeded().stdout;
    let row = table.lines().find(|row| row.contains(&uuid(0))).unwrap();
    assert!(row.contains("n/a") && !row.contains('%'), "{table}");
}

fn every_kind_of_process_is_listed_while_the_list_grows() {
    let fake = FakeNvml::with_cards(1);
    let (client, drawer) = (PID + 200, PID + 201);
    let computing: Vec<_> = (PID..client).map(|pid| format!("{pid}:100")).collect();
    fake.set(&format!("0.growing yes\n0.compute {}", computing.join(" ")));
    fake.set(&format!("0.mps {client}:200\n0.graphics {PID}:100 {drawer}:{}", u64::MAX));
    let mut expected: Vec<_> = (PID..client).map(|pid| (f64::from(pid), Some(100.0))).collect();
    expected.extend([(f64::from(client), Some(200.0)), (f64::from(drawer), None)]);
    assert_eq!(processes(&device_in(&fake.daemon(), &uuid(0), OK, "")), expected);
}

fn a_hung_gpu_holds_up_neither_the_others_nor_shutdown() {
    let fake = FakeNvml::with_cards(3);
    fake.set("2.power hang");
    let mut daemon = fake.daemon();
    device_in(&daemon, &uuid(1), OK, "");
    fake.set("1.power hang");

    let hung = device_in(&daemon, &uuid(1), STALE, "does not answer");
    assert_eq!(hung["utilization"]["value"], 0.17);
    assert!(number(&hung["utilization"]["ageSeconds"]) >= 5.0, "{hung}");
    assert!(device_in(&daemon, &uuid(2), STALE, "does not answer")["utilization"]["value"].is_null());
    assert!(backend_in(&daemon, NVIDIA, "BACKEND_STATE_DEGRADED").contains("does not answer"));
    fake.set("0.utilization 99\n1.power 1000");
    device_when(&daemon, &uuid(0), |device| device["utilization"]["value"] == 0.99);
    device_in(&daemon, &uuid(1), OK, "");

    let [poller] = fake.starts()[..] else { panic!("the poller was restarted") };
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());
    wait_until_dead(poller);
}

fn a_crash_is_named_and_survived() {
    let fake = FakeNvml::with_cards(1);
    let daemon = fake.daemon();
    device_in(&daemon, &uuid(0), OK, "");
    fake.set("0.temperature crash");
    let device = device_in(&daemon, &uuid(0), STALE, "SIGSEGV");
    assert!(number(&device["utilization"]["ageSeconds"]) > 0.0, "{device}");
    assert!(backend_in(&daemon, NVIDIA, "BACKEND_STATE_FAILED").contains("SIGSEGV"));
    fake.set("0.temperature 33");
    assert_eq!(number(&device_in(&daemon, &uuid(0), OK, "")["temperatureCelsius"]["value"]), 33.0);
}

fn a_lost_gpu_stays_listed_and_the_others_keep_their_ids() {
    let fake = FakeNvml::with_cards(4);
    let daemon = fake.daemon();
    device_in(&daemon, &uuid(2), OK, "");
    fake.set(&format!("2.handle {GPU_IS_LOST}"));
    device_in(&daemon, &uuid(2), LOST, "fallen off the bus");

    fake.set("cards 0 1 3");
    let moved = device_when(&daemon, &uuid(3), |device| {
        device["index"] == 2 && device["utilization"]["status"] == OK
    });
    assert_eq!(moved["utilization"]["value"], 0.37);
    let lost = device_in(&daemon, &uuid(2), LOST, "fallen off the bus");
    assert!(
        READINGS.iter().all(|name| lost[name]["status"] == LOST && lost[name]["value"].is_null()),
        "{lost}"
    );
    assert!(backend_in(&daemon, NVIDIA, "BACKEND_STATE_DEGRADED").contains(&uuid(2)));
}

fn a_failed_start_is_named_once_and_tried_again() {
    let fake = FakeNvml::with_cards(1);
    fake.set(&format!("init {VERSION_MISMATCH}"));
    let daemon = fake.daemon();
    assert!(backend_in(&daemon, NVIDIA, "BACKEND_STATE_FAILED").contains("version mismatch"));
    wait_for("three tries", || (fake.starts().len() >= 3).then_some(()));
    fake.set("init ok");
    device_in(&daemon, &uuid(0), OK, "");
    backend_in(&daemon, NVIDIA, "BACKEND_STATE_ACTIVE");
    assert_eq!(daemon.log().matches("version mismatch").count(), 1, "{}", daemon.log());
}

fn the_poller_is_confined_and_dies_with_the_daemon() {
    let fake = FakeNvml::with_cards(1);
    fake.set("init hang");
    let daemon = fake.daemon_with(|command| {
        command.envs(["LD_PRELOAD", "CUDA_INJECTION64_PATH"].map(|name| (name, shim())));
    });
    let poller = wait_for("the poller", || fake.starts().pop());
    for thread in fs::read_dir(format!("/proc/{poller}/task")).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        assert!(
            ["CapPrm", "CapEff"].iter().all(|set| status.contains(&format!("{set}:\t0000000000000000"))),
            "{status}"
        );
    }
    for file in ["maps", "environ"] {
        let contents = fs::read(format!("/proc/{poller}/{file}")).unwrap();
        assert!(!String::from_utf8_lossy(&contents).contains("libgputally"), "the shim is in its {file}");
    }
    let group = |pid: u32| getpgid(Pid::from_raw(pid.cast_signed())).unwrap();
    assert_ne!(group(poller), group(daemon.process.pid()));
    daemon.process.signal(Signal::KILL);
    wait_until_dead(poller);
}

fn a_named_library_that_cannot_load_is_reported() {
    for (library, cause) in [("/nonexistent/nvml.so", "No such file"), ("libm.so.6", "not NVML")] {
        let daemon = Daemon::start_with(|command| {
            command.args(["--nvml-library", library]);
        });
        let reason = backend_in(&daemon, NVIDIA, "BACKEND_STATE_FAILED");
        assert!([library, cause, "--nvml-library"].iter().all(|part| reason.contains(part)), "{reason}");
        wait_for("the log's line", || daemon.log().contains(&reason).then_some(()));
        let shown = finish(daemon.client().arg("gpus"));
        assert!(shown.stdout.contains(library), "{shown:?}");
    }
}

/// An orphan may stay a zombie where PID 1 reaps nothing.
fn wait_until_dead(pid: u32) {
    let alive = || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    wait_for("the poller's end", || (!alive()).then_some(()));
}
