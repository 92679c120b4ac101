//! The processes on a device, with their memory and their use of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::error::optional;
use super::raw::{self, List};
use crate::devices::driver;
use crate::devices::inventory::GpuProcess;
use crate::devices::readings::{ReadError, Result};

/// The 64-bit words in a record: three, but four in early releases of driver 535, under the same symbol.
const RECORD_WORDS: [usize; 2] = [3, 4];

/// How far back a process's utilisation looks, which is the time between two lists.
const WINDOW: Duration = Duration::from_secs(2);

/// More than an MPS server holds, and less than any program's context.
const MPS_SERVER_BYTES: u64 = 128 << 20;

/// NVML measures the utilisation of processes only on a `whole` card.
pub fn list(device: &Device, whole: bool) -> Result<Vec<GpuProcess>> {
    // A process that computes and draws is in two lists, each with all of its memory.
    let (mut found, mut clients) = (BTreeMap::new(), BTreeSet::new());
    for list in [List::Compute, List::MpsClients, List::Graphics] {
        let answer = raw::processes(device, list);
        let (count, words) =
            if list == List::Compute { answer? } else { optional(answer)?.unwrap_or_default() };
        for (pid, used) in records(count, &words)? {
            let new = GpuProcess { pid, graphics_only: list == List::Graphics, ..GpuProcess::default() };
            let process = found.entry(pid).or_insert(new);
            process.memory_bytes = process.memory_bytes.max(driver::bytes(used).ok());
            clients.extend((list == List::MpsClients).then_some(pid));
        }
    }
    if whole
        && !found.is_empty()
        && let Ok(samples) = samples(device)
    {
        // A process without a sample did nothing, unless there is work that no listed process explains.
        let explained = if samples.is_empty() {
            device.utilization_rates().is_ok_and(|rates| rates.gpu == 0)
        } else {
            samples.keys().all(|pid| found.contains_key(pid))
        };
        for (pid, process) in &mut found {
            // The work of an MPS client may be attributed to its server.
            let idle = explained && !clients.contains(pid);
            process.utilization = samples.get(pid).map_or(idle.then_some(0.0), |percents| mean(percents));
        }
    }
    for process in found.values_mut().filter(|process| !clients.contains(&process.pid)) {
        process.is_mps_server = is_mps_server(process, !clients.is_empty());
    }
    Ok(found.into_values().collect())
}

/// Any process can take the server's name, so it must also use as little as the server does by itself.
fn is_mps_server(process: &GpuProcess, has_clients: bool) -> bool {
    process.memory_bytes.is_some_and(|bytes| bytes < MPS_SERVER_BYTES)
        && (has_clients || process.utilization.is_none_or(|share| share == 0.0))
        && std::fs::read(format!("/proc/{}/comm", process.pid)).is_ok_and(|name| name == b"nvidia-cuda-mps\n")
}

/// Each PID with its memory, in the first layout under which every record makes sense.
fn records(count: usize, words: &[u64]) -> Result<Vec<(u32, u64)>> {
    let record = |record: &[u64]| {
        let (pid, _padding) = halves(record[0]);
        let instances = <[u32; 2]>::from(halves(record[2]));
        let is_valid = pid.cast_signed() > 0 && instances.iter().all(|&id| id == u32::MAX || id < 256);
        is_valid.then_some((pid, record[1]))
    };
    let decode = |width| words.chunks_exact(width).take(count).map(record).collect();
    let decoded = RECORD_WORDS.into_iter().find_map(decode);
    decoded.ok_or_else(|| ReadError::stale("NVML's list of processes is in no known layout"))
}

/// The two 32-bit fields in a word, in the order of their addresses.
fn halves(word: u64) -> (u32, u32) {
    let [a, b, c, d, e, f, g, h] = word.to_ne_bytes();
    (u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h]))
}

/// The recent percentages of each process that has any.
fn samples(device: &Device) -> Result<HashMap<u32, Vec<u32>>, NvmlError> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = u64::try_from(now.saturating_sub(WINDOW).as_micros()).unwrap_or(0);
    let samples = match device.process_utilization_stats(since) {
        Err(NvmlError::NotFound) => Vec::new(),
        other => other?,
    };
    // Some drivers count the buffer's empty entries too.
    let recent = samples.iter().filter(|sample| sample.pid != 0 && sample.timestamp > since);
    Ok(recent.map(|sample| (sample.pid, sample.sm_util)).into_group_map())
}

fn mean(percents: &[u32]) -> Option<f64> {
    let sum: Option<f64> = percents.iter().map(|&percent| driver::fraction(percent).ok()).sum();
    Some(sum? / percents.len() as f64)
}
