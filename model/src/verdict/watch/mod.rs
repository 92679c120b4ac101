//! Follows a job over time, on samples that the daemon takes. The results go into its evidence.

mod debounce;
mod idle;
mod sampled;
mod series;
mod slots;
mod threads;
mod timers;

pub use self::debounce::{Debouncer, Moment, Step};
pub use self::idle::{IdleSample, IdleTracker};
pub use self::sampled::{UseSample, UseTracker};
pub use self::series::Series;
pub use self::slots::{ProgressTracker, SlotSample, is_device_wait, is_mpi, may_spin};
pub use self::threads::{Interval, MpiFacts, ProcessWatch, ThreadCalls, WorkThresholds, is_library_thread};
