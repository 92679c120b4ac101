//! Finds the devices, and refuses a load that does not fit them or the host before any memory is allocated.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::engine::{Device, Engine, Runtime, VECTOR};
use super::options::{Arguments, Memory, value_name};
use super::{cuda, opencl};
use crate::view::text::bytes;

pub struct DeviceList {
    devices: Vec<Device>,
    /// Why each runtime without devices has none.
    reasons: Vec<String>,
    /// Set if CUDA's driver is installed but fails, so that the remaining devices may not be the intended ones.
    pub fault: Option<String>,
}

type Search = fn() -> Result<Vec<Device>>;

impl DeviceList {
    /// A runtime that is not asked for is not even loaded.
    pub fn search(wanted: &[String]) -> Self {
        let mut found = Self { devices: Vec::new(), reasons: Vec::new(), fault: None };
        let runtimes: [(_, _, Search); 2] =
            [("CUDA", "opencl", cuda::devices), ("OpenCL", "cuda", opencl::devices)];
        for (title, other, search) in runtimes {
            if wanted.is_empty() || !wanted.iter().all(|name| name.to_lowercase().starts_with(other)) {
                match search() {
                    Ok(devices) if devices.is_empty() => {
                        found.reasons.push(format!("{title} lists no device"))
                    }
                    Ok(devices) => found.devices.extend(devices),
                    Err(error) => {
                        if title == "CUDA" && cuda::is_installed() {
                            found.fault = Some(format!("CUDA's devices are left out: {error}"));
                        }
                        found.reasons.push(format!("{title}: {error}"));
                    }
                }
            }
        }
        found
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
        if let Some(name) =
            wanted.iter().find(|name| !self.devices.iter().any(|device| matches(name, device)))
        {
            let names: Vec<_> = self.devices.iter().map(|device| device.name.as_str()).collect();
            let reasons: String = self.reasons.iter().map(|why| format!(" ({why})")).collect();
            bail!("there is no device \"{name}\"{reasons}; choose from {}", names.join(", "));
        }
        Ok(self
            .devices
            .iter()
            .filter(|device| wanted.iter().any(|name| matches(name, device)))
            .cloned()
            .collect())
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
        let kinds: Vec<_> = device.memory_kinds.iter().map(|&kind| value_name(kind)).collect();
        bail!("{} cannot use {} memory; choose from {}", device.name, value_name(memory), kinds.join(", "));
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
            bytes(wanted as f64),
            device.name,
            bytes(free as f64)
        );
        if memory != Memory::Device || device.is_integrated {
            on_host = on_host.saturating_add(wanted);
        }
        loads.push(Load { device, engine, vectors: usize::try_from(wanted)? / VECTOR });
    }
    if let Some(available) = host_free_bytes().filter(|&available| available < on_host) {
        let (wanted, available) = (bytes(on_host as f64), bytes(available as f64));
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
