//! NVIDIA's cards and MIG instances, through NVML.

mod activity;
mod error;
mod mig;
mod processes;
mod raw;
mod xids;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use gputally_model::DeviceId;
use gputally_model::report::PciAddress;
use itertools::Itertools;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};

use self::activity::{Activity, Sampler};
use self::error::optional;
use self::xids::Listener;
use super::driver::{self, Driver, GpuSlot, PollerConfig, StopReason, XidSink};
use super::inventory::{GpuInfo, GpuProcess};
use super::readings::{MemoryHealth, ReadError, Result, Sensors, Throttle, or_else};
use crate::os::lock;

const WHOLE_CARD_ONLY: &str = "NVML measures it for the card, and not for a MIG instance";
const OWN_GPU_INSTANCE_ONLY: &str = "NVML measures it only for a MIG instance with a GPU instance of its own";
const INSTANCES_ONLY: &str = "the card is in MIG mode; see its instances";

/// `NVML_FI_DEV_REMAPPED_PENDING` and `NVML_FI_DEV_REMAPPED_FAILURE`.
const REMAPPING_FIELDS: [u32; 2] = [144, 145];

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

/// Whether the kernel has NVIDIA's driver. Loads no library, and makes no call into the driver.
pub fn present(sysfs: &Path) -> bool {
    sysfs.join("module/nvidia").exists() || Path::new("/dev/nvidiactl").exists()
}

pub struct Nvidia {
    /// NVML is never shut down: the poller's exit releases the driver.
    nvml: &'static Nvml,
    /// By the card's ID, which stays when it moves to another slot.
    cards: Mutex<BTreeMap<DeviceId, Arc<Mutex<CardState>>>>,
    report: XidSink,
    reload_reason: OnceLock<String>,
}

/// A card's state between polling rounds.
#[derive(Default)]
struct CardState {
    listener: Listener,
    /// By the ID of the card or its instance.
    samplers: BTreeMap<DeviceId, Sampler>,
}

pub struct Handle {
    device: Arc<Device<'static>>,
    role: Role,
    state: Arc<Mutex<CardState>>,
    xid_watch: Result<()>,
}

enum Role {
    Whole,
    MigCard,
    /// `exclusive` is the ID of the GPU instance, unless other compute instances share it.
    Instance {
        card: Arc<Device<'static>>,
        exclusive: Option<u32>,
    },
}

impl Driver for Nvidia {
    type Handle = Handle;

    fn open(config: &PollerConfig, report: XidSink) -> Result<Self, StopReason> {
        let mut builder = Nvml::builder();
        if let Some(library) = &config.nvml_library {
            builder.lib_path(library);
        }
        let nvml = Box::leak(Box::new(builder.init().map_err(|error| explain_init_error(config, &error))?));
        Ok(Self { nvml, cards: Mutex::default(), report, reload_reason: OnceLock::new() })
    }

    fn slots(&self) -> Result<Vec<GpuSlot>, StopReason> {
        if let Some(reason) = self.reload_reason.get() {
            return Err(StopReason::Failed(format!("{reason}; the library is being loaded again")));
        }
        let failed =
            |error| StopReason::Failed(format!("cannot list the GPUs: {}", ReadError::from(error).reason));
        Ok((0..self.nvml.device_count().map_err(failed)?).map(|index| GpuSlot(index.to_string())).collect())
    }

