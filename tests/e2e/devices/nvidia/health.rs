//! Health, XIDs, and the events that they raise.

use gputally_proto::v1::{DeviceNames, RegisterJobRequest};
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use super::{GpuJob, NVIDIA, device_that_is, events_when, has_health, register};
use crate::devices::fake_nvml::{
    DRIVER_NOT_LOADED, FakeNvml, GPU_IS_LOST, NOT_SUPPORTED, NVML, VERSION_MISMATCH, uuid,
};
use crate::devices::{OK, STALE, backend_in, device_when, text};
use crate::support::{Value, case, finish, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(each_xid_is_an_event_of_the_job_and_leaves_the_gpu_healthy, NVML),
        case!(a_flood_of_xids_is_counted_but_raises_few_events, NVML),
        case!(faults_of_the_hardware_degrade_a_gpu, NVML),
        case!(a_restart_repairs_no_gpu_and_a_recovery_meanwhile_is_an_event, NVML),
        case!(a_hang_and_a_loss_are_events_of_the_jobs_that_use_or_hold_the_gpu, NVML),
        case!(sampling_is_unknown_after_a_fault_and_is_set_up_again, NVML),
        case!(an_upgraded_driver_is_named_and_loaded, NVML),
    ]
}

/// Two cards whose XIDs are heard.
fn wait_for_xid_listener() -> FakeNvml {
    let fake = FakeNvml::with_cards(2);
    fake.set("0.xids\n1.xids");
    fake
}

fn each_xid_is_an_event_of_the_job_and_leaves_the_gpu_healthy() {
    let fake = wait_for_xid_listener();
    let daemon = fake.daemon();
    let [_bystander, culprit] = ["0", "1"].map(|card| GpuJob::on(card, &fake, &daemon));
    for (count, xids) in [(1, "31"), (2, "31 31")] {
        fake.set(&format!("1.xids {xids}"));
        let event = events_when(&daemon, "XID", count).pop().unwrap();
        assert_eq!([&event["deviceId"], &event["jobIds"]], [&json!(uuid(1)), &json!([culprit.job])]);
        assert_eq!([number(&event["xid"]["code"]), number(&event["xid"]["count"])], [31.0, count as f64]);
    }
    let card = device_that_is(&daemon, &uuid(1), "HEALTHY", "");
    assert_eq!([number(&card["xidCount"]["value"]), number(&card["xids"][0]["count"])], [2.0; 2]);
    assert_eq!(device_that_is(&daemon, &uuid(0), "HEALTHY", "")["xidCount"]["value"], 0.0);
    events_when(&daemon, "DEVICE_HEALTH", 0);
    assert!(finish(daemon.client().arg("events")).succeeded().stdout.contains("XID 31: a page fault"));
}

fn a_flood_of_xids_is_counted_but_raises_few_events() {
    let fake = wait_for_xid_listener();
    let daemon = fake.daemon();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    fake.set(&format!("0.xids {}43", "13 ".repeat(100)));
    let card = device_when(&daemon, &uuid(0), |card| card["xidCount"]["value"] == 101.0);
    assert_eq!(number(&card["xids"][0]["count"]), 100.0);
    assert_eq!(events_when(&daemon, "XID", 11)[10]["xid"]["code"], 43);
}

fn faults_of_the_hardware_degrade_a_gpu() {
    let faults = [
        ("xids 48", "XID 48"),
        ("ecc 9 2", "could not be corrected (2)"),
        ("remap 0 1", "could not be replaced"),
        ("throttle 0x48", "too hot"),
        ("fields 0 1", "could not be replaced"),
    ];
    let fake = FakeNvml::with_cards(faults.len());
    fake.set("0.xids");
    let daemon = fake.daemon();
    for (card, (script, _)) in faults.iter().enumerate() {
        device_that_is(&daemon, &uuid(card), "HEALTHY", "");
        fake.set(&format!("{card}.{script}"));
    }
    for (card, (_, reason)) in faults.iter().enumerate() {
        assert_eq!(device_that_is(&daemon, &uuid(card), "DEGRADED", reason)["utilization"]["status"], OK);
    }
    for event in events_when(&daemon, "DEVICE_HEALTH", faults.len()) {
        assert!(
            has_health(&event, "DEGRADED") && event["previousHealth"] == "HEALTH_STATE_HEALTHY",
            "{event}"
        );
    }
    assert!(finish(daemon.client().arg("gpus")).succeeded().stdout.contains("XID 48"));

    fake.set("3.throttle 0");
    device_that_is(&daemon, &uuid(3), "HEALTHY", "");
    device_that_is(&daemon, &uuid(0), "DEGRADED", "XID 48");
}

