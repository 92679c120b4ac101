//! Pure accounting of host and device time.

mod device_id;

pub use device_id::DeviceId;
