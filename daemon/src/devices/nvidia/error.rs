//! NVML errors as the status of a reading.

use nvml_wrapper::error::NvmlError;

use crate::devices::readings::{ReadError, ReadingStatus, Result};

/// `None` for what the card does not offer.
pub fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>> {
    match result.map_err(ReadError::from) {
        Err(fault) if fault.status == ReadingStatus::Unsupported => Ok(None),
        other => other.map(Some),
    }
}

impl From<NvmlError> for ReadError {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::NotSupported => Self::unsupported("NVML does not support it on this device"),
            NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound => {
                Self::unsupported("this version of NVML lacks the call")
            }
            NvmlError::NoPermission => Self::unsupported("NVML refuses it to a process without privileges"),
            NvmlError::GpuLost => Self::lost("the GPU has fallen off the bus; see the kernel's log"),
            NvmlError::ResetRequired => Self::lost("the GPU needs a reset"),
            other => Self::stale(format!("NVML failed: {other}")),
        }
    }
}
