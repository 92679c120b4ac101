//! The NVML calls that nvml-wrapper lacks, or makes in a way that is unsafe with some drivers.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::time::Duration;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet};

/// No driver's record of a process has more 64-bit words.
const MAX_RECORD_WORDS: usize = 8;
const INITIAL_CAPACITY: u32 = 64;
const MAX_CAPACITY: u32 = 1 << 16;

/// One of NVML's lists of processes.
#[derive(Clone, Copy, PartialEq)]
pub enum List {
    Compute,
    MpsClients,
    Graphics,
}

/// How many processes a list has, and the words that hold their records, with zeros after them.
pub fn processes(device: &Device, list: List) -> Result<(usize, Vec<u64>), NvmlError> {
    let lib = device.nvml().lib();
    let (newer, older) = match list {
        List::Compute => {
            (&lib.nvmlDeviceGetComputeRunningProcesses_v3, &lib.nvmlDeviceGetComputeRunningProcesses_v2)
        }
        List::MpsClients => {
            (&lib.nvmlDeviceGetMPSComputeRunningProcesses_v3, &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2)
        }
        List::Graphics => {
            (&lib.nvmlDeviceGetGraphicsRunningProcesses_v3, &lib.nvmlDeviceGetGraphicsRunningProcesses_v2)
        }
    };
    let call = nvml_sym(newer.as_ref().or(older.as_ref()))?;
    let mut capacity = INITIAL_CAPACITY;
    loop {
        let (mut count, mut words) = (capacity, vec![0_u64; capacity as usize * MAX_RECORD_WORDS]);
        // SAFETY: the buffer is aligned for a record, and holds `count` of the widest.
        match nvml_try(unsafe { call(device.handle(), &raw mut count, words.as_mut_ptr().cast()) }) {
            // The list may grow again before the next call.
            Err(NvmlError::InsufficientSize(_)) if capacity.max(count) < MAX_CAPACITY => {
                capacity = 2 * capacity.max(count)
            }
            result => return result.map(|()| (count.min(capacity) as usize, words)),
        }
    }
}

/// The IDs of a MIG device's GPU instance and compute instance.
pub fn instance_ids(device: &Device) -> Result<(u32, u32), NvmlError> {
    let lib = device.nvml().lib();
    let [gpu, compute] = [&lib.nvmlDeviceGetGpuInstanceId, &lib.nvmlDeviceGetComputeInstanceId].map(|call| {
        let (call, mut id) = (nvml_sym(call.as_ref())?, 0);
        // SAFETY: the handle is NVML's own, and the call writes one number.
        nvml_try(unsafe { call(device.handle(), &raw mut id) }).map(|()| id)
    });
    Ok((gpu?, compute?))
}

/// The mask of reasons for lowered clocks, with the bits that nvml-wrapper does not know.
pub fn throttle_mask(device: &Device) -> Result<u64, NvmlError> {
    let lib = device.nvml().lib();
    let (newer, older) =
        (&lib.nvmlDeviceGetCurrentClocksEventReasons, &lib.nvmlDeviceGetCurrentClocksThrottleReasons);
    let (call, mut mask) = (nvml_sym(newer.as_ref().or(older.as_ref()))?, 0);
    // SAFETY: the handle is NVML's own, and the call writes one number.
    nvml_try(unsafe { call(device.handle(), &raw mut mask) }).map(|()| mask)
}

/// Whether a bad row of memory waits to be replaced, and whether a replacement has ever failed.
pub fn row_remapping(device: &Device) -> Result<(bool, bool), NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
    // SAFETY: the handle is NVML's own, and the call writes these four numbers.
    nvml_try(unsafe {
        call(device.handle(), &raw mut corrected, &raw mut uncorrected, &raw mut pending, &raw mut failed)
    })?;
    Ok((pending == 1, failed == 1))
}

/// The next event's data, and the GPU instance and compute instance that it names, if any.
pub fn next_event(set: &EventSet, limit: Duration) -> Result<(u64, [Option<u32>; 2]), NvmlError> {
    let call = nvml_sym(set.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let (mut event, limit) = (MaybeUninit::zeroed(), limit.as_millis().try_into().unwrap_or(u32::MAX));
    // SAFETY: the set is NVML's own, the call writes one event, and zeros are a valid event too.
    let event = unsafe {
        nvml_try(call(set.handle(), event.as_mut_ptr(), limit))?;
        event.assume_init()
    };
    let ids = [event.gpuInstanceId, event.computeInstanceId];
    Ok((event.eventData, ids.map(|id| (id != u32::MAX).then_some(id))))
}