    fn devices(&self, slot: &GpuSlot) -> Result<Vec<(GpuInfo, Handle)>> {
        let index = slot.0.parse().map_err(|_| NvmlError::InvalidArg)?;
        let device =
            Arc::new(self.nvml.device_by_index(index).inspect_err(|error| self.detect_unload(error))?);
        let card = identify(&device, index)?;
        let instances = mig::instances(&device, &card)?;
        let role = if instances.is_some() { Role::MigCard } else { Role::Whole };
        let instances = instances.unwrap_or_default();

        let state = lock(&self.cards).entry(card.id.clone()).or_default().clone();
        let xid_watch = {
            let CardState { listener, samplers } = &mut *lock(&state);
            samplers
                .retain(|id, _| *id == card.id || instances.iter().any(|(instance, _)| instance.id == *id));
            listener.ensure_running(&device, &card.id, self.report)
        };
        // Without the right to a partitioned card's memory, the driver keeps its instances' XIDs back too.
        let xid_watch = match matches!(role, Role::MigCard).then(|| device.memory_info()) {
            Some(Err(refusal @ NvmlError::NoPermission)) => Err(mig::explain(refusal)),
            _ => xid_watch,
        };
        let handle =
            |device, role| Handle { device, role, state: state.clone(), xid_watch: xid_watch.clone() };
        let gpu_instances: Vec<_> =
            instances.iter().map(|(identity, _)| mig::gpu_instance(identity)).collect();
        let instances = instances.into_iter().zip(&gpu_instances).map(|((identity, instance), own)| {
            let exclusive = own.filter(|_| gpu_instances.iter().filter(|other| *other == own).count() == 1);
            (identity, handle(Arc::new(instance), Role::Instance { card: device.clone(), exclusive }))
        });
        Ok(std::iter::once((card, handle(device.clone(), role))).chain(instances).collect())
    }

    fn processes(&self, handle: &Handle) -> Result<Vec<GpuProcess>> {
        match handle.role {
            Role::MigCard => Err(ReadError::unsupported(INSTANCES_ONLY)),
            _ => processes::list(&handle.device, matches!(handle.role, Role::Whole)),
        }
    }

    fn sensors(&self, info: &GpuInfo, handle: &Handle) -> Sensors {
        let rates = match handle.role {
            Role::Whole => handle.device.utilization_rates().map_err(ReadError::from),
            Role::MigCard => Err(ReadError::unsupported(INSTANCES_ONLY)),
            Role::Instance { .. } => {
                Err(ReadError::unsupported("NVML has it for a MIG instance only through GPM, from Hopper on"))
            }
        };
        let utilization = rates.clone().and_then(|rates| driver::fraction(rates.gpu));
        let memory = handle.device.memory_info().map_err(ReadError::from);
        let activity = self.activity(&info.id, handle, utilization.clone().ok());
        let [busy, sm_activity, sm_occupancy, tensor_activity, bandwidth] =
            activity.unwrap_or_else(|fault| std::array::from_fn(|_| Err(fault.clone())));
        let card = || handle.card();
        let clock = |clock| card().and_then(|card| driver::hertz(card.clock_info(clock)?, 1e6));
        Sensors {
            utilization: match handle.role {
                Role::Instance { exclusive: None, .. } => busy,
                Role::Instance { .. } => or_else(busy, || utilization),
                _ => utilization,
            },
            memory_used_bytes: memory.clone().and_then(|memory| driver::bytes(memory.used)),
            memory_total_bytes: memory.and_then(|memory| driver::bytes(memory.total)),
            power_watts: card().and_then(|card| driver::watts(card.power_usage()?, 1e3)),
            temperature_celsius: card()
                .and_then(|card| driver::celsius(card.temperature(TemperatureSensor::Gpu)?, 1.0)),
            power_limit_watts: card().and_then(|card| driver::watts(card.enforced_power_limit()?, 1e3)),
            energy_joules: card().and_then(|card| driver::joules(card.total_energy_consumption()?, 1e3)),
            sm_activity,
            sm_occupancy,
            tensor_activity,
            memory_activity: or_else(bandwidth, || driver::fraction(rates?.memory)),
            sm_clock_hertz: clock(Clock::SM),
            memory_clock_hertz: clock(Clock::Memory),
            throttles: card().and_then(throttles),
            xid_watch: handle.xid_watch.clone(),
        }
    }

    fn memory_health(&self, _: &GpuInfo, handle: &Handle) -> MemoryHealth {
        let card = match handle.card() {
            Ok(card) => card,
            Err(fault) => return MemoryHealth::none(&fault),
        };
        let errors = |kind| driver::bytes(card.total_ecc_errors(kind, EccCounter::Volatile)?);
        MemoryHealth {
            ecc_corrected: errors(MemoryError::Corrected),
            ecc_uncorrected: errors(MemoryError::Uncorrected),
            defects: defects(card),
        }
    }

    fn version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }
}

