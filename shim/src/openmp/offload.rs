//! Target regions and data operations, as host states and device activity.
//!
//! The callbacks bound what the host does. That is the device's work too only on a host device, so
//! any other device's commands are counted without times.

use core::ffi::{c_char, c_int, c_uint, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use gputally_abi::codes::{Bytes, Runtime, State, Status, Tally, Work, device_flag};
use gputally_abi::layout::{DEVICES, Part};

use super::{BEGIN, CallbackSetter, Data, END, unseen};
use crate::device::{Device, Identity};
use crate::os::libc;
use crate::process::Process;
use crate::regions::Tag;
use crate::text::contains;
use crate::thread::{CallId, Thread, lanes};

/// What `device_initialize` said of a device. The host's own number is never announced.
struct OffloadDevice {
    is_known: AtomicBool,
    kind: [AtomicU8; 48],
}

#[unsafe(link_section = ".bss.tables")]
static ANNOUNCED: [OffloadDevice; DEVICES] =
    [const { OffloadDevice { is_known: AtomicBool::new(false), kind: [const { AtomicU8::new(0) }; 48] } };
        DEVICES];
static HAS_DEVICES: AtomicBool = AtomicBool::new(false);
/// Whether the runtime makes the EMI callbacks, which have a beginning and an end.
static HAS_ENDS: AtomicBool = AtomicBool::new(false);
/// For the older callbacks: the low half of a recent target region's ID, and above it its device, all inverted.
#[unsafe(link_section = ".bss.tables")]
static TARGETS: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// Gives false if the runtime has neither set of target callbacks.
pub fn register(setter: CallbackSetter) -> bool {
    let emi = [(33, target_emi as *const c_void), (34, data_op_emi as _), (35, submit_emi as _)];
    let older = [(8, target as *const c_void), (9, data_op as _), (10, submit as _)];
    // SAFETY: each callback has its event's type, and null takes one back.
    let set = |(event, callback)| unsafe { setter.set(event, callback) };
    let has_ends = emi.into_iter().all(set);
    HAS_ENDS.store(has_ends, Relaxed);
    if !has_ends {
        for (event, _) in emi {
            set((event, ptr::null()));
        }
    }
    (has_ends || older.into_iter().all(set)) && set((12, device_initialize as _))
}

pub fn has_devices() -> bool {
    HAS_DEVICES.load(Relaxed)
}

unsafe extern "C" fn device_initialize(number: c_int, kind: *const c_char, _: usize, _: usize, _: usize) {
    let is_first = !HAS_DEVICES.swap(true, Relaxed);
    let Some(process) = Process::get() else { return };
    if is_first {
        unseen::review(process);
    }
    let Some(announced) = usize::try_from(number).ok().and_then(|number| ANNOUNCED.get(number)) else {
        process.header().tally(Tally::DroppedDevices).add(1);
        return;
    };
    // SAFETY: the runtime gives null or a C string.
    let kind = unsafe { libc::bytes(kind) };
    announced.kind.iter().zip(kind).for_each(|(place, &byte)| place.store(byte, Relaxed));
    announced.is_known.store(true, Release);
    // Before threads can race to add it, since the halves of a timed command must find the same entry.
    if is_timed(kind) {
        entry(process, number);
    }
}

fn announced(number: c_int) -> Option<&'static OffloadDevice> {
    ANNOUNCED.get(usize::try_from(number).ok()?).filter(|device| device.is_known.load(Acquire))
}

fn is_timed(kind: &[u8]) -> bool {
    kind.starts_with(b"generic-") && HAS_ENDS.load(Relaxed)
}

/// Whether the vendor's adapter sees this device's work, and with its true times.
fn is_traced_by_vendor(process: Process, kind: &[u8]) -> bool {
    let is = |names: [&[u8]; 2]| names.iter().any(|name| contains(kind, name));
    let runs = |runtime| {
        let status = Status::from_code(process.header().adapter(runtime).status.get());
        matches!(status, Some(Status::Active | Status::Partial))
    };
    is([b"sm_", b"NVIDIA"]) && runs(Runtime::Cuda) || is([b"gfx", b"AMD"]) && runs(Runtime::Hip)
}

