//! The AMD back end.

use libtest_mimic::Trial;
use serde_json::json;

use super::fake_sysfs::{FakeSysfs, address, gpu_id, in_card, uuid};
use super::{LOST, OK, STALE, UNSUPPORTED, assert_readings, backend_in, device_in, device_when, processes};
use crate::support::{case, number};

const AMD: &str = "VENDOR_AMD";
const TOTAL: Option<f64> = Some(68_702_699_520.0);

pub fn cases() -> Vec<Trial> {
    vec![
        case!(planted_values_are_shown),
        case!(detailed_readings_are_shown),
        case!(an_apu_has_its_shared_memory_and_a_resting_gpu_is_not_throttled),
        case!(throttling_is_told_from_growing_residencies(6, 40)),
        case!(throttling_is_told_from_growing_residencies(8, 48)),
        case!(amd_smis_uuid_names_its_gpu),
        case!(partitions_have_their_own_ids_and_processes_and_none_of_the_cards_metrics),
        case!(a_gpu_without_a_unique_id_of_its_own_is_named_by_its_address),
        case!(a_blocked_read_leaves_the_other_gpu_fresh),
        case!(a_gpu_is_neither_woken_nor_kept_awake),
        case!(no_driver_is_quiet_and_gpus_may_come_and_go),
    ]
}

fn planted_values_are_shown() {
    let tree = FakeSysfs::with_cards(4);
    tree.remove(&in_card(1, "hwmon/hwmon4/power1_average"));
    tree.write(&in_card(1, "hwmon/hwmon4/temp1_input"), "4294967295");
    for (old, new, value) in
        [("power1_average", "power1_input", "550000000"), ("temp1_input", "temp2_input", "71000")]
    {
        tree.remove(&in_card(2, &format!("hwmon/hwmon4/{old}")));
        tree.write(&in_card(2, &format!("hwmon/hwmon4/{new}")), value);
    }
    tree.write(&in_card(3, "vendor"), "0x8086");
    tree.hold(5_000_001, 0, 4096);
    tree.hold(5_000_001, 1, 0);
    tree.hold(5_000_002, 1, 0);
    tree.write("class/kfd/kfd/proc/5000002/queues/0/gpuid", &gpu_id(1).to_string());
    let daemon = tree.daemon();

    let [first, second, third] = [0, 1, 2].map(|card| device_in(&daemon, &uuid(card), OK, ""));
    assert_readings(&first, [Some(0.03), Some(512.0), TOTAL, Some(200.5), Some(50.0)]);
    assert_readings(&second, [Some(0.13), Some(1512.0), TOTAL, None, None]);
    assert_readings(&third, [Some(0.23), Some(2512.0), TOTAL, Some(550.0), Some(71.0)]);
    assert_eq!([&second["pciAddress"], &second["name"], &second["vendor"]], [&address(1), "Fake MI210", AMD]);
    assert_eq!([&second["index"], &second["minorNumber"]], [1, 129]);
    assert_eq!(processes(&first), [(5_000_001.0, Some(4096.0))]);
    assert_eq!(processes(&second), [(5_000_002.0, Some(0.0))]);
    assert!(!daemon.query(&["gpus"]).to_string().contains(&address(3)));
}

