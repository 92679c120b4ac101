//! From the SDK's agents and HIP's ordinals to the cards of a made-up sysfs tree.

use libtest_mimic::Trial;
use serde_json::json;

use super::script::*;
use crate::devices::fake_sysfs::{FakeSysfs, uuid};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(ordinals_are_hips_own(Sdk(0), "PCI_ADDRESS")),
        case!(ordinals_are_hips_own(Sdk(1), "UUID")),
        case!(a_partition_counts_as_its_card_and_has_no_ordinal(Sdk(0))),
        case!(a_partition_counts_as_its_card_and_has_no_ordinal(Sdk(1))),
    ]
}

/// The ended process's devices: ordinal, ID and kernels. All must rest on the same evidence, which it gives.
fn map(sdk: Sdk, agents: &str, cards: &str, script: &str) -> (Value, String) {
    let tree = FakeSysfs::with_cards(4);
    let daemon = tree.daemon();
    wait_for("the cards", || daemon.query(&["gpus"]).to_string().contains(&uuid(3)).then_some(()));
    let mut command = sdk.play(&format!("init; {script}; @2 idle"));
    let mut process = Running::start(
        daemon.inject(&mut command).envs([("FAKE_ROCM_AGENTS", agents), ("FAKE_HIP_CARDS", cards)]),
    );
    assert!(process.wait().success());
    let ended = daemon.process_when(process.pid(), |process| !process["endTime"].is_null());
    let devices = items(&ended["devices"]);
    assert!(devices.iter().all(|device| device["evidence"] == devices[0]["evidence"]), "{ended:#}");
    let mut rows: Vec<_> = devices
        .iter()
        .map(|device| json!([device["localId"], device["deviceId"], device["kernels"]]))
        .collect();
    rows.sort_by_key(Value::to_string);
    (rows.into(), devices[0]["evidence"].to_string())
}

fn ordinals_are_hips_own(sdk: Sdk, expected: &str) {
    let (rows, evidence) =
        map(sdk, "00 10 20 30 ", "302", "kernel 3 @0 @1 k; kernel 2 @0 @1 k; kernel 2 @0 @1 k");
    assert_eq!(rows, json!([[0, uuid(3), "1"], [1, uuid(0), null], [2, uuid(2), "2"]]));
    assert!(evidence.contains(expected), "{evidence}");
}

fn a_partition_counts_as_its_card_and_has_no_ordinal(sdk: Sdk) {
    let (rows, _) = map(sdk, "00 10 11 ", "110", "kernel 2 @0 @1 k; kernel 0 @0 @1 k");
    assert_eq!(rows, json!([[2, uuid(0), "1"], [null, uuid(1), "1"]]));
}
