//! What the drivers know of the node's devices at one moment.

use std::collections::BTreeMap;
use std::time::Instant;

use gputally_model::DeviceId;
use gputally_model::report::Vendor;
use gputally_model::report::{HealthState, PciAddress};
use serde::{Deserialize, Serialize};

use super::health::{Health, UNREAD, XidCount, XidRecord};

/// Every device that a driver has listed since the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// In PCI order, each card before its partitions. A card that is lost stays listed.
    pub cards: Vec<Card>,
    /// One for each vendor.
    pub backends: Vec<Backend>,
    /// The latest XIDs, oldest first. A gap in their sequence numbers counts those that were dropped.
    pub incidents: Vec<XidRecord>,
    /// Whether an operator's lease runs.
    pub released: bool,
    /// The number of the latest [`Lease`](super::Lease), running or not.
    pub leases: u64,
}

impl Inventory {
    /// The GPU or partition with this ID.
    pub fn card(&self, id: &DeviceId) -> Option<&Card> {
        self.cards.iter().find(|card| card.id == *id)
    }

    /// The partitions of a card that exist now. A job is given those, and never the card.
    pub fn partitions<'a>(&'a self, id: &'a DeviceId) -> impl Iterator<Item = &'a Card> {
        self.cards.iter().filter(move |card| card.parent.as_ref() == Some(id) && !card.is_former_partition())
    }

    /// Whether every back end has finished or failed its first round. Until then a PCI address may
    /// not resolve to the ID that it will have.
    pub fn settled(&self) -> bool {
        self.backends.iter().all(|backend| backend.state != BackendState::Starting)
    }
}

/// The status of one vendor's poller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// The vendor whose devices the poller reads.
    pub vendor: Vendor,
    /// The poller's state.
    pub state: BackendState,
    /// Why the state is not `Active`; else empty.
    pub reason: String,
    /// The version of the driver that was last loaded, if the driver reports one.
    pub driver_version: Option<String>,
    /// Whether the poller process exists, and so may have the driver open.
    pub holds_driver: bool,
}

/// The state of a [`Backend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    /// The first polling round is not complete.
    Starting,
    /// Every device answers.
    Active,
    /// The poller runs, but some device does not answer.
    Degraded,
    /// The node has no such driver, which is normal.
    Absent,
    /// The poller could not start, or has stopped, and will be restarted.
    Failed,
    /// An operator has released the driver for a time.
    Released,
}

/// A whole GPU, or a partition of one such as a MIG instance.
#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    /// The node-unique ID: the UUID, else the PCI address.
    pub id: DeviceId,
    /// The manufacturer.
    pub vendor: Vendor,
    /// The product's name.
    pub name: String,
    /// As the vendor's tools print it: `GPU-…` or `MIG-…`.
    pub uuid: Option<String>,
    /// The PCI address. A partition has its card's.
    pub pci: Option<PciAddress>,
    /// The card that this is a partition of.
    pub parent: Option<DeviceId>,
    /// Which part of its card a partition is.
    pub partition: Option<Partition>,
    /// NVML's index, or the position among KFD's GPU nodes. Never used as an identity, since it can change. A MIG
    /// instance has none, nor has a partitioned AMD card.
    pub index: Option<u32>,
    /// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`, for a device that has an index. Never used as an identity.
    pub minor: Option<u32>,
    /// Whether the device is fit for work. A partition is no healthier than its card.
    pub health: Health,
    /// The share of the driver's last sampling window in which the device was busy, from 0 to 1.
    pub utilization: Reading<f64>,
    /// Device memory in use.
    pub memory_used_bytes: Reading<u64>,
    /// Total device memory.
    pub memory_total_bytes: Reading<u64>,
    /// Power draw.
    pub power_watts: Reading<f64>,
    /// The power limit.
    pub power_limit_watts: Reading<f64>,
    /// The energy used since the daemon's first reading, which never falls. Only a whole card has it.
    pub energy_joules: Reading<f64>,
    /// Whether the energy is integrated from power, because there is no counter.
    pub energy_estimated: bool,
    /// The die's temperature.
    pub temperature_celsius: Reading<f64>,
    /// The processes that the driver lists on the device, by PID. A partitioned card leaves them to its partitions.
    pub processes: Reading<Vec<CardProcess>>,
    /// Activity, clocks and memory errors.
    pub detail: Detail,
    /// How often each XID has occurred.
    pub xids: BTreeMap<u32, XidCount>,
}