fn detailed_readings_are_shown() {
    let tree = FakeSysfs::with_cards(3);
    for (file, value) in [
        ("mem_busy_percent", "25"),
        ("hwmon/hwmon4/power1_cap", "300000000"),
        ("hwmon/hwmon4/freq1_input", "1700000000"),
        ("hwmon/hwmon4/freq2_input", "1600000000"),
        ("gpu_busy_percent", "90"),
        ("ras/umc_err_count", "ue: 1\nce: 7"),
    ] {
        tree.write(&in_card(0, file), value);
    }
    tree.metrics(0, 3, 112, 1 << 36 | 1);
    tree.metrics(1, 5, 88, 1000 << 16);
    tree.metrics(2, 9, 88, 1000 << 16);
    let daemon = tree.daemon();

    let [first, _, unknown] = [0, 1, 2].map(|card| device_in(&daemon, &uuid(card), OK, ""));
    let names = [
        "memoryActivity",
        "powerLimitWatts",
        "smClockHertz",
        "memoryClockHertz",
        "eccCorrectedErrors",
        "eccUncorrectedErrors",
    ];
    assert_eq!(names.map(|name| number(&first[name]["value"])), [0.25, 300.0, 1.7e9, 1.6e9, 7.0, 1.0]);
    assert_eq!(first["throttleReasons"], json!(["THROTTLE_REASON_POWER_CAP", "THROTTLE_REASON_THERMAL"]));
    assert_eq!(
        [&first["health"]["state"], &unknown["health"]["state"]],
        ["HEALTH_STATE_DEGRADED", "HEALTH_STATE_HEALTHY"]
    );
    assert!(
        unknown["throttleCount"]["status"] == UNSUPPORTED && unknown["energyEstimated"] == true,
        "{unknown}"
    );

    tree.metrics(1, 5, 88, 1250 << 16);
    let counted = device_when(&daemon, &uuid(1), |card| card["energyJoules"]["value"] == 250.0);
    assert_eq!(counted["energyEstimated"], false);
}

fn an_apu_has_its_shared_memory_and_a_resting_gpu_is_not_throttled() {
    let tree = FakeSysfs::with_cards(2);
    tree.metrics(0, 3, 112, 1 << 36 | 1);
    for card in 0..2 {
        tree.write(&in_card(card, "mem_info_gtt_used"), "30000");
        tree.write(&in_card(card, "mem_info_gtt_total"), "100000");
    }
    tree.write(&in_card(1, "gpu_metrics"), "\x08\x01\x03\0");
    let daemon = tree.daemon();
    let [card, apu] = [0, 1].map(|card| device_in(&daemon, &uuid(card), OK, ""));
    assert_eq!([&card["memoryUsedBytes"]["value"], &apu["memoryUsedBytes"]["value"]], [512.0, 31512.0]);
    assert_eq!(apu["memoryTotalBytes"]["value"], TOTAL.unwrap() + 100_000.0);
    assert_eq!(card["throttleCount"]["value"], 0.0, "{card}");
}

fn partitions_have_their_own_ids_and_processes_and_none_of_the_cards_metrics() {
    let tree = FakeSysfs::with_cards(2);
    // Older kernels give every partition its card's ID, and newer ones give each its own.
    tree.partition(1, &[0x00c0_ffee_0000_0001, 0x00c0_ffee_0000_0001, 0xabc]);
    tree.hold(5_000_001, 2, 4096);
    tree.write(&format!("class/kfd/kfd/proc/5000001/stats_{}/cu_occupancy", gpu_id(2)), "19");
    let daemon = tree.daemon();

    let ids = [uuid(1) + "-p0", uuid(1) + "-p1", "GPU-0000000000000abc".to_owned()];
    let parts = ids.map(|id| device_in(&daemon, &id, UNSUPPORTED, "not for a partition"));
    for (n, part) in parts.iter().enumerate() {
        assert_readings(part, [None, None, Some(25_769_803_776.0), None, None]);
        assert_eq!([&part["partitionNumber"], &part["index"], &part["minorNumber"]], [n, 1 + n, 129 + n]);
        assert!(part["parentId"] == uuid(1) && part["energyJoules"]["status"] == UNSUPPORTED, "{part}");
    }
    assert_eq!(parts.each_ref().map(processes), [vec![], vec![(5_000_001.0, Some(4096.0))], vec![]]);
    assert_eq!(parts[1]["processes"][0]["occupancy"], 0.5);
    let card = device_in(&daemon, &uuid(1), OK, "");
    assert!(
        card["powerWatts"]["value"] == 201.5 && processes(&card).is_empty() && card["index"].is_null(),
        "{card}"
    );
}

