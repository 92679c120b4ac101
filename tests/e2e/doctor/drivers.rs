//! The driver and CUPTI, on fakes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use libtest_mimic::Trial;

use super::doctor;
use crate::cuda::script::NEWEST;
use crate::devices::fake_nvml::{FakeNvml, GPU_IS_LOST, NVML, VERSION_MISMATCH, uuid};
use crate::support::{case, finish, gputally, items, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_driver_that_does_not_start_fails(VERSION_MISMATCH, "2m", "reload the kernel module"), NVML),
        case!(a_driver_that_does_not_start_fails("hang", "2s", "dmesg"), NVML),
        case!(a_lost_gpu_fails_and_a_released_driver_is_left_alone, NVML),
        case!(a_gpu_without_a_driver_is_found),
        case!(cuda_is_really_started, NVML, NEWEST.need()),
    ]
}

fn a_driver_that_does_not_start_fails(answer: &str, timeout: &str, cure: &str) {
    let (fake, library) = (FakeNvml::with_cards(1), FakeNvml::library());
    fake.set(&format!("init {answer}"));
    doctor(
        fake.script(&mut gputally()),
        &["--nvml-library", library.to_str().unwrap(), "--timeout", timeout],
    )
    .has("driver", "failed", &["NVIDIA", cure])
    .has("cupti", "skipped", &[]);
    wait_for("the poller's end", || (!fake.device_file().exists() || !fake.is_open()).then_some(()));
}

fn a_lost_gpu_fails_and_a_released_driver_is_left_alone() {
    let fake = FakeNvml::with_cards(2);
    let daemon = fake.daemon();
    let second_is = |state: &str| {
        let is_so = |card: &&crate::support::Value| card["id"] == uuid(1) && card["health"]["state"] == state;
        wait_for(state, || items(&daemon.query(&["gpus"])["devices"]).iter().find(is_so).map(drop));
    };
    second_is("HEALTH_STATE_HEALTHY");
    fake.set(&format!("1.utilization {GPU_IS_LOST}"));
    second_is("HEALTH_STATE_LOST");
    doctor(&mut daemon.client(), &[]).has("driver", "failed", &[&uuid(1), "lost", "reset"]);

    fake.set("1.utilization 5");
    finish(daemon.client().arg("release")).succeeded();
    let starts = fake.starts();
    doctor(fake.script(&mut daemon.client()), &[]).has("cupti", "skipped", &[]).has("injection", "ok", &[]);
    assert_eq!(fake.starts(), starts);
}

fn a_gpu_without_a_driver_is_found() {
    let sysfs = scratch();
    for (address, class) in [("0000:03:00.0", "0x038000\n"), ("0000:02:00.0", "0x060400\n")] {
        let card = sysfs.path().join("bus/pci/devices").join(address);
        fs::create_dir_all(&card).unwrap();
        fs::write(card.join("vendor"), "0x1002\n").unwrap();
        fs::write(card.join("class"), class).unwrap();
    }
    let flags = ["--sysfs", sysfs.path().to_str().unwrap()];
    doctor(&mut gputally(), &flags).has("driver", "warning", &["AMD GPU at 0000:03:00.0", "amdgpu"]);
}

fn cuda_is_really_started() {
    let (fake, directory) = (FakeNvml::with_cards(2), scratch());
    fake.set("version 580.1");
    let daemon = fake.daemon();
    let libcuda = directory.path().join("libcuda.so.1");
    symlink(
        NEWEST.compile("fakes/cuda_driver.c", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]),
        &libcuda,
    )
    .unwrap();
    let client = || {
        let mut client = daemon.client();
        client.env("LD_LIBRARY_PATH", directory.path()).env("GPUTALLY_CUPTI", NEWEST.fake_cupti());
        client
    };
    doctor(&mut client(), &[]).has("driver", "ok", &["NVIDIA 580.1", "2 GPUs"]).has(
        "cupti",
        "ok",
        &[NEWEST.fake_cupti().to_str().unwrap()],
    );
    doctor(client().env("GPUTALLY_CUPTI", "/nonexistent.so"), &[]).has(
        "cupti",
        "failed",
        &["/nonexistent.so"],
    );
    doctor(client().env("FAKE_CUPTI_FAIL", "cuptiSubscribe"), &[]).has(
        "cupti",
        "failed",
        &["cuptiSubscribe"],
    );
    doctor(client().env("CUDA_INJECTION64_PATH", "/other.so"), &[]).has("cupti", "warning", &["/other.so"]);

    // Opening a pipe blocks, as a call into a hung driver does.
    fs::remove_file(&libcuda).unwrap();
    finish(Command::new("mkfifo").arg(&libcuda)).succeeded();
    doctor(&mut client(), &["--timeout", "5s"]).has("cupti", "failed", &["no answer in 5s"]);
}