/// The device's entry, unless another adapter counts its work.
fn entry(process: Process, number: c_int) -> Option<Device> {
    let padded = announced(number)?.kind.each_ref().map(|byte| byte.load(Relaxed));
    let (name, ordinal) = (padded.split(|&byte| byte == 0).next()?, number.cast_unsigned());
    if is_traced_by_vendor(process, name) {
        return None;
    }
    Device::find(process, Runtime::OpenMp, ordinal).or_else(|| {
        if process.header().used(Part::Devices) == DEVICES {
            process.header().tally(Tally::DroppedDevices).raise(1);
            return None;
        }
        let flags = match (process.traces(Runtime::OpenMp), is_timed(name)) {
            (false, _) => 0,
            (true, false) => device_flag::TRACED,
            (true, true) => device_flag::TRACED | device_flag::PAIRS_WORK,
        };
        let (runtime, namesakes) = (Runtime::OpenMp, ordinal);
        Device::add(
            process,
            &Identity { runtime, ordinal, uuid: None, pci: None, vendor: 0, name, namesakes },
            flags,
        )
    })
}

/// Marks a device as used, and gives it if its work is to be counted here.
fn used(number: c_int) -> Option<(Process, Device)> {
    let process = Process::get()?;
    let device = entry(process, number)?;
    device.mark_used();
    process.traces(Runtime::OpenMp).then_some((process, device))
}

/// One end of a command, or both. `started` is the runtime's word for it, which keeps its regions
/// and the low bits of its start: enough for a command of several weeks.
fn command(endpoint: c_int, started: Data, number: c_int, work: Work, moved: &[Bytes], bytes: usize) {
    let Some((process, device)) = used(number) else { return };
    let entry = device.entry;
    let is_timed = entry.flags.get() & device_flag::PAIRS_WORK != 0;
    let now = || (is_timed && lanes::can_read_clock(process)).then(|| process.clock().nanos());
    if endpoint != END {
        device.submit(now().unwrap_or(0));
    }
    if endpoint == BEGIN {
        let note = now().unwrap_or(0) << Tag::BITS | u64::from(Tag::now(process).0);
        started.inspect(|word| word.store(note, Relaxed));
        return;
    }
    let note = started.filter(|_| endpoint == END).map(|word| word.load(Relaxed));
    let tag =
        note.map_or_else(|| Tag::now(process), |note| Tag((note % (1 << Tag::BITS)).try_into().unwrap_or(0)));
    let counter = device.counter(tag);
    moved.iter().for_each(|&kind| counter.add_bytes(kind, bytes as u64));
    let times =
        note.map(|note| note >> Tag::BITS).filter(|&start| start != 0).zip(now()).map(|(start, end)| {
            let length = end.wrapping_sub(start) & u64::MAX >> Tag::BITS;
            (end.wrapping_sub(length), end)
        });
    counter.record(work, times);
    entry.completed.add(1);
}

/// One end of a host call, or both. The calls are numbered by their place in `CALLS`.
fn call(endpoint: c_int, number: usize) {
    const CALLS: [(State, &str); 7] = [
        (State::GpuLaunch, "omp target"),
        (State::GpuCopy, "omp target enter data"),
        (State::GpuCopy, "omp target exit data"),
        (State::GpuCopy, "omp target update"),
        (State::GpuMemory, "omp_target_alloc"),
        (State::GpuCopy, "omp_target_memcpy"),
        (State::GpuMemory, "omp_target_free"),
    ];
    let (Some(&described), Some(thread)) = (CALLS.get(number), Thread::current()) else { return };
    if endpoint != END {
        thread.enter(CallId::new(Runtime::OpenMp, number), || described);
    }
    if endpoint != BEGIN {
        thread.leave(true);
    }
}