fn a_gpu_without_a_unique_id_of_its_own_is_named_by_its_address() {
    let tree = FakeSysfs::with_cards(4);
    tree.remove(&in_card(0, "unique_id"));
    tree.write(&in_card(1, "unique_id"), "");
    tree.write(&in_card(2, "unique_id"), &uuid(3)[4..]);
    let daemon = tree.daemon();
    for (card, busy) in [0.03, 0.13, 0.23, 0.33].into_iter().enumerate() {
        assert_eq!(device_in(&daemon, &address(card), OK, "")["utilization"]["value"], busy);
    }
}

fn a_blocked_read_leaves_the_other_gpu_fresh() {
    let tree = FakeSysfs::with_cards(2);
    let daemon = tree.daemon();
    device_in(&daemon, &uuid(0), OK, "");
    tree.block(&in_card(0, "gpu_busy_percent"));
    let stuck = device_in(&daemon, &uuid(0), STALE, "does not answer");
    assert!(number(&stuck["utilization"]["ageSeconds"]) >= 5.0, "{stuck}");
    tree.write(&in_card(1, "gpu_busy_percent"), "99");
    device_when(&daemon, &uuid(1), |device| device["utilization"]["value"] == 0.99);
}

/// The sensors block, so a single read of one would leave the card without new memory figures.
fn a_gpu_is_neither_woken_nor_kept_awake() {
    let tree = FakeSysfs::with_cards(2);
    tree.write(&in_card(0, "power/runtime_status"), "suspended");
    for sensor in ["gpu_busy_percent", "hwmon/hwmon4/power1_average", "hwmon/hwmon4/temp1_input"] {
        tree.block(&in_card(0, sensor));
    }
    tree.write(&in_card(1, "power/control"), "auto");
    tree.write(&in_card(1, "gpu_busy_percent"), "0");
    let daemon = tree.daemon();

    let asleep = device_in(&daemon, &uuid(0), STALE, "suspended");
    assert!(asleep["utilization"]["value"].is_null(), "{asleep}");
    assert_eq!(number(&asleep["memoryUsedBytes"]["value"]), 512.0);
    let idle = device_in(&daemon, &uuid(1), STALE, "so that it can suspend");
    assert_eq!(number(&idle["utilization"]["value"]), 0.0);
}

fn no_driver_is_quiet_and_gpus_may_come_and_go() {
    let tree = FakeSysfs::with_cards(0);
    let daemon = tree.daemon();
    backend_in(&daemon, AMD, "BACKEND_STATE_ABSENT");
    assert!(!daemon.log().contains("AMD"), "{}", daemon.log());

    tree.add_card(0);
    device_in(&daemon, &uuid(0), OK, "");
    tree.remove("class/drm/card0");
    tree.remove("class/drm/renderD128");
    assert!(device_in(&daemon, &uuid(0), LOST, "no longer lists")["utilization"]["value"].is_null());
}

/// `offset` is that of the count for power.
fn throttling_is_told_from_growing_residencies(revision: u8, offset: usize) {
    let tree = FakeSysfs::with_cards(1);
    let write = |count: u32| {
        let mut bytes = [0; 360];
        bytes[2..4].copy_from_slice(&[1, revision]);
        bytes[offset..offset + 4].copy_from_slice(&count.to_le_bytes());
        tree.replace(&in_card(0, "gpu_metrics"), &bytes);
    };
    write(500);
    let daemon = tree.daemon();
    device_when(&daemon, &uuid(0), |card| card["throttleCount"]["value"] == 0.0);
    let count = std::cell::Cell::new(500);
    let card = device_when(&daemon, &uuid(0), |card| {
        write(count.replace(count.get() + 1));
        card["throttleCount"]["value"] == 1.0
    });
    assert!(card["throttleReasons"].to_string().contains("POWER_CAP"), "{card}");
}

fn amd_smis_uuid_names_its_gpu() {
    let tree = FakeSysfs::with_cards(2);
    let daemon = tree.daemon();
    device_in(&daemon, &uuid(1), OK, "");
    let answer = daemon.query(&["events", "--device", "00ff740c-0000-1000-80c0-ffee00000001"]);
    assert_eq!(answer["deviceId"], uuid(1));
}
