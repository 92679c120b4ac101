//! Kernels and copies, from the SDK's callbacks: one on the job's thread as a command is enqueued,
//! and one on the runtime's own thread as it ends.
//!
//! The SDK's buffers are of no use here. The lossless kind blocks the job, and the discarding kind
//! has only one of its two halves allocated, so that it loses every record after every other flush.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::codes::{Bytes, Runtime, Tally, Work};

use super::agents::Agent;
use super::in_flight::Generation;
use super::{Event, Session, api, poll, report_gap, symbols};
use crate::device::Device;
use crate::os::libc;
use crate::os::memory::field;
use crate::process::Process;
use crate::regions::Tag;
use crate::settings;

const TOO_MANY_KERNELS: &str =
    "over 4 million kernels were loaded, and the later ones all count as computing";
const NO_BYTES: &str = "HIP ran copies or memsets as kernels, which are counted and timed but have no bytes";

/// The [`Work`] of each kernel, by its ID.
pub struct Kernels([AtomicU8; symbols::IDS]);

/// # Safety
/// The event is a code object's.
pub unsafe fn on_code(session: &'static Session, process: Option<Process>, event: Event) {
    // SAFETY: the payload goes with the operation.
    unsafe {
        match event.operation {
            api::KERNEL_NAMED if event.is_entry => {
                let name = libc::bytes(field(event.payload, api::SYMBOL_NAME));
                let (id, work) = (field::<usize>(event.payload, api::SYMBOL_KERNEL), classify(session, name));
                if settings::traces_costly_runtimes() {
                    libc::unnoticed(|| symbols::remember(id, name));
                }
                // Writing only the rare kinds leaves most of the table's pages untouched.
                match session.kernels.0.get(id) {
                    _ if work == Work::Kernel => {}
                    Some(place) => place.store(work as u8, Relaxed),
                    None => process.into_iter().for_each(|process| report_gap(process, TOO_MANY_KERNELS)),
                }
            }
            // Where no work is seen, this is the sign that a device is used.
            api::CODE_LOADED if event.is_entry => {
                if let Some(process) = process.filter(|process| !process.traces(Runtime::Hip)) {
                    use_device(session, process, field(event.payload, api::CODE_AGENT));
                }
            }
            _ => {}
        }
    }
}

/// HIP runs memsets and some copies as kernels of its own.
fn classify(session: &Session, name: &[u8]) -> Work {
    match name.strip_prefix(b"__amd_rocclr_") {
        Some(own) if own.starts_with(b"copy") => Work::Copy,
        Some(own) if own.starts_with(b"fill") => Work::Fill,
        _ => session.collectives.classify(name),
    }
}

/// # Safety
/// The event is a kernel dispatch's.
#[inline]
pub unsafe fn on_dispatch(session: &'static Session, process: Process, event: Event, note: &mut u64) {
    // SAFETY: the caller's promise.
    unsafe {
        let agent = field(event.payload, api::DISPATCH_AGENT);
        if event.operation == api::ENQUEUED && event.is_entry {
            *note = begin(session, process, agent);
        } else if event.operation == api::COMPLETED {
            let known = session.kernels.0.get(field::<usize>(event.payload, api::DISPATCH_KERNEL));
            let work =
                known.and_then(|work| Work::from_code(work.load(Relaxed).into())).unwrap_or(Work::Kernel);
            if matches!(work, Work::Copy | Work::Fill) {
                report_gap(process, NO_BYTES);
            }
            end(session, process, agent, *note, event, work, &[]);
        }
    }
}

/// # Safety
/// The event is a memory copy's.
#[inline]
pub unsafe fn on_copy(session: &'static Session, process: Process, event: Event, note: &mut u64) {
    // SAFETY: the caller's promise.
    unsafe {
        let [source, target] = [api::COPY_SOURCE, api::COPY_TARGET].map(|at| field::<u64>(event.payload, at));
        // Some releases misname the direction.
        let direction = match [source, target].map(|agent| session.agents.find(agent).is_some()) {
            [false, true] => api::HOST_TO_DEVICE,
            [true, false] => api::DEVICE_TO_HOST,
            [true, true] => api::DEVICE_TO_DEVICE,
            [false, false] => event.operation,
        };
        let (agent, counts): (u64, &[Bytes]) = match direction {
            api::HOST_TO_DEVICE => (target, &[Bytes::HostToDevice]),
            api::DEVICE_TO_HOST => (source, &[Bytes::DeviceToHost]),
            api::DEVICE_TO_DEVICE if source == target => (source, &[Bytes::DeviceToDevice]),
            api::DEVICE_TO_DEVICE => (source, &[Bytes::DeviceToDevice, Bytes::PeerToPeer]),
            _ => return,
        };
        if event.is_entry {
            *note = begin(session, process, agent);
        } else {
            end(session, process, agent, *note, event, Work::Copy, counts);
        }
    }
}

fn use_device(session: &'static Session, process: Process, agent: u64) -> Option<(&'static Agent, Device)> {
    let agent = session.agents.find(agent)?;
    let device = agent.device(process)?;
    if device.mark_used() {
        poll::start(session);
    }
    Some((agent, device))
}

/// Gives the command's note: its generation plus one, with its [`Tag`] from bit 8 up, or 0 if it is not followed.
fn begin(session: &'static Session, process: Process, agent: u64) -> u64 {
    let Some((agent, device)) = use_device(session, process, agent) else {
        process.header().tally(Tally::DroppedRecords).add(1);
        return 0;
    };
    device.entry.submitted.add(1);
    (agent.flight.begin().0 as u64 + 1) | u64::from(Tag::now(process).0) << 8
}

/// # Safety
/// The event has times, and bytes too if there are `counts` for them.
unsafe fn end(
    session: &Session,
    process: Process,
    agent: u64,
    note: u64,
    event: Event,
    work: Work,
    counts: &[Bytes],
) {
    let Some(agent) = session.agents.find(agent).filter(|_| note != 0) else { return };
    let Some(device) = agent.entered(process) else { return };
    let counter = device.counter(Tag(u16::try_from(note >> 8).unwrap_or(0)));
    // SAFETY: the caller's promise.
    let [start, end] = unsafe {
        for &count in counts {
            counter.add_bytes(count, field(event.payload, api::COPY_BYTES));
        }
        [api::START, api::END].map(|at| field::<u64>(event.payload, at))
    };
    let offset = session.offset.load(Relaxed);
    let times = (start != 0 && end != 0).then(|| (start.wrapping_add(offset), end.wrapping_add(offset)));
    if matches!(work, Work::Kernel | Work::Collective) {
        // SAFETY: such work comes from a dispatch.
        let id = unsafe { field(event.payload, api::DISPATCH_KERNEL) };
        counter.record_kernel(symbols::kernel(process, id), times);
    }
    counter.record(work, times);
    device.entry.completed.add(1);
    agent.flight.end(Generation(usize::from(note & 0xff == 2)));
}
