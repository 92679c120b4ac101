//! The device back ends, on a fake NVML and a made-up sysfs tree.

mod amd;
pub mod fake_nvml;
pub mod fake_sysfs;
mod nvidia;
mod ordinals;
mod rocm_smi;
mod sampled;

use gputally_proto::v1::GetNodeRequest;
use gputally_proto::v1::node_service_client::NodeServiceClient;
use libtest_mimic::Trial;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::support::{Daemon, Value, assert_near, items, number, wait_for};

const OK: &str = "READING_STATUS_OK";
const STALE: &str = "READING_STATUS_STALE";
const UNSUPPORTED: &str = "READING_STATUS_UNSUPPORTED";
const LOST: &str = "READING_STATUS_LOST";

const READINGS: [&str; 5] =
    ["utilization", "memoryUsedBytes", "memoryTotalBytes", "powerWatts", "temperatureCelsius"];

pub fn cases() -> Vec<Trial> {
    [amd::cases(), nvidia::cases(), ordinals::cases(), rocm_smi::cases(), sampled::cases()]
        .into_iter()
        .flatten()
        .collect()
}

/// Waits until `gpus` lists the device and `accept` holds for it.
#[track_caller]
fn device_when(daemon: &Daemon, id: &str, accept: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("device {id}"), || {
        items(&daemon.query(&["gpus"])["devices"])
            .iter()
            .find(|found| found["id"] == id && accept(found))
            .cloned()
    })
}

/// Waits until the device's utilisation has this status, for a reason that contains `reason`.
#[track_caller]
fn device_in(daemon: &Daemon, id: &str, status: &str, reason: &str) -> Value {
    device_when(daemon, id, |device| {
        device["utilization"]["status"] == status && text(&device["utilization"]["reason"]).contains(reason)
    })
}

/// Waits until the vendor's back end is in this state, and gives its reason.
#[track_caller]
fn backend_in(daemon: &Daemon, vendor: &str, state: &str) -> String {
    wait_for(&format!("{vendor} to be {state}"), || {
        let answer = call(daemon, async |client| client.get_node(GetNodeRequest {}).await).unwrap();
        let found = items(&answer["node"]["backends"])
            .iter()
            .find(|found| found["vendor"] == vendor && found["state"] == state);
        Some(text(&found?["reason"]).to_owned())
    })
}

/// Makes a call for which there is no command, and gives the answer as JSON.
fn call<T: serde::Serialize>(
    daemon: &Daemon,
    call: impl AsyncFnOnce(&mut NodeServiceClient<Channel>) -> Result<Response<T>, Status>,
) -> Result<Value, Code> {
    let address = format!("unix://{}", daemon.dir().join("api.sock").display());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let answer =
        runtime.block_on(async { call(&mut NodeServiceClient::connect(address).await.unwrap()).await });
    answer.map(|answer| serde_json::to_value(answer.get_ref()).unwrap()).map_err(|status| status.code())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Checks the five [`READINGS`]. `None` stands for unsupported, with a reason and no value.
#[track_caller]
fn assert_readings(device: &Value, expected: [Option<f64>; 5]) {
    for (name, expected) in READINGS.into_iter().zip(expected) {
        let reading = &device[name];
        if let Some(expected) = expected {
            assert_eq!(reading["status"], OK, "{name} of {device}");
            assert_near(name, number(&reading["value"]), expected, 1e-9);
        } else {
            assert_eq!(
                (text(&reading["status"]), &reading["value"]),
                (UNSUPPORTED, &Value::Null),
                "{name} of {device}"
            );
            assert_ne!(text(&reading["reason"]), "");
        }
    }
}

/// The driver's list for a device: each PID with its memory.
fn processes(device: &Value) -> Vec<(f64, Option<f64>)> {
    let entry = |process: &Value| (number(&process["pid"]), process.get("memoryBytes").map(number));
    items(&device["processes"]).iter().map(entry).collect()
}
