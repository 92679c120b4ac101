//! What a process without the shim means by its device 0.

use std::process::Command;

use gputally_proto::v1::ResolveDeviceRequest;
use libtest_mimic::Trial;
use tonic::Code;

use super::fake_nvml::{self, FakeNvml, NVML};
use super::fake_sysfs::{self, FakeSysfs};
use super::{call, text};
use crate::support::{Daemon, Running, case, finish, items};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(two_cuda_processes_mean_different_gpus_by_zero, NVML),
        case!(two_confined_jobs_with_one_variable_get_their_own_gpus, NVML),
        case!(a_confined_job_is_mapped_once_it_is_on_all_of_its_gpus, NVML),
        case!(an_ambiguous_variable_gives_no_guess, NVML),
        case!(two_hip_processes_mean_different_gpus_by_zero),
    ]
}

/// A process with only these variables. It has started by the time that it echoes.
fn process(variables: &[(&str, &str)]) -> Running {
    let mut process = Running::start(Command::new("/bin/cat").env_clear().envs(variables.iter().copied()));
    process.send_line("started");
    process.read_line();
    process
}

fn resolve(daemon: &Daemon, process: &Running, local_id: u32) -> Result<serde_json::Value, Code> {
    let request = ResolveDeviceRequest { pid: process.pid(), local_id, ..Default::default() };
    call(daemon, async |client| client.resolve_device(request).await)
}

/// Checks both `ps --json` and `ResolveDevice`.
#[track_caller]
fn assert_means(daemon: &Daemon, process: &Running, local_id: u32, id: &str, evidence: &str) {
    let listed = daemon.process_when(process.pid(), |listed| {
        items(&listed["devices"]).iter().any(|device| device["localId"] == local_id)
    });
    let device = items(&listed["devices"]).iter().find(|device| device["localId"] == local_id);
    let expected = (id, &*format!("DEVICE_EVIDENCE_{evidence}"));
    assert_eq!(
        device.map(|device| (text(&device["deviceId"]), text(&device["evidence"]))),
        Some(expected),
        "{listed}"
    );
    let resolved = resolve(daemon, process, local_id).unwrap();
    assert_eq!((text(&resolved["device"]["id"]), text(&resolved["evidence"])), expected);
}

fn two_cuda_processes_mean_different_gpus_by_zero() {
    let fake = FakeNvml::with_cards(4);
    let by_index = process(&[("CUDA_VISIBLE_DEVICES", "3,0")]);
    let by_uuid = process(&[("CUDA_VISIBLE_DEVICES", &fake_nvml::uuid(1)[..12])]);
    fake.set(&format!("3.compute {}:4096\n1.compute {}:4096", by_index.pid(), by_uuid.pid()));
    let daemon = fake.daemon();
    assert_means(&daemon, &by_index, 0, &fake_nvml::uuid(3), "DRIVER_PROCESS");
    assert_means(&daemon, &by_index, 1, &fake_nvml::uuid(0), "VISIBLE_INDEX");
    assert_means(&daemon, &by_uuid, 0, &fake_nvml::uuid(1), "VISIBLE_UUID");
    assert_eq!(resolve(&daemon, &by_uuid, 1), Err(Code::NotFound));
}

fn two_confined_jobs_with_one_variable_get_their_own_gpus() {
    let fake = FakeNvml::with_cards(4);
    let jobs = ["11", "12"].map(|job| process(&[("CUDA_VISIBLE_DEVICES", "0"), ("SLURM_JOB_ID", job)]));
    fake.set(&format!("1.compute {}:4096\n2.compute {}:4096", jobs[0].pid(), jobs[1].pid()));
    let daemon = fake.daemon();
    assert_means(&daemon, &jobs[0], 0, &fake_nvml::uuid(1), "DRIVER_PROCESS");
    assert_means(&daemon, &jobs[1], 0, &fake_nvml::uuid(2), "DRIVER_PROCESS");
}

fn a_confined_job_is_mapped_once_it_is_on_all_of_its_gpus() {
    let fake = FakeNvml::with_cards(4);
    let job = process(&[("CUDA_VISIBLE_DEVICES", "0,1"), ("SLURM_JOB_ID", "11")]);
    fake.set(&format!("3.compute {}:4096", job.pid()));
    let daemon = fake.daemon();
    daemon.process_when(job.pid(), |listed| !items(&listed["devices"]).is_empty());
    assert_eq!(resolve(&daemon, &job, 0), Err(Code::NotFound));
    fake.set(&format!("2.compute {}:4096", job.pid()));
    assert_means(&daemon, &job, 0, &fake_nvml::uuid(2), "DRIVER_PROCESS");
    assert_means(&daemon, &job, 1, &fake_nvml::uuid(3), "DRIVER_PROCESS");
}

fn an_ambiguous_variable_gives_no_guess() {
    let fake = FakeNvml::with_cards(2);
    let job = process(&[("CUDA_VISIBLE_DEVICES", "0,1")]);
    fake.set(&format!("1.name Fake H100\n1.compute {}:4096", job.pid()));
    let daemon = fake.daemon();
    let listed = daemon.process_when(job.pid(), |listed| !listed["unmappedReason"].is_null());
    let [device] = items(&listed["devices"]) else { panic!("{listed}") };
    assert!(device["deviceId"] == fake_nvml::uuid(1) && device["localId"].is_null(), "{device}");
    assert_eq!(resolve(&daemon, &job, 0), Err(Code::NotFound));

    let request = ResolveDeviceRequest { pid: job.pid(), ..Default::default() };
    let refusal = call(&daemon, async |client| {
        Ok(client.resolve_device(request).await.unwrap_err().message().to_owned().into())
    });
    let table = finish(daemon.client().arg("ps")).succeeded().stdout;
    for told in [text(&listed["unmappedReason"]), text(&refusal.unwrap()), &table] {
        assert!(told.contains("CUDA_DEVICE_ORDER=PCI_BUS_ID"), "{told}");
    }
}

fn two_hip_processes_mean_different_gpus_by_zero() {
    let tree = FakeSysfs::with_cards(8);
    let [first, second] = ["0,1", "3"]
        .map(|list| process(&[("ROCR_VISIBLE_DEVICES", "0,3,4,7"), ("HIP_VISIBLE_DEVICES", list)]));
    tree.hold(first.pid(), 0, 4096);
    tree.hold(second.pid(), 7, 4096);
    let daemon = tree.daemon();
    assert_means(&daemon, &first, 0, &fake_sysfs::uuid(0), "DRIVER_PROCESS");
    assert_means(&daemon, &first, 1, &fake_sysfs::uuid(3), "VISIBLE_INDEX");
    assert_means(&daemon, &second, 0, &fake_sysfs::uuid(7), "DRIVER_PROCESS");
}
