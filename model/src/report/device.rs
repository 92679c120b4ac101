//! Which device a report means, and on what evidence.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::PciAddress;
use crate::DeviceId;

/// The evidence for a mapping from a local ordinal to an ID, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum IdentityEvidence {
    /// The runtime reported the device's UUID.
    Uuid,
    /// The runtime reported its PCI address.
    PciAddress,
    /// The runtime reported only a description.
    Description,
    /// A visibility environment variable names its UUID.
    VisibleUuid,
    /// The visibility environment variables give an index, and the driver lists the process on the device.
    DriverProcess,
    /// The visibility environment variables give an index, and nothing confirms it.
    VisibleIndex,
}

/// A device's identity, with its evidence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceIdentity {
    /// The node-unique ID.
    pub id: DeviceId,
    /// The evidence for the ID.
    pub evidence: IdentityEvidence,
    /// The driver's name for the device, else the runtime's, which is a job's own text.
    pub name: String,
    /// The device's maker, if there is a back end for it.
    pub vendor: Option<Vendor>,
    /// The device's PCI address.
    pub pci: Option<PciAddress>,
}

/// A maker of devices for which there is a back end.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Vendor {
    /// Read through NVML.
    #[display("NVIDIA")]
    Nvidia,
    /// Read from the `amdgpu` driver's sysfs files.
    #[display("AMD")]
    Amd,
}

impl Vendor {
    /// Every vendor.
    pub const ALL: [Self; 2] = [Self::Nvidia, Self::Amd];

    /// The vendor that has this PCI vendor ID.
    pub fn from_pci(id: u64) -> Option<Self> {
        match id {
            0x10de => Some(Self::Nvidia),
            0x1002 => Some(Self::Amd),
            _ => None,
        }
    }
}

/// Whether a device is fit for work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HealthState {
    /// The device answers, and its driver knows of no fault.
    Healthy,
    /// The device answers, but its hardware has a fault.
    Degraded,
    /// A driver call for the device does not return.
    Unresponsive,
    /// The device fell off the bus, needs a reset, or left the driver's list.
    Lost,
    /// An operator has made the daemon let go of the driver.
    Released,
    /// The device has not been read yet, or the driver fails.
    Unknown,
}
