//! The interface of a vendor's back end, and the messages between the daemon and a poller process.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use gputally_model::report::Vendor;
use gputally_model::{DeviceId, Nanos};
use serde::{Deserialize, Serialize};

use super::inventory::{GpuInfo, GpuProcess};
use super::readings::{MemoryHealth, ReadError, Result, Sensors};

/// A reading above this is impossible for any device.
pub const MAX_WATTS: f64 = 20_000.0;
/// How long a GPU may be silent, or missing from the driver's list, before its readings say so.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

pub type XidSink = &'static (dyn Fn(XidEvent) + Sync);

/// A vendor's driver. Any call may block for ever or crash: it runs in a poller process, on a
/// thread that serves one slot.
pub trait Driver: Sized + Send + Sync + 'static {
    type Handle;

    /// The back end sends XIDs to `report`, from threads of its own.
    fn open(config: &PollerConfig, report: XidSink) -> Result<Self, StopReason>;

    /// The slots that hold a GPU now, or why the poller must end so that the driver is loaded again.
    fn slots(&self) -> Result<Vec<GpuSlot>, StopReason>;

    /// The card in a slot, then its partitions.
    fn devices(&self, slot: &GpuSlot) -> Result<Vec<(GpuInfo, Self::Handle)>>;

    fn processes(&self, device: &Self::Handle) -> Result<Vec<GpuProcess>>;

    fn sensors(&self, info: &GpuInfo, device: &Self::Handle) -> Sensors;

    /// Called less often than `sensors`.
    fn memory_health(&self, info: &GpuInfo, device: &Self::Handle) -> MemoryHealth;

    fn version(&self) -> Option<String>;
}

/// The one line that the daemon sends to a poller.
#[derive(Serialize, Deserialize)]
pub struct PollerConfig {
    pub vendor: Vendor,
    pub sysfs: OsString,
    pub nvml_library: Option<OsString>,
    pub amd_backend: crate::settings::AmdBackend,
}

/// A line that a poller sends to the daemon.
#[derive(Serialize, Deserialize)]
pub enum PollerMessage {
    /// The driver is loaded, and has this version.
    Loaded(Option<String>),
    Slots(Vec<GpuSlot>),
    /// Sent before the samples, so that a GPU that hangs at once is still listed.
    Devices(GpuSlot, Result<Vec<GpuInfo>>),
    Sample(Box<GpuSample>),
    /// The slot's polling round is complete.
    Done(GpuSlot),
    Xid(XidEvent),
    Stopped(StopReason),
}

/// How the driver addresses a GPU: NVML's index, or a PCI address. The GPU in a slot can change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuSlot(pub String);

/// Why a poller is not running.
#[derive(Debug, Serialize, Deserialize)]
pub enum StopReason {
    /// The node has no such driver.
    Absent(String),
    Failed(String),
    /// An operator has released the driver.
    Released(String),
}

#[derive(Serialize, Deserialize)]
pub struct GpuSample {
    pub id: DeviceId,
    /// The time before the first call, so that a slow answer is not taken as fresh.
    pub began: Nanos,
    pub sensors: Sensors,
    /// `None` in the rounds that leave the list out.
    pub processes: Option<Result<Vec<GpuProcess>>>,
    /// `None` in the rounds that leave these counts out.
    pub memory_health: Option<MemoryHealth>,
}

/// An XID, as the driver gives it.
#[derive(Serialize, Deserialize)]
pub struct XidEvent {
    pub card: DeviceId,
    pub code: u32,
    /// The MIG GPU instance in which the XID occurred, if any.
    pub gpu_instance: Option<u32>,
    /// The compute instance within that, if any.
    pub compute_instance: Option<u32>,
}

/// A fraction from a driver's percentage.
pub fn fraction(percent: impl Into<i128>) -> Result<f64> {
    scaled(percent.into(), 100.0, 0.0..=1.0)
}

/// Watts from a number with `per_watt` units to the watt.
pub fn watts(raw: impl Into<i128>, per_watt: f64) -> Result<f64> {
    scaled(raw.into(), per_watt, 0.0..=MAX_WATTS)
}

/// Degrees Celsius from a number with `per_degree` units to the degree.
pub fn celsius(raw: impl Into<i128>, per_degree: f64) -> Result<f64> {
    scaled(raw.into(), per_degree, -200.0..=250.0)
}

/// Hertz from a number with `unit` hertz to the unit.
pub fn hertz(raw: impl Into<i128>, unit: f64) -> Result<f64> {
    let megahertz = scaled(raw.into(), 1e6 / unit, 0.0..=50_000.0)?;
    Ok((megahertz * 1e6).round())
}

/// Joules from a 64-bit counter with `per_joule` units to the joule. All ones in 16 or 32 bits is a valid count here.
pub fn joules(raw: u64, per_joule: f64) -> Result<f64> {
    if raw >> 62 == 0 { Ok(raw as f64 / per_joule) } else { Err(impossible(raw.into())) }
}

/// An amount of device memory, or a count of errors.
pub fn bytes(raw: impl Into<i128>) -> Result<u64> {
    let raw = not_all_ones(raw.into())?;
    u64::try_from(raw).ok().filter(|bytes| bytes >> 50 == 0).ok_or_else(|| impossible(raw))
}

/// A set of flags.
pub fn mask(raw: u64) -> Result<u64> {
    not_all_ones(raw.into()).map(|_| raw)
}

fn scaled(raw: i128, per_unit: f64, possible: RangeInclusive<f64>) -> Result<f64> {
    let value = not_all_ones(raw)? as f64 / per_unit;
    if possible.contains(&value) { Ok(value) } else { Err(impossible(raw)) }
}

/// Drivers and firmware say "not available" with all ones, in whichever width their field has.
fn not_all_ones(raw: i128) -> Result<i128> {
    if [u16::MAX.into(), u32::MAX.into(), u64::MAX.into(), -1].contains(&raw) {
        return Err(ReadError::unsupported(format!("the driver gave {raw}, which means not available")));
    }
    Ok(raw)
}

fn impossible(raw: i128) -> ReadError {
    ReadError::unsupported(format!("the driver gave {raw}, which is no possible value"))
}