impl Card {
    /// Whether this is a partition that no longer exists, as after a change of layout.
    pub fn is_former_partition(&self) -> bool {
        self.parent.is_some() && self.health.state == HealthState::Lost
    }
}

/// Which part of a card a partition is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partition {
    /// One of NVIDIA's MIG instances.
    Mig {
        /// The ID of its GPU instance.
        gpu_instance: u32,
        /// The ID of its compute instance, within that.
        compute_instance: u32,
        /// The N of `/dev/nvidia-caps/nvidia-capN` for each of the two. A process needs both files.
        capability_minors: Option<[u32; 2]>,
    },
    /// One of AMD's compute partitions.
    Amd {
        /// The partition's number, from 0. Runtimes report it in place of the PCI function.
        number: u32,
    },
}

/// A device's activity, clocks and memory errors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail {
    /// The share of the multiprocessors that had work, from 0 to 1.
    pub sm_activity: Reading<f64>,
    /// The resident warps, as a share of the maximum.
    pub sm_occupancy: Reading<f64>,
    /// The share of time in which the tensor cores worked.
    pub tensor_activity: Reading<f64>,
    /// How busy the memory was, from 0 to 1.
    pub memory_activity: Reading<f64>,
    /// The multiprocessors' clock.
    pub sm_clock_hertz: Reading<f64>,
    /// The memory's clock.
    pub memory_clock_hertz: Reading<f64>,
    /// Why the clocks are throttled now.
    pub throttles: Reading<Vec<Throttle>>,
    /// Memory errors that were corrected, since the driver was loaded or the GPU reset.
    pub ecc_corrected: Reading<u64>,
    /// Memory errors that could not be corrected, over the same time.
    pub ecc_uncorrected: Reading<u64>,
    /// Whether the daemon is listening for XIDs.
    pub xid_watch: Reading<()>,
}

/// A reason for a clock to be below its highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Throttle {
    /// There is no work.
    Idle,
    /// An operator or a display has set the clocks.
    ClockSetting,
    /// The power limit.
    PowerCap,
    /// The clocks are synchronised with other GPUs'.
    SyncBoost,
    /// The temperature is being kept in range.
    Thermal,
    /// The hardware has slowed itself, which it also does briefly to change clocks.
    HardwareSlowdown,
    /// The hardware has slowed itself because it is too hot.
    HardwareThermal,
    /// The power supply has signalled the GPU to slow down.
    PowerBrake,
    /// A reason that has no name here.
    Other,
}

impl Throttle {
    /// The health problem that this reason indicates, if a healthy device never has it.
    pub(super) fn fault(self) -> Option<&'static str> {
        match self {
            Self::HardwareThermal => Some("it is too hot, and has slowed itself"),
            Self::PowerBrake => Some("its power supply has slowed it"),
            _ => None,
        }
    }
}

/// A process that holds a context or memory on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CardProcess {
    /// The PID in the host's namespace.
    pub pid: u32,
    /// The device memory that the process holds, if the driver reports it.
    pub memory_bytes: Option<u64>,
    /// The share of the last seconds in which its kernels ran, from 0 to 1, where the driver says.
    pub utilization: Option<f64>,
    /// The share of the compute units that its waves filled at one instant, where the driver says.
    pub occupancy: Option<f64>,
    /// Whether the process only does graphics, as a display server does.
    pub graphics_only: bool,
}

/// A value from a driver, or why there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading<T> {
    /// Present if `Ok`; the last good value, if any, if `Stale`; else absent.
    pub value: Option<T>,
    /// Whether the value is current.
    pub status: ReadingStatus,
    /// Why the status is not `Ok`; else empty.
    pub reason: String,
    /// When the last good value was read, if ever.
    pub at: Option<Instant>,
}

impl<T> Default for Reading<T> {
    fn default() -> Self {
        Self { value: None, status: ReadingStatus::Stale, reason: UNREAD.to_owned(), at: None }
    }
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
