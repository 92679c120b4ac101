//! Gives each device that the process uses its ordinal and its entry in the segment.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use gputally_abi::codes::{Bytes, Runtime, State, Tally, device_flag};

use super::constants::*;
use super::next::{Next, Plain};
use super::timer::Timer;
use super::tracking::Tracking;
use super::{Call, Handle};
use crate::device::{AMD, Device, Identity, NVIDIA, Pci};
use crate::os::libc;
use crate::process::Process;
use crate::regions::Tag;

/// A device in use.
pub struct UsedDevice {
    handle: AtomicUsize,
    pub timer: Timer,
    /// Whether its commands go through `CL_RUNNING`, so that `CL_SUBMITTED` means "not started".
    pub reports_running: AtomicBool,
    /// When `complete_until` is next worth working out.
    pub next_review: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ordinal(pub u16);

/// Lists platforms or devices. That alone does not have a process measured: launchers do it, through
/// hwloc, and their waiting would count as the job's useful time.
pub fn enumerate<const N: usize>(call: Call<N>) -> usize {
    if Process::existing().is_some() {
        call.timed(State::GpuOther, || call.forward(), |_| true)
    } else {
        call.forward()
    }
}

impl Tracking {
    #[inline]
    pub fn device(self, ordinal: Ordinal) -> Option<(Device, &'static UsedDevice)> {
        let known = self.arena.devices.get(usize::from(ordinal.0))?;
        Some((Device::find(self.process, Runtime::OpenCl, ordinal.0.into())?, known))
    }

    /// The ordinal of a valid device, which counts as used from now on.
    pub fn use_device(self, next: &Next, device: Handle) -> Option<Ordinal> {
        let root = root(next, device);
        self.ordinal(root).or_else(|| libc::unnoticed(|| self.add(next, root)))
    }

    /// Notes a new queue's device.
    pub fn queue_made(self, next: &Next, device: Handle) {
        if let Some((device, _)) = self.use_device(next, device).and_then(|ordinal| self.device(ordinal)) {
            device.entry.bytes(Bytes::HostToDevice).add(self.arena.unplaced_bytes.swap(0, Relaxed));
        }
    }

    /// Counts a new memory object's contents, which OpenCL gives to a context and not to a device.
    pub fn context_given(self, next: &Next, context: Handle, bytes: u64) {
        let mut room = [0; 128];
        let ordinal = match *next.list(Next::clGetContextInfo, context, CL_CONTEXT_DEVICES, &mut room) {
            [only] => self.use_device(next, only),
            ref several => several.iter().find_map(|&device| self.ordinal(root(next, device))),
        };
        match ordinal.and_then(|ordinal| self.device(ordinal)) {
            Some((device, _)) => device.counter(Tag::now(self.process)).add_bytes(Bytes::HostToDevice, bytes),
            None => drop(self.arena.unplaced_bytes.fetch_add(bytes, Relaxed)),
        }
    }

    fn ordinal(self, root: Handle) -> Option<Ordinal> {
        let mut devices = (0..u16::MAX).zip(&self.arena.devices);
        devices.find(|(_, known)| known.handle.load(Acquire) == root).map(|(ordinal, _)| Ordinal(ordinal))
    }

    #[cold]
    fn add(self, next: &Next, root: Handle) -> Option<Ordinal> {
        let mut room = [0; 1024];
        let name = name(next, root, &mut room);
        let (position, namesakes) = place(next, root, name);
        let is_cpu =
            info(next, root, CL_DEVICE_TYPE).is_some_and(|kind: usize| kind & CL_DEVICE_TYPE_CPU != 0);
        // A processor's maker has a PCI vendor ID too, and Khronos gives out others above 16 bits.
        let vendor = info(next, root, CL_DEVICE_VENDOR_ID).filter(|&id| !is_cpu && id <= 0xffff).unwrap_or(0);
        let (uuid, pci) = (info(next, root, CL_DEVICE_UUID_KHR), pci(next, root, vendor));
        let traced = if self.process.traces(Runtime::OpenCl) {
            device_flag::TRACED | device_flag::PAIRS_WORK
        } else {
            0
        };

        // The position is taken only where two loaders list different platforms.
        for (ordinal, known) in (0..u16::MAX).zip(&self.arena.devices).skip(position) {
            match known.handle.compare_exchange(0, root, AcqRel, Acquire) {
                Ok(_) => {
                    known.reports_running.store(is_cpu, Relaxed);
                    let (runtime, ordinal) = (Runtime::OpenCl, ordinal.into());
                    let identity = Identity { runtime, ordinal, uuid, pci, vendor, name, namesakes };
                    Device::add(self.process, &identity, device_flag::USED | traced)?;
                }
                Err(other) if other != root => continue,
                Err(_) => {}
            }
            return Some(Ordinal(ordinal));
        }
        self.process.header().tally(Tally::DroppedDevices).raise(1);
        None
    }
}

fn info<T: Plain>(next: &Next, device: Handle, name: u32) -> Option<T> {
    next.info(Next::clGetDeviceInfo, device, name)
}

fn root(next: &Next, device: Handle) -> Handle {
    let parent = |&device: &Handle| info(next, device, CL_DEVICE_PARENT_DEVICE).filter(|&parent| parent != 0);
    core::iter::successors(Some(device), parent).take(16).last().unwrap_or(device)
}

fn name<'a>(next: &Next, device: Handle, room: &'a mut [u8; 1024]) -> &'a [u8] {
    let text = next.list(Next::clGetDeviceInfo, device, CL_DEVICE_NAME, room);
    text.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii()
}

/// How many devices are listed before this one, and how many of those have its name.
///
/// Later platforms are not asked, since that could start a driver which the program does not use.
fn place(next: &Next, root: Handle, own_name: &[u8]) -> (usize, u32) {
    let (mut position, mut namesakes) = (0, 0);
    for &platform in next.platforms(&mut [0; 32]) {
        for &device in next.devices(platform, &mut [0; 128]) {
            if device == root {
                return (position, namesakes);
            }
            position += 1;
            namesakes += u32::from(name(next, device, &mut [0; 1024]) == own_name);
        }
    }
    (position, namesakes)
}

fn pci(next: &Next, root: Handle, vendor: u32) -> Option<Pci> {
    if let Some([domain, bus, device, function]) = info::<[u32; 4]>(next, root, CL_DEVICE_PCI_BUS_INFO_KHR) {
        return Some(Pci { domain, bus, device, function });
    }
    match vendor {
        NVIDIA => {
            let (bus, slot): (u32, u32) =
                (info(next, root, NVIDIA_PCI_BUS)?, info(next, root, NVIDIA_PCI_SLOT)?);
            let domain = info(next, root, NVIDIA_PCI_DOMAIN).unwrap_or(0);
            Some(Pci { domain, bus, device: slot >> 3, function: slot & 7 })
        }
        AMD => {
            // A type, then 17 unused bytes, then the address. It has no domain.
            let [kind, .., last]: [u32; 6] = info(next, root, CL_DEVICE_TOPOLOGY_AMD)?;
            let [_, bus, device, function] = last.to_ne_bytes().map(u32::from);
            (kind == CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD).then_some(Pci { domain: 0, bus, device, function })
        }
        _ => None,
    }
}
