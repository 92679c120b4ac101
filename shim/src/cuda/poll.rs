//! What the worker thread does each time it wakes: it names the devices, flushes CUPTI, and says how far the intervals are complete.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gputally_abi::clock::Ticks;
use gputally_abi::codes::{Runtime, State, Status, Tally, device_flag};
use gputally_abi::layout::Part;

use super::records::Reader;
use super::{Session, api};
use crate::device::{Device, Identity, NVIDIA, Pci};
use crate::process::Process;
use crate::settings;
use crate::text::Message;

/// Allows for the error in CUPTI's conversion of device time.
const SLACK_NANOS: u64 = 1_000_000;

pub extern "C" fn run(session: &'static Session) -> *mut c_void {
    let Some(process) = Process::existing() else { return ptr::null_mut() };
    let mut reader = Reader::new(session, process);
    let mut devices = 0;
    let origin = (process.clock().ticks(), process.clock().nanos());
    session.worker.run(|is_last| {
        if devices == 0 && session.driver_is_ready.load(Acquire) {
            devices = identify(session, process);
        }
        let floor = floor(process, origin);
        session.buffers.floor.store(floor, Release);
        let complete = (devices > 0 && process.traces(Runtime::Cuda) && !session.has_failed.load(Acquire))
            .then(|| flush(session, process, &mut reader, floor, is_last));
        for (ordinal, used) in (0..devices).zip(&session.used) {
            let Some(device) = Device::find(process, Runtime::Cuda, ordinal) else { continue };
            if used.load(Relaxed) {
                device.entry.flags.flag(device_flag::USED);
            }
            device.entry.complete_until.raise(complete.unwrap_or(0));
        }
    });
    ptr::null_mut()
}

/// Enters every visible device, and gives their number: 0 while the driver is still starting.
fn identify(session: &Session, process: Process) -> u32 {
    let driver = &session.driver;
    let mut count = 0;
    // SAFETY: each call writes no more than the place that it is given, here and below.
    if unsafe { (driver.device_count)(&mut count) } != api::SUCCESS || count == 0 {
        return 0;
    }
    let mut flags =
        if process.traces(Runtime::Cuda) { device_flag::TRACED | device_flag::SPLITS_BYTES } else { 0 };
    if process.traces(Runtime::Cuda)
        && settings::is_on(c"GPUTALLY_CUDA_MIGRATIONS")
        && !session.is_over.load(Acquire)
        && count_migrations(session, process)
    {
        flags |= device_flag::COUNTS_MIGRATIONS;
    }
    for ordinal in 0..count {
        let (mut handle, mut uuid, mut name) = (0, [0; 16], [0; 128]);
        // SAFETY: as above. The second version of the UUID call names a MIG instance, not its parent.
        let pci = unsafe {
            if (driver.device)(&mut handle, ordinal) != api::SUCCESS {
                continue;
            }
            (driver.uuid)(&mut uuid, handle);
            (driver.name)(name.as_mut_ptr(), 128, handle);
            [api::PCI_DOMAIN, api::PCI_BUS, api::PCI_DEVICE].map(|attribute| {
                let mut value = 0;
                ((driver.attribute)(&mut value, attribute, handle) == api::SUCCESS).then_some(value)
            })
        };
        let pci = match pci {
            [Some(domain), Some(bus), Some(device)] => Some(Pci { domain, bus, device, function: 0 }),
            _ => None,
        };
        let identity = Identity {
            runtime: Runtime::Cuda,
            ordinal,
            uuid: Some(uuid),
            pci,
            vendor: NVIDIA,
            name: &name,
            namesakes: 0,
        };
        Device::add(process, &identity, flags);
    }
    count
}

fn count_migrations(session: &Session, process: Process) -> bool {
    let mut counters = [api::TO_DEVICE, api::TO_HOST].map(|kind| {
        let mut counter = [0; api::COUNTER_WORDS];
        (counter[api::COUNTER_SCOPE], counter[api::COUNTER_KIND]) = (api::ALL_DEVICES, kind);
        counter[api::COUNTER_ENABLE] = 1;
        counter
    });
    // SAFETY: two configurations, now that the driver is initialised.
    let code = unsafe {
        match (session.cupti.configure_migrations)(counters.as_mut_ptr(), 2) {
            api::SUCCESS => (session.cupti.enable)(api::MIGRATION),
            code => code,
        }
    };
    if code != api::SUCCESS {
        let reason = Message::new().and("unified-memory migrations are not counted: CUPTI error ");
        process.report(Runtime::Cuda, Status::Partial, reason.and_number(code.into()));
    }
    code == api::SUCCESS
}

/// Now, or the start of the oldest copy call in progress: CUPTI writes the record of a synchronous
/// copy only when the copy has ended. `origin` is an earlier time in both ticks and nanoseconds.
fn floor(process: Process, origin: (Ticks, u64)) -> u64 {
    let (ticks, nanos) = (process.clock().ticks(), process.clock().nanos());
    let slots = process.segment.slots.iter().take(process.header().used(Part::Slots));
    let copies =
        slots.filter_map(|slot| slot.copy().current).filter(|(open, _)| open.state() == Some(State::GpuCopy));
    let age = copies.map(|(_, since)| ticks.0.saturating_sub(since.0)).max().unwrap_or(0);
    let scaled = u128::from(age) * u128::from(nanos.saturating_sub(origin.1));
    let age = scaled.checked_div(ticks.0.saturating_sub(origin.0.0).into()).unwrap_or(0);
    nanos.saturating_sub(u64::try_from(age).unwrap_or(u64::MAX))
}

/// Publishes what CUPTI has finished. Gives the time before which no further interval will start, or 0.
fn flush(session: &Session, process: Process, reader: &mut Reader, floor: u64, is_last: bool) -> u64 {
    let mut dropped = 0;
    // SAFETY: the buffers' callbacks are in place, and this is no callback's thread.
    let flushed = unsafe {
        // A forced flush gives unfinished records too, whose times are then lost.
        let code = (session.cupti.flush)(if is_last { api::FORCED } else { 0 });
        (session.cupti.dropped)(0, 0, &mut dropped);
        code == api::SUCCESS
    };
    process.header().tally(Tally::DroppedRecords).add(dropped as u64);

    let returned = reader.read_returned();
    if returned.records > 0 || returned.oldest_held.is_some() {
        session.expects_records.store(false, Relaxed);
    }
    // Launches that leave no trace mean that some other tool is getting the records.
    let may_lack_records = session.expects_records.load(Relaxed) || session.has_device_graphs.load(Acquire);
    if !flushed || may_lack_records || is_last && returned.unfinished > 0 {
        return 0;
    }
    session.ended_whole.store(is_last && returned.oldest_held.is_none(), Release);
    returned.oldest_held.unwrap_or(floor).min(floor).saturating_sub(SLACK_NANOS)
}

/// Exit handlers and destructors that run after the last flush may still launch kernels. This runs
/// after the program's own, and only then calls the rest of the process's life idle.
#[used]
#[unsafe(link_section = ".fini_array")]
static AFTER_HANDLERS: extern "C" fn() = {
    extern "C" fn complete() {
        let Some((session, process)) = Session::current() else { return };
        if session.ended_whole.load(Acquire)
            && !session.is_over.load(Acquire)
            && !session.expects_records.load(Relaxed)
        {
            let devices = (0..u32::MAX)
                .take(session.used.len())
                .filter_map(|ordinal| Device::find(process, Runtime::Cuda, ordinal));
            devices.for_each(|device| device.entry.complete_until.raise(u64::MAX));
        }
    }
    complete
};
