//! What the drivers know of the node's devices at one moment.

use std::collections::BTreeMap;

use gputally_model::DeviceId;
use gputally_model::report::{HealthState, PciAddress, Vendor};
use serde::{Deserialize, Serialize};

use super::health::{Health, XidCount, XidRecord};
use super::readings::{Reading, Readings};

/// Every device that a driver has listed since the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// In PCI order, each card before its partitions. A card that is lost stays listed.
    pub gpus: Vec<Gpu>,
    pub backends: Vec<Backend>,
    /// The latest XIDs, oldest first. A gap in their sequence numbers counts those that were dropped.
    pub xids: Vec<XidRecord>,
    /// Whether an operator's lease runs.
    pub released: bool,
    /// The number of the latest lease, running or not.
    pub leases: u64,
}

impl Inventory {
    /// The GPU or partition with this ID.
    pub fn gpu(&self, id: &DeviceId) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.id == *id)
    }

    /// The partitions of a card that exist now. A job is given those, and never the card.
    pub fn partitions<'a>(&'a self, id: &'a DeviceId) -> impl Iterator<Item = &'a Gpu> {
        self.gpus.iter().filter(move |gpu| gpu.parent.as_ref() == Some(id) && !gpu.is_former_partition())
    }

    /// The GPU with which this one shares a power sensor.
    pub fn twin(&self, gpu: &Gpu) -> Option<&Gpu> {
        gpu.twin.and_then(|pci| self.gpus.iter().find(|other| other.pci == Some(pci)))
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
    pub vendor: Vendor,
    pub state: BackendState,
    /// Why the state is not `Active`; else empty.
    pub reason: String,
    /// The version of the driver that was last loaded, if the driver reports one.
    pub driver_version: Option<String>,
    /// Whether the poller process exists, and so may have the driver open.
    pub holds_driver: bool,
}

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
#[derive(Clone, Debug, PartialEq, derive_more::Deref)]
pub struct Gpu {
    #[deref]
    pub info: GpuInfo,
    pub vendor: Vendor,
    /// A partition is no healthier than its card.
    pub health: Health,
    pub readings: Readings,
    /// Whether the energy is integrated from power, because there is no counter.
    pub energy_estimated: bool,
    /// The processes that the driver lists on the device, by PID. A partitioned card leaves them to its partitions.
    pub processes: Reading<Vec<GpuProcess>>,
    /// How often each XID has occurred.
    pub xids: BTreeMap<u32, XidCount>,
}

/// Which device a [`Gpu`] is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// The node-unique ID: the UUID, else the PCI address.
    pub id: DeviceId,
    pub name: String,
    /// As the vendor's tools print it: `GPU-…` or `MIG-…`.
    pub uuid: Option<String>,
    /// The PCI address. A partition has its card's.
    pub pci: Option<PciAddress>,
    /// The card that this is a partition of.
    pub parent: Option<DeviceId>,
    pub partition: Option<Partition>,
    /// NVML's index, or the position among KFD's GPU nodes. Never used as an identity, since it can change. A MIG
    /// instance has none, nor has a partitioned AMD card.
    pub index: Option<u32>,
    /// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`, for a device that has an index. Never used as an identity.
    pub minor: Option<u32>,
    /// The other die of a card whose two dies share one power sensor.
    pub twin: Option<PciAddress>,
}

impl Gpu {
    /// Whether this is a partition that no longer exists, as after a change of layout.
    pub fn is_former_partition(&self) -> bool {
        self.parent.is_some() && self.health.state == HealthState::Lost
    }
}

/// Which part of a card a partition is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partition {
    /// One of NVIDIA's MIG instances: a compute instance within a GPU instance.
    Mig {
        gpu_instance: u32,
        compute_instance: u32,
        /// The number of the instance among its card's, as `nvidia-smi -L` shows it.
        place: u32,
        /// The N of `/dev/nvidia-caps/nvidia-capN` for each of the two. A process needs both files.
        capability_minors: Option<[u32; 2]>,
    },
    /// One of AMD's compute partitions. Runtimes report its number, from 0, in place of the PCI function.
    Amd { number: u32 },
}

/// A process that holds a context or memory on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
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
    /// Whether the process is NVIDIA's MPS server, which only runs its clients' work.
    pub is_mps_server: bool,
}

impl GpuProcess {
    /// Whether the process has work of its own, and so is a job's.
    pub fn computes(&self) -> bool {
        !self.graphics_only && !self.is_mps_server
    }
}
