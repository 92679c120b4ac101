//! The detailed readings, and drivers that give them in misleading ways.

use gputally_proto::v1::ListDevicesRequest;
use libtest_mimic::Trial;
use serde_json::json;

use super::{PID, has_health};
use crate::devices::fake_nvml::{FakeNvml, NOT_SUPPORTED, NVML, uuid};
use crate::devices::{OK, UNSUPPORTED, call, device_in, device_when, processes, text};
use crate::support::{Daemon, Value, case, finish, items, number, wait_for};

const DETAIL: [&str; 9] = [
    "smActivity",
    "smOccupancy",
    "tensorActivity",
    "memoryActivity",
    "smClockHertz",
    "memoryClockHertz",
    "powerLimitWatts",
    "eccCorrectedErrors",
    "eccUncorrectedErrors",
];

pub fn cases() -> Vec<Trial> {
    vec![
        case!(planted_values_are_shown, NVML),
        case!(what_a_gpu_lacks_is_absent_with_a_reason, NVML),
        case!(a_process_is_idle_only_where_all_the_work_is_explained, NVML),
        case!(pids_are_right_in_every_layout, NVML),
        case!(queries_cause_no_driver_calls, NVML),
        case!(energy_passes_over_a_dip_and_goes_on_after_a_reset, NVML),
    ]
}

fn detail(device: &Value) -> [Option<f64>; 9] {
    DETAIL.map(|name| device[name]["value"].as_f64())
}

fn planted_values_are_shown() {
    let fake = FakeNvml::with_cards(1);
    fake.set("version 580.82\n0.gpm 90 75 50 25 12.5\n0.clocks 1980 2619\n0.limit 700000\n0.ecc 3 0\n0.throttle 0x10024");
    let daemon = fake.daemon();
    let card = device_when(&daemon, &uuid(0), |card| card["smActivity"]["status"] == OK);
    assert_eq!(detail(&card), [0.75, 0.5, 0.25, 0.125, 1980e6, 2619e6, 700.0, 3.0, 0.0].map(Some));
    assert_eq!(
        card["throttleReasons"],
        json!(["THROTTLE_REASON_POWER_CAP", "THROTTLE_REASON_THERMAL", "THROTTLE_REASON_OTHER"])
    );
    assert!(has_health(&card, "HEALTHY"), "{card}");

    assert!(finish(daemon.client().arg("gpus")).succeeded().stdout.contains("healthy"));
    let long = finish(daemon.client().args(["gpus", "--long"])).succeeded().stdout;
    for part in ["SM activity      75%", "1980 MHz", "power cap, thermal, other", "driver 580.82"] {
        assert!(long.contains(part), "{long}");
    }
}

fn what_a_gpu_lacks_is_absent_with_a_reason() {
    let fake = FakeNvml::with_cards(2);
    fake.set(&format!(
        "0.clocks 65535 4294967295\n0.limit 0xffffffff\n0.throttle {0}\n0.energy {0}",
        u64::MAX
    ));
    fake.set(&format!(
        "1.utilization {NOT_SUPPORTED}\n1.memory {NOT_SUPPORTED}\n1.power {NOT_SUPPORTED}\n1.clocks 585 5001"
    ));
    let daemon = fake.daemon();
    let card = device_in(&daemon, &uuid(0), OK, "");
    // Without GPM, memory activity is the share of time in which the memory was busy.
    assert_eq!(detail(&card), [None, None, None, Some(0.05), None, None, None, None, None]);
    for name in ["smActivity", "smClockHertz", "throttleCount", "eccCorrectedErrors", "xidCount"] {
        assert!(card[name]["status"] == UNSUPPORTED && card[name]["reason"] != "", "{name} of {card}");
    }
    assert!(text(&card["smClockHertz"]["reason"]).contains("not available"), "{card}");
    let drawn = device_when(&daemon, &uuid(0), |card| number(&card["energyJoules"]["value"]) > 0.0);
    assert_eq!(drawn["energyEstimated"], true);

    let bare = device_in(&daemon, &uuid(1), UNSUPPORTED, "");
    assert_eq!(detail(&bare), [None, None, None, None, Some(585e6), Some(5001e6), None, None, None]);
    assert!(bare["energyJoules"]["value"].is_null() && has_health(&bare, "HEALTHY"), "{bare}");
}

