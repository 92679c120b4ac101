//! Finds the devices, and refuses a load that they or the host cannot take before any memory is taken.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gputally_daemon::settings;

use super::engine::{Device, Engine, Runtime, VECTOR};
use super::{Arguments, Memory, cuda, opencl, spelled};
use crate::view::text::bytes;

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(u64),
    /// Of the device's free memory.
    Share(f64),
}

impl Size {
    pub fn parse(text: &str) -> Result<Self, String> {
        let size = match text.ends_with('%') {
            true => Self::Share(settings::parse_fraction(text)?),
            false => Self::Bytes(settings::parse_size(text)?),
        };
        match size {
            Self::Bytes(0) | Self::Share(0.0) => Err("give a positive size, such as 4GiB or 80%".to_owned()),
            size => Ok(size),
        }
    }

    /// In whole vectors, and at least one.
    fn of(self, free: u64) -> u64 {
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a share is from 0 to 1")]
        let bytes = match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (free as f64 * share) as u64,
        };
        (bytes / VECTOR as u64).max(1) * VECTOR as u64
    }
}

pub struct Catalogue {
    devices: Vec<Device>,
    /// Why a runtime has none.
    absences: Vec<String>,
    /// CUDA's driver is there but does not work, so the devices that are left may not be the ones meant.
    pub fault: Option<String>,
}

type Search = fn() -> Result<Vec<Device>>;

impl Catalogue {
    /// A runtime that is not asked for is not even loaded.
    pub fn search(wanted: &[String]) -> Self {
        let mut found = Self { devices: Vec::new(), absences: Vec::new(), fault: None };
        let runtimes: [(_, _, Search); 2] =
            [("CUDA", "opencl", cuda::devices), ("OpenCL", "cuda", opencl::devices)];
        for (title, other, search) in runtimes {
            if wanted.is_empty() || !wanted.iter().all(|name| name.to_lowercase().starts_with(other)) {
                match search() {
                    Ok(devices) if devices.is_empty() => {
                        found.absences.push(format!("{title} lists no device"))
                    }
                    Ok(devices) => found.devices.extend(devices),
                    Err(error) => {
                        if title == "CUDA" && cuda::is_installed() {
                            found.fault = Some(format!("CUDA's devices are left out: {error}"));
                        }
                        found.absences.push(format!("{title}: {error}"));
                    }
                }
            }
        }
        found
    }

    /// With none named, it is the first GPU `to_load`, and else all.
    pub fn select(&self, wanted: &[String], to_load: bool) -> Result<Vec<Device>> {
        let Some(first) = self.devices.iter().min_by_key(|device| device.is_cpu) else {
            bail!("there is no device to load ({})", self.absences.join("; "));
        };
        if wanted.is_empty() {
            return Ok(if to_load { vec![first.clone()] } else { self.devices.clone() });
        }
        let has_cuda = self.devices.iter().any(|device| device.runtime == Runtime::Cuda);
        let matches = |name: &str, device: &Device| match name.trim().to_lowercase().as_str() {
            // OpenCL lists CUDA's cards again.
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
            let absences: String = self.absences.iter().map(|why| format!(" ({why})")).collect();
            bail!("there is no device \"{name}\"{absences}; choose from {}", names.join(", "));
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
        let kinds: Vec<_> = device.memory_kinds.iter().map(|&kind| spelled(kind)).collect();
        bail!("{} cannot use {} memory; choose from {}", device.name, spelled(memory), kinds.join(", "));
    }
    let (mut loads, mut on_host) = (Vec::new(), 0u64);
    for device in devices {
        let open = if device.runtime == Runtime::Cuda { cuda::open } else { opencl::open };
        let engine = open(&device).context(device.name.clone())?;
        let free = engine.free_bytes().context(device.name.clone())?;
        let wanted = size.of(free);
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
    if let Some(room) = host_room().filter(|&room| room < on_host) {
        let (wanted, room) = (bytes(on_host as f64), bytes(room as f64));
        bail!(
            "{wanted} does not fit in the host's memory, of which this process can have {room}; give a smaller --size"
        );
    }
    Ok(loads)
}

/// The bytes that can be taken without waking the kernel's out-of-memory killer.
fn host_room() -> Option<u64> {
    let field = |file: &Path, name: &str| {
        let text = fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let mut room = field(Path::new("/proc/meminfo"), "MemAvailable:")?.saturating_mul(1024);
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (top, limit, used, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", "memory.max", "anon ", path),
            [_, "memory", path] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", path),
            _ => continue,
        };
        for folder in Path::new(&format!("{top}{path}")).ancestors().take_while(|it| it.starts_with(top)) {
            let used = field(&folder.join("memory.stat"), used).unwrap_or(0);
            room = field(&folder.join(limit), "").map_or(room, |limit| room.min(limit.saturating_sub(used)));
        }
    }
    Some(room)
}
