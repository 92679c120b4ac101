//! Whether a device is fit for work, and the faults that its driver reports.

use std::collections::HashMap;
use std::time::SystemTime;

use gputally_model::DeviceId;
use gputally_model::report::HealthState;

pub(super) const UNREAD: &str = "not read yet";

/// For each GPU, the [`Health::damage`] that an earlier daemon recorded.
pub type HardwareFaults = HashMap<DeviceId, String>;

/// Whether a device is fit for work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    pub state: HealthState,
    /// Why the state is not `Healthy`; else empty.
    pub reason: String,
}

impl Health {
    pub(super) fn new(state: HealthState, reason: impl Into<String>) -> Self {
        Self { state, reason: reason.into() }
    }

    /// The XID that indicates a hardware fault, which comes first in a degraded GPU's reason.
    pub fn damage(&self) -> Option<&str> {
        self.reason.split("; ").next().filter(|fault| fault.starts_with("XID "))
    }

    /// Whether the health is unknown only because the device has not been read yet.
    pub fn is_unread(&self) -> bool {
        self.state == HealthState::Unknown && self.reason == UNREAD
    }
}

/// One XID: an error that NVIDIA's driver reports for a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct XidRecord {
    /// From 1, and one more for each XID since the daemon started.
    pub sequence: u64,
    /// The MIG instance where the driver names one, else the card.
    pub device: DeviceId,
    pub code: u32,
    /// How often the device has had this code, this time included.
    pub count: u64,
    /// The processes that the driver last listed on the device or its partitions. The one at fault
    /// may have died since.
    pub pids: Vec<u32>,
}

/// How often a device has had one XID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XidCount {
    /// Since the daemon started.
    pub count: u64,
    pub latest: SystemTime,
}

/// The likely cause of an XID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XidCause {
    /// A program's own error. The device is unharmed.
    Application,
    /// The device or its firmware. The device is degraded until it is reset.
    Hardware,
    /// Either, or neither. The device's health stays as it is.
    Unclear,
}

/// An XID's meaning and likely cause.
pub fn explain_xid(code: u32) -> (&'static str, XidCause) {
    use XidCause::{Application, Hardware, Unclear};
    match code {
        8 => ("the GPU stopped processing", Unclear),
        11 | 32 => ("a corrupt command stream", Unclear),
        13 => ("an exception in a kernel, such as an access out of range", Application),
        31 => ("a page fault in device memory", Application),
        43 => ("a program's work was stopped after its own fault", Application),
        45 => ("a program's work was cleared away, as when it is killed", Application),
        48 | 171 | 172 => ("an uncorrectable memory error", Hardware),
        61 | 62 => ("an internal microcontroller halted", Hardware),
        63 => ("a memory row or page is marked for replacement", Unclear),
        64 => ("a memory row or page could not be replaced", Hardware),
        68 => ("an exception in the video decoder", Application),
        69 => ("an illegal command to the graphics engine", Unclear),
        74 => ("an NVLink error", Hardware),
        79 => ("the GPU fell off the bus", Hardware),
        92 => ("a high rate of corrected memory errors", Unclear),
        94 => ("a memory error that was contained to one program", Unclear),
        95 => ("a memory error that could not be contained", Hardware),
        109 => ("a context switch timed out", Application),
        110 => ("a security fault in the hardware", Hardware),
        119 => ("the GPU's firmware did not answer", Hardware),
        120 => ("an error in the GPU's firmware", Hardware),
        140 => ("a memory error that was not recovered", Hardware),
        143 => ("the GPU failed to initialise", Hardware),
        144..=150 | 155 => ("an NVLink event, which may be fatal; see the kernel's log", Unclear),
        154 => ("the driver recommends a recovery action; see the kernel's log", Unclear),
        156 | 160 => ("a faulty part of the GPU is marked for retirement", Unclear),
        157 | 161 => ("a faulty part of the GPU could not be retired", Hardware),
        158 => ("a fatal timeout in the GPU", Hardware),
        167 => ("a fatal timeout on PCIe", Hardware),
        169 => ("the security microcontroller halted", Hardware),
        173 => ("the link to the CPU failed", Hardware),
        _ => ("see NVIDIA's catalogue of XIDs", Unclear),
    }
}
