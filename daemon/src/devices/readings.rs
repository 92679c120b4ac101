//! What a driver measures of a device, and why a value may be missing.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::health::UNREAD;

/// Declares each group of values that a poller reads together, and [`Readings`], which keeps the latest of all.
macro_rules! readings {
    ($($group:ident { $($(#[$doc:meta])* $name:ident: $type:ty,)* })*) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Readings {
            $($($(#[$doc])* pub $name: Reading<$type>,)*)*
        }

        impl Readings {
            /// Calls [`Reading::mark`] on each.
            pub(super) fn mark(&mut self, fault: &ReadError, replaces: impl Fn(ReadingStatus) -> bool + Copy) {
                $($(self.$name.mark(fault, replaces);)*)*
            }
        }

        $(#[derive(Serialize, Deserialize)]
        pub struct $group {
            $(pub $name: Result<$type>,)*
        }

        impl $group {
            /// Every value is missing for the same reason.
            pub fn none(fault: &ReadError) -> Self {
                Self { $($name: Err(fault.clone()),)* }
            }

            pub fn record_in(self, readings: &mut Readings, at: Instant) {
                $(readings.$name.record(self.$name, at);)*
            }
        })*
    };
}

// Every share is from 0 to 1.
readings! {
    Sensors {
        /// The share of the driver's last sampling window in which the device was busy.
        utilization: f64,
        memory_used_bytes: u64,
        memory_total_bytes: u64,
        power_watts: f64,
        power_limit_watts: f64,
        /// A poller sends the driver's counter, which only a whole card has. The daemon turns that, or else the
        /// power, into the energy since its first reading, which never falls.
        energy_joules: f64,
        /// The die's temperature.
        temperature_celsius: f64,
        /// The share of the multiprocessors that had work.
        sm_activity: f64,
        /// The resident warps, as a share of the maximum.
        sm_occupancy: f64,
        /// The shares of time in which the tensor cores and the memory worked.
        tensor_activity: f64,
        memory_activity: f64,
        sm_clock_hertz: f64,
        memory_clock_hertz: f64,
        throttles: Vec<Throttle>,
        /// Whether the poller is listening for XIDs.
        xid_watch: (),
    }
    MemoryHealth {
        /// Memory errors since the driver was loaded or the GPU reset.
        ecc_corrected: u64,
        ecc_uncorrected: u64,
        /// Other memory defects, such as rows that wait to be remapped.
        defects: Vec<String>,
    }
}

/// A value from a driver, or why there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading<T> {
    /// Present if `Ok`; the last good value, if any, if `Stale`; else absent.
    pub value: Option<T>,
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

    pub(super) fn record(&mut self, result: Result<T>, at: Instant) {
        match result {
            Ok(value) => {
                (self.value, self.at) = (Some(value), Some(at));
                (self.status, self.reason) = (ReadingStatus::Ok, String::new());
            }
            Err(fault) => self.mark(&fault, |_| true),
        }
    }

    /// Takes the fault's status and reason, if the present status is one that it `replaces`.
    pub(super) fn mark(&mut self, fault: &ReadError, replaces: impl Fn(ReadingStatus) -> bool) {
        if replaces(self.status) {
            self.value.take_if(|_| fault.status != ReadingStatus::Stale);
            (self.status, self.reason) = (fault.status, fault.reason.clone());
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadingStatus {
    Ok,
    /// The driver fails or is silent for now.
    Stale,
    /// The device or its driver does not offer it.
    Unsupported,
    /// The device is gone.
    Lost,
}

pub type Result<T, E = ReadError> = std::result::Result<T, E>;

/// Why a reading has no value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadError {
    pub status: ReadingStatus,
    pub reason: String,
}

impl ReadError {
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
pub fn or_else<T>(first: Result<T>, second: impl FnOnce() -> Result<T>) -> Result<T> {
    match first {
        Err(fault) if fault.status == ReadingStatus::Unsupported => second(),
        other => other,
    }
}

/// A reason for a clock to be below its highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Throttle {
    /// There is no work.
    Idle,
    /// An operator or a display has set the clocks.
    ClockSetting,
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
