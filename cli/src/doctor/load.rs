//! The check that runs `gputally load` under the shim, and compares the report with the load's own counts.

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gputally_api::text::seconds;
use gputally_proto::v1::{Job, JobDevice, RuntimeKind};
use rustix::process::{Pid, Signal};

use super::finding::Finding;
use crate::load::{Account, DeviceAccount, Runtime};
use crate::run;
use crate::view::text::bytes;

/// The fraction by which the two kernel times may differ.
const TOLERANCE: f64 = 0.02;

pub fn check(devices: &str, limit: Duration) -> Finding {
    match measure(devices, limit) {
        Ok((account, job)) => Finding::of_all(account.devices.iter().map(|own| compare(own, &job)).collect()),
        Err(error) => Finding::failed(format!("the load failed: {error:#}"), "try `gputally load` by itself"),
    }
}

fn measure(devices: &str, limit: Duration) -> Result<(Account, Job)> {
    let (dir, binary) = (run::private_dir()?, std::env::current_exe()?);
    let file = dir.path().join("report.json");
    let mut command = Command::new(&binary);
    command.args(["run", "--json"]).arg(&file).arg("--").arg(&binary);
    command
        .args(["load", "--json", "--size=32MiB", "--duration=1s", "--duty=50%"])
        .arg(format!("--device={devices}"));
    command.env("GPUTALLY_LEVEL", "full").env_remove("GPUTALLY_DEBUG");
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (pid, (sender, receiver)) = (Pid::from_child(&child), mpsc::channel());
    std::thread::Builder::new().spawn(move || sender.send(child.wait_with_output()))?;
    let Ok(output) = receiver.recv_timeout(limit) else {
        // A second signal makes the load exit without waiting for its driver.
        for signal in [Signal::INT, Signal::TERM] {
            let _ = rustix::process::kill_process(pid, signal);
        }
        bail!("it did not end in {}", humantime::format_duration(limit));
    };
    let output = output?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let first = stderr
            .lines()
            .find_map(|line| line.strip_prefix("gputally: ").filter(|it| !it.starts_with("job ")));
        bail!("{}", first.map_or_else(|| output.status.to_string(), str::to_owned));
    }
    let account = serde_json::from_slice(&output.stdout).context("its account cannot be read")?;
    Ok((account, serde_json::from_slice(&std::fs::read(file)?).context("its report cannot be read")?))
}

fn reported<'a>(own: &DeviceAccount, job: &'a Job) -> Option<&'a JobDevice> {
    let runtime = if own.runtime == Runtime::Cuda { RuntimeKind::Cuda } else { RuntimeKind::Opencl };
    let mut seen = job.processes.iter().flat_map(|process| &process.devices);
    let id = &seen.find(|it| it.runtime() == runtime && it.local_id == Some(own.local_id))?.device_id;
    job.devices.iter().find(|device| device.device_id == *id && device.kernels.is_some())
}

fn compare(own: &DeviceAccount, job: &Job) -> Finding {
    let name = &own.device;
    let Some(seen) = reported(own, job) else {
        let why: String = job.unseen.iter().map(|gap| format!(" {}", gap.description)).collect();
        let cure = match own.runtime {
            Runtime::Cuda => "see the cupti check",
            Runtime::Opencl => {
                "put an OpenCL loader with layers, such as ocl-icd 2.3, first on LD_LIBRARY_PATH"
            }
        };
        return Finding::failed(format!("the shim saw none of the work on {name}.{why}"), cure);
    };
    let counts = [
        ("kernels", seen.kernels(), own.kernels),
        ("bytes to the device", seen.host_to_device_bytes(), own.host_to_device_bytes),
        ("bytes to the host", seen.device_to_host_bytes(), own.device_to_host_bytes),
    ];
    let cure =
        "do not trust this device's metrics; run this again on an idle node, and report it if it lasts";
    if let Some((what, seen, own)) = counts.into_iter().find(|(_, seen, own)| seen != own) {
        return Finding::failed(
            format!("on {name} the shim counted {seen} {what}, and the load {own}"),
            cure,
        );
    }
    let error = (seen.kernel_seconds() / own.kernel_seconds - 1.0).abs();
    let times =
        format!("{} of kernels against {}", seconds(seen.kernel_seconds()), seconds(own.kernel_seconds));
    if error <= TOLERANCE {
        let moved = bytes(own.host_to_device_bytes);
        Finding::ok(format!("on {name} the report agrees with the load: {times}, and {moved} each way"))
    } else {
        Finding::failed(format!("on {name} the report has {times} by the load's own clock"), cure)
    }
}

#[test]
fn a_report_that_differs_from_the_account_fails() {
    use serde_json::json;

    use super::finding::Status;

    let own = json!({
        "device": "cuda:1", "model": "", "runtime": "cuda", "localId": 1, "sizeBytes": 16, "seconds": 2, "kernels": 5,
        "kernelSeconds": 1, "touchedBytes": 0, "touchSeconds": 0, "hostToDeviceBytes": 16, "hostToDeviceSeconds": 0,
        "deviceToHostBytes": 16, "deviceToHostSeconds": 0,
    });
    let own = serde_json::from_value(own).unwrap();
    for (ordinal, time, moved, expected) in [
        (1, 1.01, 16, Status::Ok),
        (1, 1.03, 16, Status::Failed),
        (1, 1.0, 15, Status::Failed),
        (0, 1.0, 16, Status::Failed),
    ] {
        let job = json!({
            "processes": [{"devices": [{"runtime": "RUNTIME_KIND_CUDA", "localId": ordinal, "deviceId": "a"}]}],
            "devices": [{
                "deviceId": "a", "kernels": 5, "kernelSeconds": time, "hostToDeviceBytes": 16, "deviceToHostBytes": moved,
            }],
        });
        assert_eq!(compare(&own, &serde_json::from_value(job).unwrap()).status, expected);
    }
}