impl Nvidia {
    fn activity(&self, id: &DeviceId, handle: &Handle, utilization: Option<f64>) -> Result<Activity> {
        let (card, instance) = match &handle.role {
            Role::Whole => (&handle.device, None),
            Role::Instance { card, exclusive: id @ Some(_) } => (card, *id),
            Role::Instance { .. } => return Err(ReadError::unsupported(OWN_GPU_INSTANCE_ONLY)),
            Role::MigCard => return Err(ReadError::unsupported(INSTANCES_ONLY)),
        };
        let mut state = lock(&handle.state);
        let sampler = state.samplers.entry(id.clone()).or_default();
        let activity = sampler.read(card, instance, utilization);
        if sampler.is_stuck() {
            self.reload_reason.get_or_init(|| format!("the sampling of {id} has stopped working"));
        }
        activity
    }

    /// NVML keeps its count of GPUs when the driver is unloaded, so only an error from a GPU's call shows that.
    fn detect_unload(&self, error: &NvmlError) {
        use NvmlError::{DriverNotLoaded, LibRmVersionMismatch, Uninitialized};
        if matches!(error, DriverNotLoaded | Uninitialized | LibRmVersionMismatch) {
            self.reload_reason.get_or_init(|| format!("the driver was unloaded or replaced ({error})"));
        }
    }
}

impl Handle {
    /// Fails for a MIG instance, so that the whole card's metrics appear only once.
    fn card(&self) -> Result<&Device<'static>> {
        match self.role {
            Role::Instance { .. } => Err(ReadError::unsupported(WHOLE_CARD_ONLY)),
            _ => Ok(&self.device),
        }
    }
}

fn identify(device: &Device, index: u32) -> Result<GpuInfo> {
    let uuid = optional(device.uuid())?;
    let pci = optional(device.pci_info())?.and_then(|pci| PciAddress::parse(&pci.bus_id));
    let id = uuid.clone().or(pci.map(|pci| pci.to_string())).map(DeviceId::new);
    Ok(GpuInfo {
        id: id.ok_or_else(|| ReadError::unsupported("NVML gives it neither a UUID nor a PCI address"))?,
        name: optional(device.name())?.unwrap_or_else(|| "NVIDIA GPU".to_owned()),
        uuid,
        pci,
        index: Some(index),
        minor: device.minor_number().ok(),
        ..GpuInfo::default()
    })
}

/// Cards before Ampere retire pages, and later ones remap rows. Under MIG only the field values tell of that.
fn defects(card: &Device) -> Result<Vec<String>> {
    let by_fields = || {
        let values = card.field_values_for(&REMAPPING_FIELDS.map(FieldId))?;
        let mut flags = values
            .into_iter()
            .map(|it| Ok::<_, ReadError>(!matches!(it?.value?, SampleValue::U32(0) | SampleValue::U64(0))));
        let (pending, failed) = flags.next_tuple().ok_or(NvmlError::NotSupported)?;
        Ok((pending?, failed?))
    };
    let rows = or_else(raw::row_remapping(card).map_err(ReadError::from), by_fields);
    let (pending, failed) = or_else(rows, || Ok((card.are_pages_pending_retired()?, false)))?;
    let defects = [
        (pending, "bad memory waits for a reset to be replaced"),
        (failed, "bad memory could not be replaced"),
    ];
    Ok(defects.iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect())
}

fn throttles(card: &Device) -> Result<Vec<Throttle>> {
    let mask = ThrottleReasons::from_bits_retain(driver::mask(raw::throttle_mask(card)?)?);
    let named = THROTTLES.iter().filter(|(bits, _)| mask.intersects(*bits)).map(|(_, reason)| *reason);
    Ok(named.chain((!ThrottleReasons::all().contains(mask)).then_some(Throttle::Other)).collect())
}

fn explain_init_error(config: &PollerConfig, error: &NvmlError) -> StopReason {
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
    match &config.nvml_library {
        Some(library) if no_library => StopReason::Failed(format!(
            "cannot load the NVML library {}: {cause}; correct --nvml-library, or leave it out",
            library.display()
        )),
        None if no_driver && !present(config.sysfs.as_ref()) => {
            StopReason::Absent("no NVIDIA driver".to_owned())
        }
        None if no_library => StopReason::Failed(format!(
            "cannot load NVML: {cause}; install the driver's libnvidia-ml, or name it with --nvml-library"
        )),
        _ => StopReason::Failed(format!("NVML does not start: {cause}; check the driver with nvidia-smi")),
    }
}
