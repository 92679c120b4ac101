//! The AMD back end.

use libtest_mimic::Trial;

use super::fake_sysfs::{FakeSysfs, address, gpu_id, in_card, uuid};
use super::{LOST, OK, STALE, assert_readings, backend_in, device_in, device_when, processes};
use crate::support::{case, number};

const AMD: &str = "VENDOR_AMD";
const TOTAL: Option<f64> = Some(68_702_699_520.0);

pub fn cases() -> Vec<Trial> {
    vec![
        case!(planted_values_are_shown),
        case!(a_card_without_a_unique_id_of_its_own_goes_by_its_address),
        case!(a_blocked_read_leaves_the_other_card_fresh),
        case!(a_card_is_neither_woken_nor_kept_awake),
        case!(no_driver_is_quiet_and_cards_may_come_and_go),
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

fn a_card_without_a_unique_id_of_its_own_goes_by_its_address() {
    let tree = FakeSysfs::with_cards(4);
    tree.remove(&in_card(0, "unique_id"));
    tree.write(&in_card(1, "unique_id"), "");
    tree.write(&in_card(2, "unique_id"), &uuid(3)[4..]);
    let daemon = tree.daemon();
    for (card, busy) in [0.03, 0.13, 0.23, 0.33].into_iter().enumerate() {
        assert_eq!(device_in(&daemon, &address(card), OK, "")["utilization"]["value"], busy);
    }
}

fn a_blocked_read_leaves_the_other_card_fresh() {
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
fn a_card_is_neither_woken_nor_kept_awake() {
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

fn no_driver_is_quiet_and_cards_may_come_and_go() {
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
