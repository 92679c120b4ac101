//! NVIDIA's cards and MIG instances, through NVML.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use super::driver::{self, Driver, Fault, Identity, Sensors, Slot, Stopped, Task};
use super::{CardProcess, PciAddress, ReadingStatus};

/// A list is counted and then fetched, and can outgrow its room in between.
const LIST_TRIES: usize = 8;

/// Whether the kernel has NVIDIA's driver. It loads no library, and makes no call into the driver.
pub fn present(sysfs: &Path) -> bool {
    sysfs.join("module/nvidia").exists() || Path::new("/dev/nvidiactl").exists()
}

pub struct Nvidia(Nvml);

pub enum Handle<'a> {
    Card(Device<'a>),
    Mig(Device<'a>),
}

impl Driver for Nvidia {
    type Handle<'a> = Handle<'a>;

    fn open(task: &Task) -> Result<Self, Stopped> {
        let mut builder = Nvml::builder();
        if let Some(library) = &task.nvml_library {
            builder.lib_path(library);
        }
        builder.init().map(Self).map_err(|error| why_not(task, &error))
    }

    fn slots(&self) -> Result<Vec<Slot>, Fault> {
        Ok((0..self.0.device_count()?).map(|index| Slot(index.to_string())).collect())
    }

    fn devices(&self, slot: &Slot) -> Result<Vec<(Identity, Handle<'_>)>, Fault> {
        let index = slot.0.parse().map_err(|_| NvmlError::InvalidArg)?;
        let device = self.0.device_by_index(index)?;
        let uuid = optional(device.uuid())?;
        let pci = optional(device.pci_info())?.and_then(|pci| PciAddress::parse(&pci.bus_id));
        let id = uuid.clone().or(pci.map(|pci| pci.to_string()));
        let card = Identity {
            id: id.ok_or_else(|| Fault::unsupported("NVML gives it neither a UUID nor a PCI address"))?,
            name: optional(device.name())?.unwrap_or_else(|| "NVIDIA GPU".to_owned()),
            uuid,
            pci,
            parent: None,
            partition: None,
            index: Some(index),
            minor: device.minor_number().ok(),
        };
        let mut found = instances(&device, &card);
        found.insert(0, (card, Handle::Card(device)));
        Ok(found)
    }

    fn processes(&self, handle: &Handle) -> Result<Vec<CardProcess>, Fault> {
        let (Handle::Card(device) | Handle::Mig(device)) = handle;
        let computing = list(|| device.running_compute_processes())?;
        let clients = optional(list(|| device.mps_running_compute_processes()))?.unwrap_or_default();
        let drawing = optional(list(|| device.running_graphics_processes()))?.unwrap_or_default();

        // A process that computes and draws is in two lists, each with all of its memory.
        let mut found = BTreeMap::new();
        for (listed, graphics_only) in [(computing, false), (clients, false), (drawing, true)] {
            for ProcessInfo { pid, used_gpu_memory, .. } in listed {
                let process =
                    found.entry(pid).or_insert(CardProcess { pid, graphics_only, ..CardProcess::default() });
                if let UsedGpuMemory::Used(used) = used_gpu_memory {
                    process.memory_bytes = process.memory_bytes.max(driver::bytes(used).ok());
                }
            }
        }
        Ok(found.into_values().collect())
    }

    fn sensors(&self, handle: &Handle) -> Sensors {
        let (Handle::Card(device) | Handle::Mig(device)) = handle;
        let whole = || match handle {
            Handle::Card(device) => Ok(device),
            Handle::Mig(_) => Err(Fault::unsupported("NVML does not measure it for a MIG instance")),
        };
        let memory = device.memory_info().map_err(Fault::from);
        Sensors {
            utilization: whole().and_then(|card| driver::fraction(card.utilization_rates()?.gpu)),
            memory_used: memory.clone().and_then(|memory| driver::bytes(memory.used)),
            memory_total: memory.and_then(|memory| driver::bytes(memory.total)),
            power: whole().and_then(|card| driver::watts(card.power_usage()?, 1e3)),
            temperature: whole()
                .and_then(|card| driver::celsius(card.temperature(TemperatureSensor::Gpu)?, 1.0)),
            power_limit: whole().and_then(|card| driver::watts(card.enforced_power_limit()?, 1e3)),
            energy: whole().and_then(|card| driver::joules(card.total_energy_consumption()?, 1e3)),
            ..Sensors::default()
        }
    }
}

/// NVML counts the places for instances, and any of them may be empty.
fn instances<'a>(device: &Device<'a>, card: &Identity) -> Vec<(Identity, Handle<'a>)> {
    let enabled = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    let places = if enabled { device.mig_device_count().unwrap_or(0) } else { 0 };
    let instance = |place| {
        let instance = device.mig_device_by_index(place).ok()?;
        let uuid = instance.uuid().ok()?;
        let identity = Identity {
            id: uuid.clone(),
            name: instance.name().unwrap_or_else(|_| format!("{} MIG", card.name)),
            uuid: Some(uuid),
            pci: card.pci,
            parent: Some(card.id.clone()),
            partition: None,
            index: None,
            minor: None,
        };
        Some((identity, Handle::Mig(instance)))
    };
    (0..places).filter_map(instance).collect()
}

fn list(fetch: impl Fn() -> Result<Vec<ProcessInfo>, NvmlError>) -> Result<Vec<ProcessInfo>, NvmlError> {
    let mut tries = (1..LIST_TRIES).map(|_| fetch());
    tries.find(|result| !matches!(result, Err(NvmlError::InsufficientSize(_)))).unwrap_or_else(&fetch)
}

/// `None` for what the card does not offer.
fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, Fault> {
    match result.map_err(Fault::from) {
        Err(fault) if fault.status == ReadingStatus::Unsupported => Ok(None),
        other => other.map(Some),
    }
}

impl From<NvmlError> for Fault {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::NotSupported => Self::unsupported("NVML does not support it on this device"),
            NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound => {
                Self::unsupported("this version of NVML lacks the call")
            }
            NvmlError::NoPermission => Self::unsupported("NVML refuses it to a process without privileges"),
            NvmlError::GpuLost => Self::lost("the card has fallen off the bus; see the kernel's log"),
            NvmlError::ResetRequired => Self::lost("the card needs a reset"),
            other => Self::stale(format!("NVML failed: {other}")),
        }
    }
}

fn why_not(task: &Task, error: &NvmlError) -> Stopped {
    let cause = match error {
        NvmlError::LibloadingError(loader) => loader.source().map_or(loader.to_string(), ToString::to_string),
        NvmlError::FailedToLoadSymbol(_) => "it has no nvmlInit_v2, so it is not NVML".to_owned(),
        NvmlError::LibRmVersionMismatch => {
            "a driver/library version mismatch, as after an upgrade until the kernel module is reloaded"
                .to_owned()
        }
        other => other.to_string(),
    };
    let no_library = matches!(error, NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_));
    let no_driver = no_library || matches!(error, NvmlError::DriverNotLoaded);
    match &task.nvml_library {
        Some(library) if no_library => Stopped::Failed(format!(
            "cannot load the NVML library {}: {cause}; correct --nvml-library, or leave it out",
            library.display()
        )),
        None if no_driver && !present(task.sysfs.as_ref()) => Stopped::Absent("no NVIDIA driver".to_owned()),
        None if no_library => Stopped::Failed(format!(
            "cannot load NVML: {cause}; install the driver's libnvidia-ml, or name it with --nvml-library"
        )),
        _ => Stopped::Failed(format!("NVML does not start: {cause}; check the driver with nvidia-smi")),
    }
}
