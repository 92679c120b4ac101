//! Decoding undoes encoding.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_api::wire;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, JobDevice, JobVerdict};
use gputally_model::verdict::Verdict;
use gputally_model::{Busy, DeviceId, DeviceSums, DeviceTime, HostSums};
use gputally_proto::v1 as pb;
use serde_json::{from_value, json};

use crate::filled::{choose_host_form, distinct};

#[test]
fn every_field_of_the_totals_comes_back() {
    let totals: pb::Totals = from_value(distinct("Totals")).unwrap();
    assert_eq!(wire::totals(&wire::decode_totals(totals)), totals);
}

#[test]
fn every_field_of_the_evidence_comes_back() {
    let conditions =
        [(0, &["problem"][..]), (7, &["blockedOn", "hasTimers"]), (9, &["exit"]), (10, &["spin"])];
    for (kind, (condition, details)) in (1..=3).cycle().zip(conditions) {
        let is_certain = kind != 2;
        let mut given = distinct("VerdictEvidence");
        choose_host_form(&mut given, is_certain);
        (given["pause"]["wait"], given["pause"]["activity"]) = (json!(kind), json!(kind));
        if kind != pb::WaitKind::InCall as i32 {
            given["pause"]["call"] = json!("");
        }
        // A process has only the details of its own condition.
        let process = given["processes"][0].as_object_mut().unwrap();
        process.retain(|name, _| {
            details.contains(&&**name) || !conditions.iter().any(|(_, others)| others.contains(&&**name))
        });
        process["condition"] = json!(condition);
        for path in ["/processes/0/exit", "/firstDeath/exit"] {
            given
                .pointer_mut(path)
                .into_iter()
                .for_each(|exit| *exit = json!({"code": 3, "description": "exit 3"}));
        }
        let given: pb::VerdictEvidence = from_value(given).unwrap();
        let (evidence, thresholds) = wire::decode_evidence(&given);
        let verdict =
            JobVerdict { verdict: Verdict::default(), since: SystemTime::UNIX_EPOCH, evidence, thresholds };
        assert_eq!(wire::verdict_with_evidence(&verdict).evidence, Some(given));
    }
}

#[test]
fn host_sums_come_back_with_their_uncertain_time() {
    let nanos = |count: u64| Duration::from_nanos(count * 1_000_000_007);
    for uncertain in [Duration::ZERO, Duration::from_nanos(1), nanos(9)] {
        let host = HostSums {
            useful: nanos(1),
            mpi: nanos(2),
            gpu_runtime: nanos(3),
            gpu_compile: nanos(2),
            openmp_serial_idle: nanos(4),
            openmp_imbalance: nanos(5),
            openmp_scheduling: nanos(6),
            workers_waiting: nanos(7),
            worker_lanes: nanos(8),
            uncertain,
            mpi_calls: 10,
            gpu_runtime_calls: u64::MAX,
        };
        assert_eq!(wire::decode_host(&wire::host(&host)), host);
    }
}

#[test]
fn host_time_that_a_saved_report_left_out_stays_absent() {
    let saved = pb::HostTime { mpi_seconds: 2.0, mpi_calls: 3, ..pb::HostTime::default() };
    assert_eq!(wire::host(&wire::decode_host(&saved)), saved);
}

#[test]
fn device_time_comes_back() {
    let secs = Duration::from_secs;
    let busy = |kernel, collective, copy| Busy {
        kernel: secs(kernel),
        collective: secs(collective),
        copy: secs(copy),
    };
    let time = DeviceTime {
        span: secs(100),
        busy: busy(30, 20, 10),
        incomplete: secs(15),
        busy_while_incomplete: busy(3, 2, 1),
        estimated: secs(4),
    };
    let (id, evidence) = (DeviceId::new("gpu"), IdentityEvidence::Uuid);
    let device = Arc::new(DeviceIdentity { id, evidence, name: String::new(), vendor: None, pci: None });
    let device = JobDevice { device, allocated: false, evidence: None, used: true, peak_memory_bytes: None };
    for time in [Some(time), None] {
        assert_eq!(
            wire::decode_device_time(&wire::device(&device, &DeviceSums { time, counts: None })),
            time
        );
    }
}
