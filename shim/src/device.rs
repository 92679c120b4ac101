//! Device activity: the device table and the interval ring, for every GPU adapter.

use gputally_abi::codes::{Runtime, Tally, Work, device_flag};
use gputally_abi::layout::{self, Interval, Part};

use crate::process::Process;

/// What a runtime says of one of its devices.
pub struct Identity<'a> {
    pub runtime: Runtime,
    pub ordinal: u32,
    pub uuid: Option<[u8; 16]>,
    pub pci: Option<Pci>,
    pub vendor: u32,
    pub name: &'a [u8],
    pub namesakes: u32,
}

#[derive(Clone, Copy)]
pub struct Pci {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub function: u32,
}

/// An entry of the device table. Keep its ordinal rather than this, which a fork makes stale.
#[derive(Clone, Copy)]
pub struct Device {
    process: Process,
    index: u16,
    pub entry: &'static layout::Device,
}

impl Device {
    pub fn find(process: Process, runtime: Runtime, ordinal: u32) -> Option<Self> {
        let entries = process.segment.devices.iter().take(process.header().used(Part::Devices));
        let (index, entry) = (0..u16::MAX).zip(entries).find(|(_, entry)| {
            entry.flags.get() & device_flag::READY != 0
                && entry.ordinal.get() == u64::from(ordinal)
                && entry.runtime.get() == runtime as u64
        })?;
        Some(Self { process, index, entry })
    }

    /// The entry with this [`Device::index`].
    #[inline]
    pub fn at(process: Process, index: u16) -> Option<Self> {
        Some(Self { process, index, entry: process.segment.devices.get(usize::from(index))? })
    }

    pub fn index(self) -> u16 {
        self.index
    }

    /// Adds an entry, with bits from `device_flag`. A full table is a counted drop.
    pub fn add(process: Process, identity: &Identity, flags: u64) -> Option<Self> {
        Self::draft(process, identity, flags | device_flag::READY)
    }

    /// As [`Device::add`], but no reader sees the entry until it is flagged as ready.
    pub fn draft(process: Process, identity: &Identity, mut flags: u64) -> Option<Self> {
        let index = process.header().claim(Part::Devices, 1);
        let Some(entry) = process.segment.devices.get(index) else {
            process.header().tally(Tally::DroppedDevices).add(1);
            return None;
        };
        entry.runtime.set(identity.runtime as u64);
        entry.ordinal.set(identity.ordinal.into());
        entry.vendor.set(identity.vendor.into());
        entry.namesakes.set(identity.namesakes.into());
        entry.name.set(identity.name);
        if let Some(uuid) = identity.uuid.filter(|uuid| *uuid != [0; 16]) {
            entry.uuid.set(&uuid);
            flags |= device_flag::HAS_UUID;
        }
        if let Some(Pci { domain, bus, device, function }) = identity.pci {
            entry.pci.set(
                u64::from(domain) << 16 | u64::from((bus & 0xff) << 8 | (device & 0x1f) << 3 | function & 7),
            );
            flags |= device_flag::HAS_PCI;
        }
        entry.flags.flag(flags);
        Some(Self { process, index: u16::try_from(index).ok()?, entry })
    }

    /// Counts a command that has ended, with its start and end on `CLOCK_MONOTONIC` if they are known.
    #[inline]
    pub fn record(self, work: Work, times: Option<(u64, u64)>) {
        self.entry.count(work).add(1);
        let Some((start, end)) = times.filter(|(start, end)| start <= end) else {
            self.entry.untimed.add(1);
            return;
        };
        let interval = Interval { device: self.index, work, regions: 0, start, end };
        interval.push(self.process.header().claimed(Part::Ring), self.process.ring());
        self.entry.nanos(work).add(end - start);
    }
}