fn a_restart_repairs_no_gpu_and_a_recovery_meanwhile_is_an_event() {
    let fake = wait_for_xid_listener();
    let mut daemon = fake.daemon();
    device_when(&daemon, &uuid(0), |card| card["xidCount"]["status"] == OK);
    fake.set("0.xids 48");
    events_when(&daemon, "DEVICE_HEALTH", 1);
    fake.set(&format!("1.utilization {GPU_IS_LOST}"));
    events_when(&daemon, "DEVICE_HEALTH", 2);
    daemon.stop(Signal::TERM);
    fake.set("1.utilization 5");
    daemon.restart();
    device_that_is(&daemon, &uuid(0), "DEGRADED", "XID 48");
    let back = events_when(&daemon, "DEVICE_HEALTH", 3).pop().unwrap();
    assert!(has_health(&back, "HEALTHY") && back["previousHealth"] == "HEALTH_STATE_LOST", "{back:#}");

    finish(daemon.client().args(["release", "--", "true"])).succeeded();
    daemon.stop(Signal::TERM);
    daemon.restart();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
}

fn a_hang_and_a_loss_are_events_of_the_jobs_that_use_or_hold_the_gpu() {
    let fake = wait_for_xid_listener();
    let daemon = fake.daemon();
    let [_bystander, victim] = ["0", "1"].map(|card| GpuJob::on(card, &fake, &daemon));
    let devices = Some(DeviceNames { names: vec![uuid(1)] });
    let holder = register(&daemon, "holder", RegisterJobRequest { devices, ..Default::default() });
    let threads = || std::fs::read_dir(format!("/proc/{}/task", fake.starts()[0])).unwrap().count();
    let before = threads();
    fake.set("1.handle hang");
    device_that_is(&daemon, &uuid(1), "UNRESPONSIVE", "does not answer");
    assert_eq!(threads(), before);
    // An XID gets through while the card's other calls hang.
    fake.set("1.xids 79");
    assert_eq!(events_when(&daemon, "XID", 1)[0]["xid"]["hardwareFault"], true);
    fake.set(&format!("1.handle {GPU_IS_LOST}"));

    let events = events_when(&daemon, "DEVICE_HEALTH", 2);
    for (event, state) in events.iter().zip(["UNRESPONSIVE", "LOST"]) {
        assert!(has_health(event, state), "{event}");
        assert_eq!([&event["deviceId"], &event["jobIds"]], [&json!(uuid(1)), &json!([victim.job, holder])]);
    }
}

fn sampling_is_unknown_after_a_fault_and_is_set_up_again() {
    let fake = wait_for_xid_listener();
    fake.set("0.utilization 100\n0.gpm 100 80 1 1 1");
    let daemon = fake.daemon();
    let activity = |accept: &dyn Fn(&Value) -> bool| {
        device_when(&daemon, &uuid(0), |card| accept(&card["smActivity"]))["smActivity"].clone()
    };
    let wait_until_it_works = || activity(&|reading| reading["status"] == OK && reading["value"] == 0.8);
    wait_until_it_works();
    fake.set("0.xids 31");
    for (answer, reason) in [
        (NOT_SUPPORTED, "does not support"),
        ("nan nan nan nan nan", "no possible value"),
        ("0 0 0 0 0", "busy GPU"),
    ] {
        fake.set(&format!("0.gpm {answer}"));
        let reading = activity(&|reading| text(&reading["reason"]).contains(reason));
        assert_eq!([&reading["status"], &reading["value"]], [&json!(STALE), &json!(0.8)]);
        fake.set("0.gpm 100 80 1 1 1");
        wait_until_it_works();
    }

    let starts = fake.starts().len();
    fake.set("0.gpm error 999");
    wait_for("NVML to be loaded again", || (fake.starts().len() > starts).then_some(()));
    assert!(daemon.log().contains("has stopped working"), "{}", daemon.log());
    fake.set("0.gpm 100 80 1 1 1");
    wait_until_it_works();
}

fn an_upgraded_driver_is_named_and_loaded() {
    let fake = FakeNvml::with_cards(1);
    fake.set("version 570.1\n0.energy 9000000");
    let daemon = fake.daemon();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    fake.set("0.energy 9100000");
    device_when(&daemon, &uuid(0), |card| card["energyJoules"]["value"] == 100.0);

    fake.set(&format!("0.handle {DRIVER_NOT_LOADED}\ninit {VERSION_MISMATCH}"));
    device_that_is(&daemon, &uuid(0), "UNKNOWN", "version mismatch");
    fake.set("0.handle ok\ninit ok\nversion 580.2\n0.energy 0");
    assert_eq!(device_that_is(&daemon, &uuid(0), "HEALTHY", "")["energyJoules"]["value"], 100.0);
    backend_in(&daemon, NVIDIA, "BACKEND_STATE_ACTIVE");
    for words in ["unloaded or replaced", "from 570.1 to 580.2"] {
        assert!(daemon.log().contains(words), "{}", daemon.log());
    }
}
