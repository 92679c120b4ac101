//! A load's own counts and times. A field that a job's report also has means the same there.

use std::fmt;

use anyhow::anyhow;
use gputally_api::fields::Unit;
use gputally_api::text::seconds;
use serde::{Deserialize, Serialize};

use super::engine::{Device, Runtime};
use super::options::{Memory, Touch};
use crate::view::table::Column::{Figure, Rest, Text};
use crate::view::table::Table;
use crate::view::text::{bytes, counted, escaped, figure, percent};

#[derive(Serialize, Deserialize)]
pub struct Account {
    pub memory: Memory,
    pub touch: Touch,
    pub duty: f64,
    /// Whether a signal or another device's error ended the load early.
    pub interrupted: bool,
    pub devices: Vec<DeviceAccount>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceAccount {
    pub device: String,
    pub model: String,
    pub runtime: Runtime,
    pub local_id: u32,
    pub size_bytes: u64,
    /// From the first kernel to the end of the duration.
    pub seconds: f64,
    pub kernels: u64,
    pub kernel_seconds: f64,
    /// The bytes that kernels read, plus those that they wrote.
    pub touched_bytes: u64,
    /// The time of the kernels that touched memory.
    pub touch_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth_bytes_per_second: Option<f64>,
    pub host_to_device_bytes: u64,
    pub host_to_device_seconds: f64,
    pub device_to_host_bytes: u64,
    pub device_to_host_seconds: f64,
    /// Absent where the memory was not read back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong_words: Option<u64>,
}

impl DeviceAccount {
    pub(super) fn corruption(&self) -> Option<anyhow::Error> {
        let wrong = counted(self.wrong_words.filter(|&count| count > 0)?, "word", "words");
        Some(anyhow!("{}: {wrong} came back wrong; its memory or its driver is faulty", self.device))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory, touch, .. } = self;
        for own in &self.devices {
            writeln!(out, "{}  {}", own.device, escaped(&own.model))?;
            writeln!(out, "  Memory       {} of {memory} memory, touch {touch}", bytes(own.size_bytes))?;
            let share = percent(if own.seconds > 0.0 { own.kernel_seconds / own.seconds } else { 0.0 });
            let [busy, whole] = [own.kernel_seconds, own.seconds].map(seconds);
            writeln!(out, "  Kernels      {} in {busy}, {share} of {whole}", own.kernels)?;
            for (what, count, time) in [
                ("Touched", own.touched_bytes, own.touch_seconds),
                ("To device", own.host_to_device_bytes, own.host_to_device_seconds),
                ("To host", own.device_to_host_bytes, own.device_to_host_seconds),
            ] {
                if count > 0 && time > 0.0 {
                    let rate = figure(Unit::Bytes, count as f64 / time);
                    writeln!(out, "  {what:13}{} at {rate}/s", bytes(count))?;
                }
            }
            if own.wrong_words == Some(0) {
                writeln!(out, "  Read back    every word is right")?;
            }
        }
        if self.interrupted { writeln!(out, "Ended early.") } else { Ok(()) }
    }
}

pub fn list(devices: &[Device]) -> String {
    Table::new("", devices)
        .column(Text("Device"), |device| &device.name)
        .column(Rest("Model"), |device| &device.model)
        .column(Figure("Memory"), |device| bytes(device.memory_bytes))
        .column(Text("Kinds"), Device::kinds)
        .to_string()
}
