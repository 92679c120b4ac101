//! NVIDIA's cards and MIG instances, through NVML.

mod activity;
mod alarms;
mod mig;
mod processes;
mod raw;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use gputally_model::report::PciAddress;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use self::activity::Sampler;
use self::alarms::Listener;
use super::driver::{self, Alarm, Driver, Fault, Identity, Sensors, Slot, Stopped, Task, Wear, locked};
use super::{CardProcess, ReadingStatus, Throttle};

const ONLY_THE_CARD: &str = "NVML measures it for the card, and not for a MIG instance";
const ONLY_INSTANCES: &str = "the card is in MIG mode; see its instances";

const THROTTLES: [(ThrottleReasons, Throttle); 8] = [
    (ThrottleReasons::GPU_IDLE, Throttle::Idle),
    (
        ThrottleReasons::APPLICATIONS_CLOCKS_SETTING.union(ThrottleReasons::DISPLAY_CLOCK_SETTING),
        Throttle::ClockSetting,
    ),
    (ThrottleReasons::SW_POWER_CAP, Throttle::PowerCap),
    (ThrottleReasons::SYNC_BOOST, Throttle::SyncBoost),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, Throttle::Thermal),
    (ThrottleReasons::HW_SLOWDOWN, Throttle::HardwareSlowdown),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, Throttle::HardwareThermal),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::PowerBrake),
];

/// Whether the kernel has NVIDIA's driver. It loads no library, and makes no call into the driver.
pub fn present(sysfs: &Path) -> bool {
    sysfs.join("module/nvidia").exists() || Path::new("/dev/nvidiactl").exists()
}

pub struct Nvidia {
    /// It is never shut down: the poller's exit lets go of the driver.
    nvml: &'static Nvml,
    /// By the card's ID, which stays when it moves to another slot.
    cards: Mutex<BTreeMap<String, Arc<Mutex<Kept>>>>,
    raise: SyncSender<Alarm>,
    raised: Mutex<Receiver<Alarm>>,
    spoiled: OnceLock<String>,
}

/// What lasts from one of a card's rounds to the next.
#[derive(Default)]
struct Kept {
    listener: Listener,
    /// By the ID of the card or its instance.
    samplers: BTreeMap<String, Sampler>,
}

pub struct Handle {
    id: String,
    device: Arc<Device<'static>>,
    role: Role,
    kept: Arc<Mutex<Kept>>,
    xid_watch: Result<(), Fault>,
}

enum Role {
    Whole,
    /// A card in MIG mode.
    Divided,
    /// `alone` is the ID of its GPU instance, unless it shares that with other compute instances.
    Instance {
        card: Arc<Device<'static>>,
        alone: Option<u32>,
    },
}

impl Driver for Nvidia {
    type Handle<'a> = Handle;

    fn open(task: &Task) -> Result<Self, Stopped> {
        let mut builder = Nvml::builder();
        if let Some(library) = &task.nvml_library {
            builder.lib_path(library);
        }
        let nvml = Box::leak(Box::new(builder.init().map_err(|error| why_not(task, &error))?));
        let (raise, raised) = mpsc::sync_channel(0);
        Ok(Self { nvml, cards: Mutex::default(), raise, raised: raised.into(), spoiled: OnceLock::new() })
    }

    fn slots(&self) -> Result<Vec<Slot>, Fault> {
        Ok((0..self.nvml.device_count()?).map(|index| Slot(index.to_string())).collect())
    }

    fn devices(&self, slot: &Slot) -> Result<Vec<(Identity, Handle)>, Fault> {
        let index = slot.0.parse().map_err(|_| NvmlError::InvalidArg)?;
        let device = Arc::new(self.nvml.device_by_index(index).inspect_err(|error| self.check(error))?);
        let card = identify(&device, index)?;
        let instances = mig::instances(&device, &card)?;
        let role = if instances.is_some() { Role::Divided } else { Role::Whole };
        let instances = instances.unwrap_or_default();

        let kept = locked(&self.cards).entry(card.id.clone()).or_default().clone();
        let xid_watch = {
            let Kept { listener, samplers } = &mut *locked(&kept);
            samplers
                .retain(|id, _| *id == card.id || instances.iter().any(|(instance, _)| instance.id == *id));
            listener.keep_up(&device, &card.id, &self.raise)
        };
        let handle = |identity: Identity, device, role| {
            let (id, kept, xid_watch) = (identity.id.clone(), kept.clone(), xid_watch.clone());
            (identity, Handle { id, device, role, kept, xid_watch })
        };
        let homes: Vec<_> = instances.iter().map(|(identity, _)| mig::gpu_instance(identity)).collect();
        let instances = instances.into_iter().zip(&homes).map(|((identity, instance), home)| {
            let alone = home.filter(|_| homes.iter().filter(|other| *other == home).count() == 1);
            handle(identity, Arc::new(instance), Role::Instance { card: device.clone(), alone })
        });
        Ok(std::iter::once(handle(card, device.clone(), role)).chain(instances).collect())
    }

    fn processes(&self, handle: &Handle) -> Result<Vec<CardProcess>, Fault> {
        match handle.role {
            Role::Divided => Err(Fault::unsupported(ONLY_INSTANCES)),
            _ => processes::list(&handle.device, matches!(handle.role, Role::Whole)),
        }
    }

