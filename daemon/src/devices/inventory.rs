//! What the drivers know of the node's devices at one moment.

use std::fmt;
use std::time::Instant;

use gputally_model::DeviceId;
use serde::{Deserialize, Serialize};

use super::PciAddress;

/// Every device that a driver has listed since the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// In PCI order, each card before its partitions. A card that is lost stays listed.
    pub cards: Vec<Card>,
    /// One for each vendor.
    pub backends: Vec<Backend>,
}

impl Inventory {
    /// The card with this ID.
    pub fn card(&self, id: &DeviceId) -> Option<&Card> {
        self.cards.iter().find(|card| card.id == *id)
    }

    /// Whether every back end has finished or failed its first round. Until then a PCI address may
    /// not resolve to the ID that it will have.
    pub fn settled(&self) -> bool {
        self.backends.iter().all(|backend| backend.state != BackendState::Starting)
    }
}

/// A maker of devices for which there is a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Vendor {
    /// Read through NVML.
    Nvidia,
    /// Read from the `amdgpu` driver's sysfs files.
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

impl fmt::Display for Vendor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}

/// How one vendor's poller fares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// Whose devices it reads.
    pub vendor: Vendor,
    /// Its state.
    pub state: BackendState,
    /// Why it is not `Active`; else empty.
    pub reason: String,
}

/// The state of a [`Backend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    /// Its first round is not in.
    Starting,
    /// Every device answers.
    Active,
    /// It runs, but some device does not answer.
    Degraded,
    /// The node has no such driver, which is normal.
    Absent,
    /// It could not start, or it stopped. It is tried again.
    Failed,
}

/// A whole GPU, or a partition of one such as a MIG instance.
#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    /// The node-unique ID: the UUID, else the PCI address.
    pub id: DeviceId,
    /// Its maker.
    pub vendor: Vendor,
    /// The product's name.
    pub name: String,
    /// As the vendor's tools print it: `GPU-…` or `MIG-…`.
    pub uuid: Option<String>,
    /// A partition has its parent's.
    pub pci: Option<PciAddress>,
    /// The card that this is a partition of.
    pub parent: Option<DeviceId>,
    /// NVML's index, or the place among KFD's GPU nodes. A fact, never an identity.
    pub index: Option<u32>,
    /// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`. A fact, never an identity.
    pub minor: Option<u32>,
    /// The share of the driver's last sampling window in which the device was busy, from 0 to 1.
    pub utilization: Reading<f64>,
    /// Device memory in use.
    pub memory_used_bytes: Reading<u64>,
    /// Device memory in all.
    pub memory_total_bytes: Reading<u64>,
    /// Power draw.
    pub power_watts: Reading<f64>,
    /// The die's temperature.
    pub temperature_celsius: Reading<f64>,
    /// The processes that the driver sees on it, by PID.
    pub processes: Reading<Vec<CardProcess>>,
}

/// A process that holds a context or memory on a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardProcess {
    /// In the host's PID namespace.
    pub pid: u32,
    /// The device memory that it holds, where the driver says.
    pub memory_bytes: Option<u64>,
    /// It only draws, as a display server does.
    pub graphics_only: bool,
}

/// A value from a driver, or why there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading<T> {
    /// Present if `Ok`; the last good value, if any, if `Stale`; else absent.
    pub value: Option<T>,
    /// How far to trust it.
    pub status: ReadingStatus,
    /// Why it is not `Ok`; else empty.
    pub reason: String,
    /// When the last good value was read, if ever.
    pub at: Option<Instant>,
}

impl<T> Reading<T> {
    /// The value, if it is current.
    pub fn fresh(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.status == ReadingStatus::Ok)
    }
}

/// The status of a [`Reading`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadingStatus {
    /// Current.
    Ok,
    /// The driver fails or is silent for now.
    Stale,
    /// The device or its driver does not offer it.
    Unsupported,
    /// The device is gone.
    Lost,
}
