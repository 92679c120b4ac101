//! A job that only a driver knows of.

use std::process::Command;

use libtest_mimic::Trial;

use super::fake_nvml::{self, FakeNvml, NVML};
use super::text;
use crate::lifetimes::has_ended;
use crate::support::{Running, assert_near, case, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![case!(a_job_without_the_shim_has_sampled_metrics_and_no_counts, NVML)]
}

fn a_job_without_the_shim_has_sampled_metrics_and_no_counts() {
    let fake = FakeNvml::with_cards(2);
    let [one, other] = [(); 2].map(|()| Running::start(&mut Command::new("cat")));
    fake.set(&format!("1.compute {}:4096 {}:1024", one.pid(), other.pid()));
    let daemon = fake.daemon();
    let process = daemon.process_when(one.pid(), |_| true);
    assert!(process["host"].is_null(), "{process}");
    let report = || daemon.query(&["report", text(&process["jobId"])]);
    let card = || items(&report()["devices"]).iter().find(|it| it["deviceId"] == fake_nvml::uuid(1)).cloned();
    wait_for("a sample", || card().filter(|card| !card["sampledUtilization"].is_null()));

    fake.set(&format!("1.compute {}:8", other.pid()));
    assert_eq!(daemon.process_when(one.pid(), has_ended)["state"], "PROCESS_STATE_LEFT_DEVICES");
    let card = card().unwrap();
    assert_near("sampledUtilization", number(&card["sampledUtilization"]), 0.17, 1e-6);
    assert_eq!(number(&card["peakMemoryBytes"]), 5120.0);
    assert!(["kernels", "kernelSeconds", "idleSeconds"].iter().all(|field| card[field].is_null()), "{card}");
    let job = report();
    assert!(job["efficiency"]["gpuParallel"].is_null());
    assert!(items(&job["unseen"]).iter().any(|unseen| unseen["kind"] == "UNSEEN_KIND_WITHOUT_SHIM"), "{job}");
}
