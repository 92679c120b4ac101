//! MIG instances beside a whole card.

use libtest_mimic::Trial;
use serde_json::json;

use super::{GpuJob, device_that_is, events_when};
use crate::devices::fake_nvml::{FakeNvml, NVML, mig_uuid, uuid};
use crate::devices::{OK, STALE, UNSUPPORTED, assert_readings, device_in, device_when, processes};
use crate::support::{case, items, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(an_instance_that_gives_an_error_is_stale_and_not_lost, NVML),
        case!(without_the_right_to_monitor_mig_xids_are_unknown, NVML),
        case!(every_tools_name_of_an_instance_finds_its_events, NVML),
        case!(three_jobs_on_two_instances_and_a_card_are_kept_apart, NVML),
        case!(an_instance_has_its_own_activity_and_none_of_its_cards_metrics, NVML),
    ]
}

fn three_jobs_on_two_instances_and_a_card_are_kept_apart() {
    let fake = FakeNvml::with_cards(2);
    fake.divide(0, &[('a', 3, 0), ('b', 5, 0)]);
    fake.set("0.xids");
    let daemon = fake.daemon();
    let tenants = ["a", "b", "1"].map(|device| GpuJob::on(device, &fake, &daemon));
    // With privileges, NVML lists the instances' processes on their card too.
    fake.set(&format!("0.compute {}:64 {}:64", tenants[0].pid(), tenants[1].pid()));

    for (tenant, id) in tenants.iter().zip([mig_uuid('a'), mig_uuid('b'), uuid(1)]) {
        let device = device_when(&daemon, &id, |device| device["jobIds"] == json!([tenant.job]));
        assert_eq!(processes(&device), [(f64::from(tenant.pid()), Some(64.0))]);
        let used = &daemon.query(&["report", &tenant.job])["devices"];
        assert!(used[0]["deviceId"] == id && used[1].is_null(), "{used}");
    }

    fake.set("0.xids 31:5:0 48");
    let events = events_when(&daemon, "XID", 2);
    assert_eq!(
        [&events[0]["deviceId"], &events[0]["jobIds"]],
        [&json!(mig_uuid('b')), &json!([tenants[1].job])]
    );
    assert_eq!(
        [&events[1]["deviceId"], &events[1]["jobIds"]],
        [&json!(uuid(0)), &json!([tenants[0].job, tenants[1].job])]
    );
    device_that_is(&daemon, &mig_uuid('a'), "DEGRADED", "on its card, XID 48");
    let card = device_in(&daemon, &uuid(0), UNSUPPORTED, "MIG mode");
    assert!(processes(&card).is_empty() && card["jobIds"] == json!([]), "{card}");
}

fn an_instance_has_its_own_activity_and_none_of_its_cards_metrics() {
    let fake = FakeNvml::with_cards(2);
    fake.divide(0, &[('a', 3, 0), ('b', 5, 0), ('c', 5, 1)]);
    fake.divide(1, &[('d', 1, 0)]);
    fake.set("0.gpm 99 99 99 99 99\n0.gpm3 50 25 1 1 1\n0.gpm5 70 70 70 70 70\n0.energy 5000\n0.clocks 1 2\na.power 70500");
    let daemon = fake.daemon();

    let alone = device_in(&daemon, &mig_uuid('a'), OK, "");
    assert_readings(&alone, [Some(0.5), Some(3.0), Some(4096.0), None, None]);
    assert_eq!(number(&alone["smActivity"]["value"]), 0.25);
    assert_eq!(
        [&alone["parentId"], &alone["gpuInstanceId"], &alone["computeInstanceId"]],
        [&json!(uuid(0)), &json!(3), &json!(0)]
    );
    for (name, reason) in [('b', "of its own"), ('c', "of its own"), ('d', "Hopper")] {
        let instance = device_in(&daemon, &mig_uuid(name), UNSUPPORTED, reason);
        for field in ["smActivity", "powerWatts", "energyJoules", "smClockHertz"] {
            assert_eq!(instance[field]["status"], UNSUPPORTED, "{field} of {instance}");
        }
    }
    assert_eq!(device_in(&daemon, &uuid(0), UNSUPPORTED, "")["powerWatts"]["value"], 70.5);
}

fn an_instance_that_gives_an_error_is_stale_and_not_lost() {
    let fake = FakeNvml::with_cards(1);
    fake.divide(0, &[('a', 1, 0)]);
    let daemon = fake.daemon();
    let memory_is =
        |status| device_when(&daemon, &mig_uuid('a'), |it| it["memoryUsedBytes"]["status"] == status);
    memory_is(OK);
    fake.set("a.handle error 999");
    memory_is(STALE);
}

fn without_the_right_to_monitor_mig_xids_are_unknown() {
    let fake = FakeNvml::with_cards(1);
    fake.divide(0, &[('a', 1, 0)]);
    fake.set("0.xids\n0.memory error 4");
    let instance = device_when(&fake.daemon(), &mig_uuid('a'), |it| it["memoryUsedBytes"]["status"] == OK);
    assert_eq!(instance["xidCount"]["status"], UNSUPPORTED);
    assert!(instance["xidCount"]["reason"].as_str().unwrap().contains("nvidia-modprobe"), "{instance}");
}

fn every_tools_name_of_an_instance_finds_its_events() {
    let fake = FakeNvml::with_cards(1);
    fake.divide(0, &[('a', 3, 0), ('b', 5, 0)]);
    fake.set("0.xids");
    let daemon = fake.daemon();
    device_when(&daemon, &mig_uuid('b'), |it| it["xidCount"]["status"] == OK);
    fake.set("0.xids 31:5:0 13:3:0 173");
    events_when(&daemon, "XID", 3);
    device_that_is(&daemon, &uuid(0), "DEGRADED", "XID 173");
    let codes = |name: &str| {
        let answer = daemon.query(&["events", "--device", name]);
        Vec::from_iter(items(&answer["events"]).iter().filter_map(|it| it["xid"]["code"].as_u64()))
    };
    for name in ["0:3", "nvidia.com/gpu=0:3", &format!("MIG-{}/5/0", uuid(0)), &mig_uuid('b')[..9]] {
        assert_eq!(codes(name), [31], "{name}");
    }
    for name in ["0", "00000000:0B:00.0", "/dev/nvidia2", &uuid(0)[4..]] {
        assert_eq!(codes(name), [173], "{name}");
    }
}