fn construct(kind: c_int, endpoint: c_int) {
    const NOWAIT: c_int = 8;
    if let kind @ 1..=4 = kind & !NOWAIT {
        call(endpoint, kind.cast_unsigned() as usize - 1);
    }
}

/// The two ends decide a transfer's direction, whatever its type says.
fn operation(endpoint: c_int, started: Data, kind: c_int, source: c_int, destination: c_int, bytes: usize) {
    const ASYNCHRONOUS: c_int = 16;
    match kind & !ASYNCHRONOUS {
        1 => {
            call(endpoint, 4);
            used(destination);
        }
        2 | 3 => {
            call(endpoint, 5);
            let (device, moved): (_, &[_]) = match (announced(source), announced(destination)) {
                (None, _) => (destination, &[Bytes::HostToDevice]),
                (Some(_), None) => (source, &[Bytes::DeviceToHost]),
                _ if source == destination => (source, &[Bytes::DeviceToDevice]),
                _ => (source, &[Bytes::DeviceToDevice, Bytes::PeerToPeer]),
            };
            // The end of an asynchronous operation's callback is not the end of its work.
            command(endpoint, started.filter(|_| kind & ASYNCHRONOUS == 0), device, Work::Copy, moved, bytes);
        }
        4 => call(endpoint, 6),
        _ => {}
    }
}

extern "C" fn target_emi(
    kind: c_int,
    endpoint: c_int,
    device: c_int,
    _: Data,
    _: Data,
    target: Data,
    _: usize,
) {
    if endpoint != END {
        target.inspect(|word| word.store(u64::from(device.cast_unsigned()) + 1, Relaxed));
    }
    construct(kind, endpoint);
}

extern "C" fn data_op_emi(
    endpoint: c_int,
    _task: Data,
    _target: Data,
    started: Data,
    kind: c_int,
    _: usize,
    source: c_int,
    _: usize,
    destination: c_int,
    bytes: usize,
    _caller: usize,
) {
    operation(endpoint, started, kind, source, destination, bytes);
}

extern "C" fn submit_emi(endpoint: c_int, target: Data, started: Data, _teams: c_uint) {
    if let Some(device) = target.and_then(|word| word.load(Relaxed).checked_sub(1)?.try_into().ok()) {
        command(endpoint, started, device, Work::Kernel, &[], 0);
    }
}

/// The older callbacks' operations have no ends.
const AT_ONCE: c_int = 3;
const LOW_HALF: u64 = u32::MAX as u64;

fn recent(id: u64) -> Option<&'static AtomicU64> {
    TARGETS.get(usize::try_from(id % TARGETS.len() as u64).ok()?)
}

extern "C" fn target(kind: c_int, endpoint: c_int, device: c_int, _task: Data, id: u64, _caller: usize) {
    if endpoint != END {
        recent(id)
            .inspect(|word| word.store(!(u64::from(device.cast_unsigned()) << 32 | id & LOW_HALF), Relaxed));
    }
    construct(kind, endpoint);
}

extern "C" fn data_op(
    _target: u64,
    _id: u64,
    kind: c_int,
    _: usize,
    source: c_int,
    _: usize,
    destination: c_int,
    bytes: usize,
    _caller: usize,
) {
    operation(AT_ONCE, None, kind, source, destination, bytes);
}

extern "C" fn submit(target: u64, _id: u64, _teams: c_uint) {
    match recent(target).map(|word| !word.load(Relaxed)).filter(|word| word & LOW_HALF == target & LOW_HALF) {
        Some(word) => command(AT_ONCE, None, (word >> 32).try_into().unwrap_or(-1), Work::Kernel, &[], 0),
        None => drop(Process::existing().map(|process| process.header().tally(Tally::DroppedRecords).add(1))),
    }
}
