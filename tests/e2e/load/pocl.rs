//! The load on a real OpenCL, whose report must agree with its account.

use std::process::Command;

use libtest_mimic::Trial;

use super::{account, assert_refused};
use crate::opencl::{POCL, on_pocl, only};
use crate::support::{Value, assert_near, case, finish, gputally, items, measure, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_report_agrees_in_each_touch_mode("device"), POCL),
        case!(the_report_agrees_in_each_touch_mode("managed"), POCL),
        case!(the_report_agrees_in_each_touch_mode("pinned"), POCL),
        case!(any_number_of_devices_and_blocks_is_loaded, POCL),
        case!(kernels_keep_to_their_duty, POCL),
        case!(what_cannot_be_done_is_refused, POCL),
        case!(the_doctor_compares_the_two_accounts, POCL),
    ]
}

fn load(devices: &str, flags: &str) -> Command {
    let mut command = on_pocl(gputally(), devices);
    command.arg("load").args(flags.split(' '));
    command
}

#[track_caller]
fn assert_agrees(seen: &Value, own: &Value) {
    for field in ["kernels", "hostToDeviceBytes", "deviceToHostBytes"] {
        assert_eq!(number(&seen[field]), number(&own[field]), "{field} in {seen:#} {own:#}");
    }
    let time = number(&own["kernelSeconds"]);
    assert!(time > 0.0);
    assert_near("the kernels' time", number(&seen["kernelSeconds"]), time, 0.02 * time);
}

fn the_report_agrees_in_each_touch_mode(memory: &str) {
    const SIZE: f64 = 20_000_016.0;
    for touch in ["none", "once", "continuous"] {
        let flags = format!("-d opencl --memory {memory} --touch {touch} --size {SIZE} --duration 1s --json");
        let (job, finished) = measure(&load("pthread", &flags));
        let own = only(&account(&finished)["devices"]).clone();
        assert_agrees(only(&job["devices"]), &own);
        let [copied, touched] = ["hostToDeviceBytes", "touchedBytes"].map(|field| number(&own[field]));
        match touch {
            "none" => assert!(copied + touched == 0.0 && own["wrongWords"].is_null(), "{own:#}"),
            "once" => assert_eq!((copied, touched, number(&own["wrongWords"])), (SIZE, 2.0 * SIZE, 0.0)),
            _ => assert!(
                copied == SIZE && own["touchSeconds"] == own["kernelSeconds"] && own["wrongWords"] == 0,
                "{own:#}"
            ),
        }
    }
}

fn any_number_of_devices_and_blocks_is_loaded() {
    let (job, finished) =
        measure(&load(&["basic"; 10].join(" "), "-d opencl:0 --size 1000 --duration 0.3 --json"));
    let own = account(&finished);
    assert_eq!((items(&own["devices"]).len(), items(&job["devices"]).len()), (10, 10));
    for own in items(&own["devices"]) {
        let mapped =
            items(&job["processes"][0]["devices"]).iter().find(|it| it["localId"] == own["localId"]).unwrap();
        assert_agrees(
            items(&job["devices"]).iter().find(|it| it["deviceId"] == mapped["deviceId"]).unwrap(),
            own,
        );
    }
    // With 1 GiB, PoCL allows 256 MiB in one buffer.
    let mut large = load("pthread", "-d opencl --touch once --size 260MiB --duration 0.1 --json");
    let own = account(&finish(large.env("POCL_MEMORY_LIMIT", "1")).succeeded());
    assert!(
        own["devices"][0]["wrongWords"] == 0 && own["devices"][0]["touchedBytes"] == 520 << 20,
        "{own:#}"
    );
}

/// A slow machine can only fall short of the duty, so the last kernel is the only excess.
fn kernels_keep_to_their_duty() {
    let run = |duty| {
        let flags = format!("-d opencl --touch none --duration 2 --duty {duty} --json");
        account(&finish(&mut load("pthread", &flags)).succeeded())["devices"][0].clone()
    };
    let (some, none) = (run("10%"), run("0"));
    assert!(
        number(&some["kernels"]) > 0.0 && number(&some["kernelSeconds"]) < 0.4 * number(&some["seconds"]),
        "{some:#}"
    );
    assert!(none["kernels"] == 0 && number(&none["seconds"]) >= 2.0, "{none:#}");
}

fn what_cannot_be_done_is_refused() {
    let listed = finish(&mut load("pthread pthread", "--list")).succeeded().stdout;
    assert!(listed.contains("\nopencl:0.1 ") && listed.ends_with("device, pinned, managed\n"), "{listed}");
    for (flags, words) in [
        (
            "-d opencl --memory malloc",
            "opencl:0.0 cannot use malloc memory; choose from device, pinned, managed",
        ),
        ("-d opencl --size 1000TB", "does not fit on opencl:0.0"),
        ("-d opencl --size 1000TB --memory pinned", "does not fit in the host's memory"),
        ("-d opencl:0.7", "no device \"opencl:0.7\"; choose from opencl:0.0"),
        ("--size 0", "positive size"),
        ("--duty 150%", "--duty"),
    ] {
        assert_eq!(assert_refused(&mut load("pthread", flags), words).stdout, "");
    }
    assert_refused(
        load("pthread", "-d opencl").env("OCL_ICD_VENDORS", "/nonexistent"),
        "no platform is installed",
    );
}

fn the_doctor_compares_the_two_accounts() {
    let check = |devices: &str| {
        let mut doctor = on_pocl(gputally(), "pthread");
        let found = account(&finish(doctor.args([
            "doctor",
            "--json",
            "--timeout=2m",
            "--config=/dev/null",
            "--load",
            devices,
        ])));
        items(&found["checks"]).last().unwrap().clone()
    };
    let (sound, missing) = (check("opencl"), check("opencl:9"));
    assert!(sound["name"] == "load" && sound["status"] == "ok", "{sound}");
    assert!(
        missing["status"] == "failed" && missing["detail"].to_string().contains("no device"),
        "{missing}"
    );
}
