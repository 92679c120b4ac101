//! A process that writes a segment as a busy rank's shim would, at a small part of a real rank's cost.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gputally_abi::clock::cycles;
use gputally_abi::codes::{
    ClockKind, Level, Moment, Role, Runtime, State, Status, Work, device_flag, process_flag,
};
use gputally_abi::layout::{
    self, Activity, Fixed, Interval, MAGIC, MAX_RECORDS, Part, RING_OFFSET, Record, segment_size,
};
use rustix::fs::{FlockOperation, MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

const THREADS: usize = 8;
/// Each thread changes its state this often, so that the daemon never finds one as it was.
const STEP: Duration = Duration::from_millis(100);
const SECOND: u64 = 1_000_000_000;

fn monotonic() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec.cast_unsigned() * SECOND + now.tv_nsec.cast_unsigned()
}

/// Uses one of the fake NVML's GPUs, and reports `rate` kernels on it all at once each second. With none, it hangs in MPI.
pub fn run(rank: u64, gpu: u64, rate: u64) -> ! {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
    let file = File::from(rustix::fs::memfd_create(layout::NAME, MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(segment_size(MAX_RECORDS) as u64).unwrap();
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).unwrap();
    rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).unwrap();
    // SAFETY: only this process writes the file, and any bytes are a valid segment.
    let (fixed, ring) = unsafe {
        let start = Box::leak(Box::new(memmap2::MmapMut::map_mut(&file).unwrap())).as_ptr();
        (
            &*start.cast::<Fixed>(),
            std::slice::from_raw_parts(start.add(RING_OFFSET).cast::<Record>(), MAX_RECORDS),
        )
    };
    describe(fixed, rank, gpu);
    for _ in 1..THREADS {
        std::thread::Builder::new().stack_size(64 << 10).spawn(|| std::thread::sleep(Duration::MAX)).unwrap();
    }
    offer(&file);

    let calls = [(State::Mpi, "MPI_Allreduce"), (State::GpuSync, "cudaStreamSynchronize")];
    let calls = calls.map(|(state, name)| Activity::new(state, fixed.intern(name.as_bytes())));
    let (device, mut reported) = (&fixed.devices[0], monotonic());
    for call in calls.iter().cycle() {
        fixed.slots[..THREADS].iter().for_each(|slot| slot.enter(*call, cycles()));
        std::thread::sleep(if rate == 0 { Duration::MAX } else { STEP });
        fixed.slots[..THREADS].iter().for_each(|slot| _ = slot.leave(cycles, true));
        if monotonic() >= reported + SECOND {
            let (pitch, claimed) = (SECOND / rate, fixed.header.claimed(Part::Ring));
            device.count(Work::Kernel).add(rate);
            for start in (0..rate).map(|kernel| reported + kernel * pitch) {
                Interval { device: 0, work: Work::Kernel, regions: 0, start, end: start + pitch / 2 }
                    .push(claimed, ring);
            }
            device.nanos(Work::Kernel).add(rate * (pitch / 2));
            reported += SECOND;
            device.complete_until.publish(reported);
        }
    }
    unreachable!("the calls come round for ever")
}

fn describe(fixed: &Fixed, rank: u64, gpu: u64) {
    let (header, pid) = (&fixed.header, std::process::id());
    header.describe(MAX_RECORDS, ClockKind::Cycles, Level::Full);
    header.pid.set(pid.into());
    header.rank.set(rank + 1);
    // The ranks on each GPU are a job.
    header.run.set(u64::from(std::os::unix::process::parent_id()) + gpu);
    header.flags.flag(process_flag::LOCKED);
    for moment in [Moment::FirstCall, Moment::InitCalled, Moment::SpanBegan] {
        header.moment(moment).set(cycles().0);
    }
    [Runtime::Mpi, Runtime::Cuda]
        .into_iter()
        .for_each(|runtime| header.adapter(runtime).report(Status::Active, b""));
    header.claim(Part::Slots, THREADS);
    (pid..)
        .zip(&fixed.slots[..THREADS])
        .for_each(|(thread, slot)| slot.occupy(thread, Role::Plain, cycles()));

    let device = &fixed.devices[header.claim(Part::Devices, 1)];
    let uuid = crate::fake_nvml::uuid(gpu.try_into().unwrap())[4..].replace('-', "");
    device.uuid.set(&u128::from_str_radix(&uuid, 16).unwrap().to_be_bytes());
    device.runtime.set(Runtime::Cuda as u64);
    device.complete_until.set(monotonic());
    device.flags.flag(device_flag::READY | device_flag::USED | device_flag::TRACED | device_flag::HAS_UUID);
    header.magic.publish(MAGIC);
}

fn offer(file: &File) {
    let stream = UnixStream::connect(std::env::var_os("GPUTALLY_SOCKETS").unwrap()).unwrap();
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(&stream, &[IoSlice::new(&MAGIC.to_ne_bytes())], &mut control, SendFlags::empty())
        .unwrap();
}
