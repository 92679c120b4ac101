//! AMD's cards, with their main readings from the ROCm SMI library.
//!
//! The library's structures change size between releases under one soname, so only calls that give
//! plain numbers are made. The kernel's files supply the rest, and say when a card must be left alone.

#![allow(unsafe_code)]

use std::collections::BTreeMap;

use gputally_model::report::PciAddress;
use rocm_smi_lib as rsmi;
use rocm_smi_lib::{IntoRocmErr, RocmErr};

use super::amd::{Amd, Handle};
use super::driver::{self, Driver, GpuSlot, PollerConfig, StopReason, XidSink};
use super::inventory::{GpuInfo, GpuProcess};
use super::readings::{MemoryHealth, ReadError, ReadingStatus, Result, Sensors};
use super::resolve::amd_uuid;

pub struct RocmSmi {
    kernel: Amd,
    /// The GPUs when the library was started, which is the only time that it looks for them.
    slots: Vec<GpuSlot>,
    /// The library's order differs between releases.
    cards: BTreeMap<PciAddress, RsmiDevice>,
}

struct RsmiDevice {
    index: u32,
    uuid: Option<String>,
}

/// Calls a function of the library whose last argument is where it writes one number.
macro_rules! query {
    ($function:ident($($argument:expr),*)) => {{
        let mut value = 0;
        // SAFETY: the function writes one number of that type, in every release, and keeps no pointer.
        let status = unsafe { rsmi::$function($($argument,)* &raw mut value) };
        status.into_rocm_err().map(|()| value).map_err(|error| to_read_error(stringify!($function), error))
    }};
}

impl Driver for RocmSmi {
    type Handle = Handle;

    fn open(config: &PollerConfig, report: XidSink) -> Result<Self, StopReason> {
        let kernel = Amd::open(config, report)?;
        let failed = |error: ReadError| StopReason::Failed(error.reason);
        let slots = kernel.slots()?;
        // SAFETY: the call has no precondition. The crate's own `init` would hide its failure.
        unsafe { rsmi::rsmi_init(0) }
            .into_rocm_err()
            .map_err(|error| failed(to_read_error("rsmi_init", error)))?;

        let mut cards = BTreeMap::new();
        for index in 0..query!(rsmi_num_monitor_devices()).map_err(failed)? {
            let Some(pci) = query!(rsmi_dev_pci_id_get(index)).ok().and_then(address) else { continue };
            let uuid = query!(rsmi_dev_unique_id_get(index)).ok().and_then(amd_uuid);
            cards.entry(pci).or_insert(RsmiDevice { index, uuid });
        }
        Ok(Self { kernel, slots, cards })
    }

    fn slots(&self) -> Result<Vec<GpuSlot>, StopReason> {
        match self.kernel.slots()? {
            slots if slots == self.slots => Ok(slots),
            _ => Err(StopReason::Failed("the GPUs have changed, so ROCm SMI is being started again".into())),
        }
    }

    fn devices(&self, slot: &GpuSlot) -> Result<Vec<(GpuInfo, Handle)>> {
        self.kernel.devices(slot)
    }

    fn processes(&self, device: &Handle) -> Result<Vec<GpuProcess>> {
        self.kernel.processes(device)
    }

    fn sensors(&self, info: &GpuInfo, device: &Handle) -> Sensors {
        const VRAM: rsmi::rsmi_memory_type_t = rsmi::rsmi_memory_type_t_RSMI_MEM_TYPE_VRAM;
        const CURRENT: rsmi::rsmi_temperature_metric_t = rsmi::rsmi_temperature_metric_t_RSMI_TEMP_CURRENT;
        const EDGE: u32 = rsmi::rsmi_temperature_type_t_RSMI_TEMP_TYPE_EDGE;

        let mut sensors = self.kernel.sensors(info, device);
        // The library has no number for a partition.
        let card = info.pci.filter(|_| info.parent.is_none()).and_then(|pci| self.cards.get(&pci));
        let Some(&RsmiDevice { index, ref uuid }) = card else { return sensors };
        if let Some((theirs, ours)) =
            uuid.as_ref().zip(info.uuid.as_ref()).filter(|(one, other)| one != other)
        {
            return Sensors::none(&ReadError::stale(format!(
                "ROCm SMI has {theirs} where the kernel has {ours}"
            )));
        }
        replace(&mut sensors.utilization, || driver::fraction(query!(rsmi_dev_busy_percent_get(index))?));
        // The kernel's reading of an APU has its shared memory too.
        if !self.kernel.is_apu(device) {
            replace(&mut sensors.memory_used_bytes, || {
                driver::bytes(query!(rsmi_dev_memory_usage_get(index, VRAM))?)
            });
            replace(&mut sensors.memory_total_bytes, || {
                driver::bytes(query!(rsmi_dev_memory_total_get(index, VRAM))?)
            });
        }
        replace(&mut sensors.power_watts, || driver::watts(query!(rsmi_dev_power_ave_get(index, 0))?, 1e6));
        replace(&mut sensors.temperature_celsius, || {
            driver::celsius(query!(rsmi_dev_temp_metric_get(index, EDGE, CURRENT))?, 1e3)
        });
        sensors
    }

    fn memory_health(&self, info: &GpuInfo, device: &Handle) -> MemoryHealth {
        self.kernel.memory_health(info, device)
    }

    fn version(&self) -> Option<String> {
        self.kernel.version()
    }
}

/// Replaces the kernel's reading with the library's, unless the library has no such sensor. The library is not asked
/// about a card that is suspended, being reset or gone.
fn replace<T>(reading: &mut Result<T>, library: impl FnOnce() -> Result<T>) {
    if reading.as_ref().is_err_and(|error| error.status != ReadingStatus::Unsupported) {
        return;
    }
    match library() {
        Err(error) if error.status == ReadingStatus::Unsupported || reading.is_err() => {}
        answer => *reading = answer,
    }
}

/// The library has the domain in the upper half, and may have a partition's number below it.
fn address(id: u64) -> Option<PciAddress> {
    PciAddress::from_packed(id >> 32 << 16 | id & 0xffff)
}

fn to_read_error(function: &str, error: RocmErr) -> ReadError {
    let reason = format!("ROCm SMI's {function} failed ({error:?})");
    match error {
        RocmErr::RsmiStatusNotSupported | RocmErr::RsmiStatusNotYetImplemented => {
            ReadError::unsupported(reason)
        }
        _ => ReadError::stale(reason),
    }
}