    fn sensors(&self, handle: &Handle) -> Sensors {
        let rates = match handle.role {
            Role::Whole => handle.device.utilization_rates().map_err(Fault::from),
            Role::Divided => Err(Fault::unsupported(ONLY_INSTANCES)),
            Role::Instance { .. } => {
                Err(Fault::unsupported("NVML has it for a MIG instance only through GPM, from Hopper on"))
            }
        };
        let utilization = rates.clone().and_then(|rates| driver::fraction(rates.gpu));
        let memory = handle.device.memory_info().map_err(Fault::from);
        let [busy, sm_activity, sm_occupancy, tensor_activity, bandwidth] =
            self.activity(handle, utilization.clone().ok());
        let card = || handle.card();
        let clock = |clock| card().and_then(|card| driver::hertz(card.clock_info(clock)?, 1e6));
        Sensors {
            utilization: match handle.role {
                Role::Instance { alone: None, .. } => busy,
                Role::Instance { .. } => driver::or_else(busy, || utilization),
                _ => utilization,
            },
            memory_used: memory.clone().and_then(|memory| driver::bytes(memory.used)),
            memory_total: memory.and_then(|memory| driver::bytes(memory.total)),
            power: card().and_then(|card| driver::watts(card.power_usage()?, 1e3)),
            temperature: card()
                .and_then(|card| driver::celsius(card.temperature(TemperatureSensor::Gpu)?, 1.0)),
            power_limit: card().and_then(|card| driver::watts(card.enforced_power_limit()?, 1e3)),
            energy: card().and_then(|card| driver::joules(card.total_energy_consumption()?, 1e3)),
            sm_activity,
            sm_occupancy,
            tensor_activity,
            memory_activity: driver::or_else(bandwidth, || driver::fraction(rates?.memory)),
            sm_clock: clock(Clock::SM),
            memory_clock: clock(Clock::Memory),
            throttles: card().and_then(throttles),
            xid_watch: handle.xid_watch.clone(),
        }
    }

    fn wear(&self, handle: &Handle) -> Wear {
        let card = match handle.card() {
            Ok(card) => card,
            Err(fault) => return Wear::none(&fault),
        };
        let errors = |kind| driver::bytes(card.total_ecc_errors(kind, EccCounter::Volatile)?);
        // Cards before Ampere retire pages, and later ones remap rows.
        let (pending, failed) = raw::row_remapping(card)
            .unwrap_or_else(|_| (card.are_pages_pending_retired().unwrap_or(false), false));
        let defects = [
            (pending, "bad memory waits for a reset to be replaced"),
            (failed, "bad memory could not be replaced"),
        ];
        Wear {
            ecc_corrected: errors(MemoryError::Corrected),
            ecc_uncorrected: errors(MemoryError::Uncorrected),
            defects: defects
                .into_iter()
                .filter(|(found, _)| *found)
                .map(|(_, what)| what.to_owned())
                .collect(),
        }
    }

    fn version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    fn next_alarm(&self) -> Option<Alarm> {
        locked(&self.raised).recv().ok()
    }

    fn spoiled(&self) -> Option<String> {
        self.spoiled.get().cloned()
    }
}

impl Nvidia {
    fn activity(&self, handle: &Handle, utilization: Option<f64>) -> activity::Activity {
        let (card, instance) = match &handle.role {
            Role::Whole => (&handle.device, None),
            Role::Instance { card, alone: id @ Some(_) } => (card, *id),
            Role::Instance { .. } => {
                return activity::none(&Fault::unsupported(
                    "NVML measures it only for a MIG instance with a GPU instance of its own",
                ));
            }
            Role::Divided => return activity::none(&Fault::unsupported(ONLY_INSTANCES)),
        };
        let mut kept = locked(&handle.kept);
        let sampler = kept.samplers.entry(handle.id.clone()).or_default();
        let activity = sampler.read(card, instance, utilization);
        if sampler.is_stuck() {
            self.spoiled.get_or_init(|| format!("the sampling of {} has stopped working", handle.id));
        }
        activity
    }

    /// NVML keeps its count of cards when the driver under it goes, so only a card's calls tell.
    fn check(&self, error: &NvmlError) {
        if matches!(
            error,
            NvmlError::DriverNotLoaded | NvmlError::Uninitialized | NvmlError::LibRmVersionMismatch
        ) {
            self.spoiled.get_or_init(|| format!("the driver was unloaded or replaced ({error})"));
        }
    }
}

impl Handle {
    /// Refuses an instance, so that the card's figures appear once.
    fn card(&self) -> Result<&Device<'static>, Fault> {
        match self.role {
            Role::Instance { .. } => Err(Fault::unsupported(ONLY_THE_CARD)),
            _ => Ok(&self.device),
        }
    }
}

fn identify(device: &Device, index: u32) -> Result<Identity, Fault> {
    let uuid = optional(device.uuid())?;
    let pci = optional(device.pci_info())?.and_then(|pci| PciAddress::parse(&pci.bus_id));
    let id = uuid.clone().or(pci.map(|pci| pci.to_string()));
    Ok(Identity {
        id: id.ok_or_else(|| Fault::unsupported("NVML gives it neither a UUID nor a PCI address"))?,
        name: optional(device.name())?.unwrap_or_else(|| "NVIDIA GPU".to_owned()),
        uuid,
        pci,
        index: Some(index),
        minor: device.minor_number().ok(),
        ..Identity::default()
    })
}

fn throttles(card: &Device) -> Result<Vec<Throttle>, Fault> {
    let mask = ThrottleReasons::from_bits_retain(driver::mask(raw::throttle_mask(card)?)?);
    let named = THROTTLES.iter().filter(|(bits, _)| mask.intersects(*bits)).map(|(_, reason)| *reason);
    Ok(named.chain((!ThrottleReasons::all().contains(mask)).then_some(Throttle::Other)).collect())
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
