//! Device activity: the device table and the interval ring, for every GPU adapter.

use gputally_abi::Word;
use gputally_abi::codes::{Bytes, Runtime, Tally, Work, device_flag};
use gputally_abi::layout::{self, Interval, Part};
use gputally_abi::region::SetWork;

use crate::kernels::Kernel;
use crate::process::Process;
use crate::regions::Tag;

/// PCI's numbers for the vendors.
pub const NVIDIA: u32 = 0x10de;
pub const AMD: u32 = 0x1002;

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

    /// Says whether this is the first use.
    #[inline]
    pub fn mark_used(self) -> bool {
        let is_first = self.entry.flags.get() & device_flag::USED == 0;
        if is_first {
            self.entry.flags.flag(device_flag::USED);
        }
        is_first
    }

    /// Counts a command that is about to start. If it is the only one, the device's record is complete until `now`.
    #[inline]
    pub fn submit(self, now: u64) {
        let completed = self.entry.completed.get();
        if self.entry.submitted.add(1) == completed {
            self.entry.complete_until.raise(now);
        }
    }

    /// Where to count a command that was launched in the regions of `tag`.
    #[inline]
    pub fn counter(self, tag: Tag) -> WorkCounter {
        WorkCounter { device: self, tag, in_regions: tag.work(self.process, self.index), is_alone: false }
    }
}

/// A device's counts, and the part of them that belongs to some regions.
#[derive(Clone, Copy)]
pub struct WorkCounter {
    device: Device,
    tag: Tag,
    in_regions: Option<&'static SetWork>,
    is_alone: bool,
}

impl WorkCounter {
    /// For the one thread that counts a device's work, which then needs no locked instructions.
    #[inline(always)]
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    #[inline(always)]
    fn add(self, word: &Word, amount: u64) {
        if self.is_alone { word.add_alone(amount) } else { _ = word.add(amount) }
    }

    #[inline]
    pub fn add_bytes(self, kind: Bytes, bytes: u64) {
        self.add(self.device.entry.bytes(kind), bytes);
        self.in_regions.inspect(|part| self.add(part.bytes(kind), bytes));
    }

    /// Adds a kernel that has ended to those of its name. Another runtime may share the entry.
    #[inline]
    pub fn record_kernel(self, kernel: Kernel, times: Option<(u64, u64)>) {
        let tables = self.device.process.cost_tables();
        let Some(entry) = tables.and_then(|tables| tables.kernels.get(usize::from(kernel.0))) else { return };
        entry.count.add(1);
        match times.and_then(|(start, end)| end.checked_sub(start)) {
            Some(nanos) => entry.nanos.add(nanos),
            None => entry.untimed.add(1),
        };
    }

    /// Counts a command that has ended, with its start and end on `CLOCK_MONOTONIC` if they are known.
    #[inline]
    pub fn record(self, work: Work, times: Option<(u64, u64)>) {
        let Device { process, index, entry } = self.device;
        self.add(entry.count(work), 1);
        if let Some(part) = self.in_regions {
            self.add(part.count(work), 1);
        } else if self.tag != Tag::NONE {
            process.header().tally(Tally::UntaggedCommands).add(1);
        }
        let Some((start, end)) = times.filter(|(start, end)| start <= end) else {
            entry.untimed.add(1);
            self.in_regions.map(|part| part.untimed.add(1));
            return;
        };
        let regions = self.in_regions.map_or(Tag::NONE, |_| self.tag).0;
        let interval = Interval { device: index, work, regions, start, end };
        interval.push(process.header().claimed(Part::Ring), process.ring());
        self.add(entry.nanos(work), end - start);
        self.in_regions.inspect(|part| self.add(part.nanos(work), end - start));
    }
}
