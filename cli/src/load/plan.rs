//! Finds the devices, and refuses a load that does not fit them or the host before any memory is allocated.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::engine::{Device, Engine, Runtime, VECTOR};
use super::options::{Arguments, Memory};
use super::{cuda, opencl};
use crate::view::text::bytes;

pub struct DeviceList {
    devices: Vec<Device>,
    /// Why each runtime without devices has none.
    reasons: Vec<String>,
    /// Set if CUDA's driver is installed but fails, so that the remaining devices may not be the intended ones.
    pub fault: Option<String>,
}

impl DeviceList {
    /// A runtime that is not asked for is not even loaded.
    pub fn search(wanted: &[String]) -> Self {
        let only =
            |runtime| !wanted.is_empty() && wanted.iter().all(|it| it.to_lowercase().starts_with(runtime));
        let (cuda, opencl) = ((!only("opencl")).then(cuda::devices), (!only("cuda")).then(opencl::devices));
        let error = cuda.as_ref().and_then(|found| found.as_ref().err()).filter(|_| cuda::is_installed());
        let fault = error.map(|error| format!("CUDA's devices are left out: {error}"));
        let (mut devices, mut reasons) = (Vec::new(), Vec::new());
        for (title, found) in [("CUDA", cuda), ("OpenCL", opencl)] {
            match found {
                Some(Ok(found)) if found.is_empty() => reasons.push(format!("{title} lists no device")),
                Some(Ok(found)) => devices.extend(found),
                Some(Err(error)) => reasons.push(format!("{title}: {error}")),
                None => {}
            }
        }
        Self { devices, reasons, fault }
    }

    /// If no device is named, selects the first GPU when `to_load` is set, and otherwise all devices.
    pub fn select(&self, wanted: &[String], to_load: bool) -> Result<Vec<Device>> {
        let Some(first) = self.devices.iter().min_by_key(|device| device.is_cpu) else {
            bail!("there is no device to load ({})", self.reasons.join("; "));
        };
        if wanted.is_empty() {
            return Ok(if to_load { vec![first.clone()] } else { self.devices.clone() });
        }
        let has_cuda = self.devices.iter().any(|device| device.runtime == Runtime::Cuda);
        let matches = |name: &str, device: &Device| match name.trim().to_lowercase().as_str() {
            // OpenCL lists CUDA's GPUs again.
            "all" => !(has_cuda && device.is_nvidia && device.runtime == Runtime::Opencl),
            name => device
                .name
                .strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '.'])),
        };
        if let Some(name) = wanted.iter().find(|name| !self.devices.iter().any(|it| matches(name, it))) {
            let names = self.devices.iter().map(|device| &device.name).join(", ");
            let reasons: String = self.reasons.iter().map(|why| format!(" ({why})")).collect();
            bail!("there is no device \"{name}\"{reasons}; choose from {names}");
        }
        Ok(self.devices.iter().filter(|it| wanted.iter().any(|name| matches(name, it))).cloned().collect())
    }
}

/// A device that is ready for its load.
pub struct Load {
    pub device: Device,
    pub engine: Box<dyn Engine>,
    pub vectors: usize,
}

pub fn prepare(devices: Vec<Device>, &Arguments { memory, size, .. }: &Arguments) -> Result<Vec<Load>> {
    if let Some(device) = devices.iter().find(|device| !device.memory_kinds.contains(&memory)) {
        bail!("{} cannot use {memory} memory; choose from {}", device.name, device.kinds());
    }
    let (mut loads, mut on_host) = (Vec::new(), 0u64);
    for device in devices {
        let open = if device.runtime == Runtime::Cuda { cuda::open } else { opencl::open };
        let engine = open(&device).context(device.name.clone())?;
        let free = engine.free_bytes().context(device.name.clone())?;
        let wanted = size.bytes(free, VECTOR as u64);
        ensure!(
            wanted <= free || [Memory::Pinned, Memory::Malloc].contains(&memory),
            "{} does not fit on {}, which has {} free; give a smaller --size",
            bytes(wanted),
            device.name,
            bytes(free)
        );
        if memory != Memory::Device || device.is_integrated {
            on_host = on_host.saturating_add(wanted);
        }
        loads.push(Load { device, engine, vectors: usize::try_from(wanted)? / VECTOR });
    }
    if let Some(available) = host_free_bytes().filter(|&available| available < on_host) {
        let (wanted, available) = (bytes(on_host), bytes(available));
        bail!(
            "{wanted} does not fit in the host's memory, of which this process can have {available}; give a smaller --size"
        );
    }
    Ok(loads)
}

/// The bytes that can be allocated without triggering the kernel's out-of-memory killer.
fn host_free_bytes() -> Option<u64> {
    let field = |file: &Path, name: &str| {
        let text = fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let mut available = field(Path::new("/proc/meminfo"), "MemAvailable:")?.saturating_mul(1024);
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (top, limit, used, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", "memory.max", "anon ", path),
            [_, "memory", path] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", path),
            _ => continue,
        };
        for dir in Path::new(&format!("{top}{path}")).ancestors().take_while(|it| it.starts_with(top)) {
            let used = field(&dir.join("memory.stat"), used).unwrap_or(0);
            available = field(&dir.join(limit), "")
                .map_or(available, |limit| available.min(limit.saturating_sub(used)));
        }
    }
    Some(available)
}