fn a_process_is_idle_only_where_all_the_work_is_explained() {
    let [one, other, stranger] = [PID, PID + 1, PID + 2];
    let cases = [
        (format!("samples {one}:60 {one}:90"), [Some(0.75), Some(0.0)]),
        (format!("samples {one}:60 {stranger}:20"), [Some(0.6), None]),
        (format!("samples {one}:4294967295 {other}:20"), [None, Some(0.2)]),
        (format!("samples {one}:60\nCARD.mps {other}:1"), [Some(0.6), None]),
        ("samples\nCARD.utilization 0".to_owned(), [Some(0.0); 2]),
        ("samples".to_owned(), [None; 2]),
        (format!("samples {NOT_SUPPORTED}\nCARD.utilization 0"), [None; 2]),
    ];
    let fake = FakeNvml::with_cards(cases.len());
    for (card, (script, _)) in cases.iter().enumerate() {
        fake.set(
            &format!("CARD.compute {one}:1 {other}:1\nCARD.{script}").replace("CARD", &card.to_string()),
        );
    }
    let daemon = fake.daemon();
    for (card, (script, expected)) in cases.iter().enumerate() {
        let card = device_in(&daemon, &uuid(card), OK, "");
        let uses: Vec<_> =
            items(&card["processes"]).iter().map(|process| process["utilization"].as_f64()).collect();
        assert_eq!(uses, expected, "{script}");
    }
}

/// A full buffer of the wider records would overrun one that is sized for the usual ones.
fn pids_are_right_in_every_layout() {
    let fake = FakeNvml::with_cards(2);
    let planted = |count| (PID..PID + count).map(|pid| (pid, u64::from(pid) << 12));
    for (card, count) in [(0, 3), (1, 64)] {
        let list: Vec<_> = planted(count).map(|(pid, bytes)| format!("{pid}:{bytes}")).collect();
        fake.set(&format!("{card}.compute {}", list.join(" ")));
    }
    for (record, flags) in [(24, &[][..]), (32, &[]), (24, &["-DWITHOUT_V3"])] {
        fake.set(&format!("record {record}"));
        let daemon = Daemon::start_with(|command| {
            fake.script(command).arg("--nvml-library").arg(FakeNvml::library_with(flags));
        });
        for (card, count) in [(0, 3), (1, 64)] {
            let expected: Vec<_> =
                planted(count).map(|(pid, bytes)| (f64::from(pid), Some(bytes as f64))).collect();
            assert_eq!(processes(&device_in(&daemon, &uuid(card), OK, "")), expected, "{record} {flags:?}");
        }
    }
    fake.set("record 48");
    let card = device_in(&fake.daemon(), &uuid(1), OK, "");
    assert!(
        processes(&card).is_empty() && text(&card["processCount"]["reason"]).contains("no known layout"),
        "{card}"
    );
}

/// The poller sleeps for a second between rounds, so load can only lower its counts.
fn queries_cause_no_driver_calls() {
    let fake = FakeNvml::with_cards(1);
    let began = std::time::Instant::now();
    let daemon = fake.daemon();
    device_in(&daemon, &uuid(0), OK, "");
    let answer = call(&daemon, async |client| {
        for _ in 1..1000 {
            client.list_devices(ListDevicesRequest::default()).await?;
        }
        client.list_devices(ListDevicesRequest::default()).await
    });
    assert_eq!(answer.unwrap()["devices"][0]["id"], uuid(0));
    wait_for("six rounds", || (fake.calls("0.power") >= 6).then_some(()));

    let [lists, rounds] = ["0.compute", "0.power"].map(|key| fake.calls(key));
    assert!(rounds as u64 <= began.elapsed().as_secs() + 1, "{rounds} rounds in {:?}", began.elapsed());
    assert!(lists <= rounds / 2 + 1, "{lists} lists in {rounds} rounds");
}

fn energy_passes_over_a_dip_and_goes_on_after_a_reset() {
    let fake = FakeNvml::with_cards(1);
    fake.set("0.energy 22000000000");
    let daemon = fake.daemon();
    device_in(&daemon, &uuid(0), OK, "");
    // The power limit is read just before the energy, so it shows that a step has been read.
    let steps = [(200, 0.0), (22_000_500, 500.0), (300, 500.0), (700, 900.0)];
    for (step, (counter, expected)) in (1..).zip(steps) {
        fake.set(&format!("0.energy {counter}000\n0.limit {step}000"));
        let card = device_when(&daemon, &uuid(0), |card| card["powerLimitWatts"]["value"] == f64::from(step));
        assert_eq!(
            (number(&card["energyJoules"]["value"]), &card["energyEstimated"]),
            (expected, &json!(false))
        );
    }
}
