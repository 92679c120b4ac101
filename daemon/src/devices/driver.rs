//! What a vendor's back end provides, and what a poller process tells the daemon.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gputally_model::report::{PciAddress, Vendor};
use serde::{Deserialize, Serialize};

use super::{CardProcess, Partition, ReadingStatus, Throttle};

/// No device draws more.
pub const MOST_WATTS: f64 = 20_000.0;

/// A vendor's driver. Any call may block for ever or crash: it runs in a poller process, on a
/// thread that serves one slot.
pub trait Driver: Sized + Send + Sync + 'static {
    /// What it takes to read one device.
    type Handle<'a>;

    fn open(task: &Task) -> Result<Self, Stopped>;

    /// Where there are cards now. An error ends the poller, so that the driver is loaded afresh.
    fn slots(&self) -> Result<Vec<Slot>, Fault>;

    /// The card in a slot, then its partitions.
    fn devices(&self, slot: &Slot) -> Result<Vec<(Identity, Self::Handle<'_>)>, Fault>;

    fn processes(&self, device: &Self::Handle<'_>) -> Result<Vec<CardProcess>, Fault>;

    fn sensors(&self, device: &Self::Handle<'_>) -> Sensors;

    /// Asked for less often than the sensors.
    fn wear(&self, _device: &Self::Handle<'_>) -> Wear {
        Wear::none(&Fault::unsupported(NOT_OFFERED))
    }

    fn version(&self) -> Option<String> {
        None
    }

    /// Waits for the next XID, on a thread of its own. `None` if none will ever come.
    fn next_alarm(&self) -> Option<Alarm> {
        None
    }

    /// Why the driver has to be loaded afresh, if it has.
    fn spoiled(&self) -> Option<String> {
        None
    }
}

/// The one line that the daemon sends to a poller.
#[derive(Serialize, Deserialize)]
pub struct Task {
    pub vendor: Vendor,
    pub sysfs: OsString,
    pub nvml_library: Option<OsString>,
    pub amd_backend: crate::settings::AmdBackend,
}

/// A line that a poller sends to the daemon.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The driver is loaded, and has this version.
    Loaded(Option<String>),
    Slots(Vec<Slot>),
    /// Sent before the readings, so that a card that hangs at once is still listed.
    Devices(Slot, Result<Vec<Identity>, Fault>),
    Sample(Box<Sample>),
    /// The slot's round is over.
    Done(Slot),
    Alarm(Alarm),
    Stopped(Stopped),
}

/// The driver's own name for a card's place. The card in it can change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot(pub String);

/// Why a poller is not running.
#[derive(Debug, Serialize, Deserialize)]
pub enum Stopped {
    /// The node has no such driver.
    Absent(String),
    Failed(String),
    /// An operator asked for it.
    Released(String),
}

/// The facts of a [`Card`](super::Card).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub name: String,
    pub uuid: Option<String>,
    pub pci: Option<PciAddress>,
    pub parent: Option<String>,
    pub partition: Option<Partition>,
    pub index: Option<u32>,
    pub minor: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub id: String,
    /// The time on [`monotonic`] before the first call, so that a slow answer is not taken as fresh.
    pub began: Duration,
    pub sensors: Sensors,
    /// `None` in the rounds that leave the list out.
    pub processes: Option<Result<Vec<CardProcess>, Fault>>,
    /// Likewise.
    pub wear: Option<Wear>,
}

#[derive(Serialize, Deserialize)]
pub struct Sensors {
    pub utilization: Result<f64, Fault>,
    pub memory_used: Result<u64, Fault>,
    pub memory_total: Result<u64, Fault>,
    pub power: Result<f64, Fault>,
    pub temperature: Result<f64, Fault>,
    pub power_limit: Result<f64, Fault>,
    /// The driver's own counter, in joules. Where it is unsupported, power is integrated.
    pub energy: Result<f64, Fault>,
    pub sm_activity: Result<f64, Fault>,
    pub sm_occupancy: Result<f64, Fault>,
    pub tensor_activity: Result<f64, Fault>,
    pub memory_activity: Result<f64, Fault>,
    pub sm_clock: Result<f64, Fault>,
    pub memory_clock: Result<f64, Fault>,
    pub throttles: Result<Vec<Throttle>, Fault>,
    pub xid_watch: Result<(), Fault>,
}

const NOT_OFFERED: &str = "the back end does not read it";

impl Sensors {
    /// No value at all, for one reason.
    pub fn none(fault: &Fault) -> Self {
        let none = || Err(fault.clone());
        Self {
            utilization: none(),
            memory_used: Err(fault.clone()),
            memory_total: Err(fault.clone()),
            power: none(),
            temperature: none(),
            power_limit: none(),
            energy: none(),
            sm_activity: none(),
            sm_occupancy: none(),
            tensor_activity: none(),
            memory_activity: none(),
            sm_clock: none(),
            memory_clock: none(),
            throttles: Err(fault.clone()),
            xid_watch: Err(fault.clone()),
        }
    }
}

