//! Decodes CUPTI's activity records.
//!
//! Records have grown from release to release, but the fields read here have never moved. So there
//! is one decoder, and CUPTI itself steps from one record to the next.

use core::ffi::c_char;
use core::ptr;

use gputally_abi::codes::{Bytes, Runtime, Tally, Work};

use super::Session;
use super::api::{self, field};
use crate::collectives::Collectives;
use crate::device::Device;
use crate::kernels::Kernel;
use crate::os::libc;
use crate::os::memory::prefetch;
use crate::process::Process;

/// Another core wrote the records, and each would be waited for unless it is asked for this many bytes early.
const AHEAD: usize = 2048;

/// Only the worker has one.
pub struct Reader {
    session: &'static Session,
    process: Process,
    collectives: Collectives,
    /// CUPTI gives every record of a kernel the same name pointer.
    known_names: [(*const c_char, Work, Kernel); 1024],
    /// What to add to CUPTI's time, which is the wall clock's, to get `CLOCK_MONOTONIC`.
    offset: u64,
    now: u64,
    unfinished: u64,
}

/// What a round found.
pub struct FlushResult {
    pub records: u64,
    pub unfinished: u64,
    /// No work in a buffer that CUPTI still holds started before this.
    pub oldest_held: Option<u64>,
}

impl Reader {
    pub fn new(session: &'static Session, process: Process) -> Self {
        let (collectives, known_names) =
            (Collectives::from_environment(), [(ptr::null(), Work::Kernel, Kernel::OTHER); 1024]);
        Self { session, process, collectives, known_names, offset: 0, now: 0, unfinished: 0 }
    }

    pub fn read_returned(&mut self) -> FlushResult {
        let session = self.session;
        self.align_clocks();
        self.unfinished = 0;
        let mut records = 0;
        let oldest_held = session.buffers.collect(|memory, filled| {
            let mut record = ptr::null();
            // SAFETY: CUPTI filled that much of the buffer, and steps through whole records.
            unsafe {
                while filled > 0 && (session.cupti.next_record)(memory, filled, &mut record) == api::SUCCESS {
                    prefetch(record.wrapping_add(AHEAD));
                    self.read(record);
                    records += 1;
                }
            }
        });
        FlushResult { records, unfinished: self.unfinished, oldest_held }
    }

    fn align_clocks(&mut self) {
        let read = |time: &mut u64| {
            // SAFETY: it writes one number.
            unsafe { (self.session.cupti.timestamp)(time) };
        };
        self.offset = self.process.clock().offset_from(read, self.offset);
        self.now = self.process.clock().nanos();
    }

    unsafe fn read(&mut self, record: *const u8) {
        // SAFETY: each field is read only from the kinds of record that have it.
        unsafe {
            match field(record, api::KIND) {
                api::KERNEL => {
                    let (work, kernel) = self.classify(field(record, api::KERNEL_NAME));
                    self.command(record, api::KERNEL_DEVICE, (work, Some(kernel)), []);
                }
                api::FILL => self.command(record, api::DEVICE, (Work::Fill, None), [Some(Bytes::Filled)]),
                api::COPY | api::PEER_COPY if field::<u8>(record, api::COPY_KIND) != api::HOST_TO_HOST => {
                    let description = [api::COPY_KIND, api::COPY_SOURCE, api::COPY_TARGET, api::COPY_FLAGS];
                    let counts = copy_counts(description.map(|at| field(record, at)));
                    self.command(record, api::DEVICE, (Work::Copy, None), counts);
                }
                api::MIGRATION => {
                    let (ordinal, bytes) = match field(record, api::MIGRATION_KIND) {
                        api::TO_DEVICE => (api::MIGRATION_TARGET, Bytes::MigratedToDevice),
                        api::TO_HOST => (api::MIGRATION_SOURCE, Bytes::MigratedToHost),
                        _ => return,
                    };
                    if let Some(device) = self.device(field(record, ordinal)) {
                        device.entry.bytes(bytes).add(field(record, api::BYTES));
                    }
                }
                _ => {}
            }
        }
    }

    unsafe fn command<const N: usize>(
        &mut self,
        record: *const u8,
        ordinal: usize,
        (work, kernel): (Work, Option<Kernel>),
        counts: [Option<Bytes>; N],
    ) {
        /// No record ends this long after it is read, unless the wall clock was set meanwhile.
        const FUTURE_NANOS: u64 = 1_000_000_000;
        // SAFETY: kernels, copies and fills have times, a device and a call, and the last two have bytes.
        unsafe {
            let Some(device) = self.device(field(record, ordinal)) else { return };
            let call = match field(record, api::KIND) {
                api::KERNEL => api::KERNEL_CALL,
                api::PEER_COPY => api::PEER_COPY_CALL,
                _ => api::CALL,
            };
            let counter =
                device.counter(self.session.launches.tag(self.process, field(record, call))).alone();
            for count in counts.into_iter().flatten() {
                counter.add_bytes(count, field(record, api::BYTES));
            }
            let [start, end] = [api::START, api::END].map(|at| field::<u64>(record, at));
            let times = (start != 0 && end != 0)
                .then(|| (start.wrapping_add(self.offset), end.wrapping_add(self.offset)));
            self.unfinished += u64::from(times.is_none());
            let times = times.filter(|&(_, end)| end < self.now.saturating_add(FUTURE_NANOS));
            kernel.inspect(|&kernel| counter.record_kernel(kernel, times));
            counter.record(work, times);
        }
    }

    fn device(&self, ordinal: u32) -> Option<Device> {
        let device = Device::find(self.process, Runtime::Cuda, ordinal);
        match device {
            Some(device) => _ = device.mark_used(),
            None => drop(self.process.header().tally(Tally::DroppedRecords).add(1)),
        }
        device
    }

    unsafe fn classify(&mut self, name: *const c_char) -> (Work, Kernel) {
        let known = &mut self.known_names[(name.addr() >> 4) % 1024];
        if known.0 != name {
            // SAFETY: a kernel record's name is null or a C string that CUPTI keeps.
            let text = unsafe { libc::bytes(name) };
            *known = (name, self.collectives.classify(text), Kernel::named(self.process, text));
        }
        (known.1, known.2)
    }
}

/// The counts to which a copy's bytes belong.
fn copy_counts([kind, source, target, flags]: [u8; 4]) -> [Option<Bytes>; 4] {
    let direction = match kind {
        api::HOST_TO_DEVICE | api::HOST_TO_ARRAY => Some(Bytes::HostToDevice),
        api::DEVICE_TO_HOST | api::ARRAY_TO_HOST => Some(Bytes::DeviceToHost),
        api::DEVICE_TO_DEVICE | api::PEER_TO_PEER => Some(Bytes::DeviceToDevice),
        api::ARRAY_TO_ARRAY | api::ARRAY_TO_DEVICE | api::DEVICE_TO_ARRAY => Some(Bytes::DeviceToDevice),
        _ => None,
    };
    let memories = [
        (api::MANAGED, Bytes::Managed),
        (api::MANAGED_STATIC, Bytes::Managed),
        (api::PAGEABLE, Bytes::Pageable),
        (api::PINNED, Bytes::Pinned),
    ];
    [
        direction,
        (kind == api::PEER_TO_PEER).then_some(Bytes::PeerToPeer),
        Some(if flags & api::ASYNCHRONOUS == 0 { Bytes::Synchronous } else { Bytes::Asynchronous }),
        memories
            .into_iter()
            .find(|&(memory, _)| source == memory || target == memory)
            .map(|(_, count)| count),
    ]
}