impl Default for Sensors {
    fn default() -> Self {
        Self::none(&Fault::unsupported(NOT_OFFERED))
    }
}

/// The state of a device's memory.
#[derive(Serialize, Deserialize)]
pub struct Wear {
    pub ecc_corrected: Result<u64, Fault>,
    pub ecc_uncorrected: Result<u64, Fault>,
    /// What else is wrong with it.
    pub defects: Vec<String>,
}

impl Wear {
    pub fn none(fault: &Fault) -> Self {
        Self { ecc_corrected: Err(fault.clone()), ecc_uncorrected: Err(fault.clone()), defects: Vec::new() }
    }
}

/// An XID, as the driver gives it.
#[derive(Serialize, Deserialize)]
pub struct Alarm {
    pub card: String,
    pub code: u32,
    /// The GPU instance that it belongs to, if any.
    pub gpu_instance: Option<u32>,
    /// The compute instance within that, if any.
    pub compute_instance: Option<u32>,
}

/// Why there is no value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub status: ReadingStatus,
    pub reason: String,
}

impl Fault {
    pub fn stale(reason: impl Into<String>) -> Self {
        Self { status: ReadingStatus::Stale, reason: reason.into() }
    }

    pub fn unsupported(reason: impl Into<String>) -> Self {
        Self { status: ReadingStatus::Unsupported, reason: reason.into() }
    }

    pub fn lost(reason: impl Into<String>) -> Self {
        Self { status: ReadingStatus::Lost, reason: reason.into() }
    }
}

/// The first reading, or the second where the first is not offered.
pub fn or_else<T>(first: Result<T, Fault>, second: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    match first {
        Err(fault) if fault.status == ReadingStatus::Unsupported => second(),
        other => other,
    }
}

/// A panic ends the poller, so no lock stays poisoned.
pub fn locked<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    lock.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A clock that the daemon and its pollers share.
pub fn monotonic() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// A fraction from a driver's percentage.
pub fn fraction(percent: impl Into<i128>) -> Result<f64, Fault> {
    scaled(percent.into(), 100.0, 0.0..=1.0)
}

/// Watts from a number with `per_watt` units to the watt.
pub fn watts(raw: impl Into<i128>, per_watt: f64) -> Result<f64, Fault> {
    scaled(raw.into(), per_watt, 0.0..=MOST_WATTS)
}

/// Degrees Celsius from a number with `per_degree` units to the degree.
pub fn celsius(raw: impl Into<i128>, per_degree: f64) -> Result<f64, Fault> {
    scaled(raw.into(), per_degree, -200.0..=250.0)
}

/// Hertz from a number with `unit` hertz to the unit.
pub fn hertz(raw: impl Into<i128>, unit: f64) -> Result<f64, Fault> {
    let megahertz = scaled(raw.into(), 1e6 / unit, 0.0..=50_000.0)?;
    Ok((megahertz * 1e6).round())
}

/// Joules from a 64-bit counter with `per_joule` units to the joule. It passes the narrower all-ones.
pub fn joules(raw: u64, per_joule: f64) -> Result<f64, Fault> {
    if raw >> 62 == 0 { Ok(raw as f64 / per_joule) } else { Err(impossible(raw.into())) }
}

/// An amount of device memory, or a count of errors.
pub fn bytes(raw: impl Into<i128>) -> Result<u64, Fault> {
    let raw = not_all_ones(raw.into())?;
    u64::try_from(raw).ok().filter(|bytes| bytes >> 50 == 0).ok_or_else(|| impossible(raw))
}

/// A set of flags.
pub fn mask(raw: u64) -> Result<u64, Fault> {
    not_all_ones(raw.into()).map(|_| raw)
}

fn scaled(raw: i128, per_unit: f64, possible: RangeInclusive<f64>) -> Result<f64, Fault> {
    let value = not_all_ones(raw)? as f64 / per_unit;
    if possible.contains(&value) { Ok(value) } else { Err(impossible(raw)) }
}

/// Drivers and firmware say "not available" with all ones, in whichever width their field has.
fn not_all_ones(raw: i128) -> Result<i128, Fault> {
    if [u16::MAX.into(), u32::MAX.into(), u64::MAX.into(), -1].contains(&raw) {
        return Err(Fault::unsupported(format!("the driver gave {raw}, which means not available")));
    }
    Ok(raw)
}

fn impossible(raw: i128) -> Fault {
    Fault::unsupported(format!("the driver gave {raw}, which is no possible value"))
}
