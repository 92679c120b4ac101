//! Bad segments and bad clients, each against a daemon that is also measuring a real process.

use std::fs::File;
use std::io::IoSlice;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use gputally_abi::codes::{ClockKind, Level, Work, device_flag};
use gputally_abi::layout::{
    DEVICES, Device, Extent, Fixed, Header, Interval, MAGIC, MAX_SIZE, MIN_RECORDS, Part, RING_OFFSET,
    Record, VERSION, segment_size,
};
use libtest_mimic::Trial;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::lifetimes::{has_ended, reach, steps};
use crate::limits::limit_descriptors;
use crate::support::{Daemon, Need, Running, Value, case, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(each_bad_segment_is_refused_alone),
        case!(another_users_segment_is_refused, Need::Root),
        case!(silent_and_babbling_clients_hold_up_nobody_and_flood_no_log),
        case!(a_descriptor_whose_close_blocks_holds_up_nobody),
        case!(a_descriptor_sent_out_of_band_holds_up_nobody, Need::Kernel(5, 15)),
        case!(descriptors_that_wait_to_be_closed_are_capped),
        case!(a_segment_that_is_overwritten_spoils_only_its_own_job, Need::Root),
    ]
}

pub const SIZE: usize = segment_size(MIN_RECORDS);

/// A memfd under a name that no daemon's sweep looks for.
pub fn memfd(size: usize, sealed: bool) -> File {
    let file = File::from(
        rustix::fs::memfd_create("forged", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap(),
    );
    file.set_len(size as u64).unwrap();
    if sealed {
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).unwrap();
    }
    file
}

pub fn put(file: &File, offset: usize, words: &[u64]) {
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    file.write_all_at(&bytes, offset as u64).unwrap();
}

pub fn extent(part: Part) -> usize {
    offset_of!(Header, parts) + part as usize * size_of::<Extent>()
}

/// Writes the header of a valid segment of the test's own process.
pub fn with_header(file: File) -> File {
    put(
        &file,
        0,
        &[MAGIC, VERSION, ClockKind::Monotonic as u64, Level::Full as u64, std::process::id().into()],
    );
    for part in Part::ALL {
        put(&file, extent(part), &part.shape(MIN_RECORDS).map(|value| value as u64));
    }
    file
}

fn with_word(offset: usize, word: u64) -> File {
    let file = with_header(memfd(SIZE, true));
    put(&file, offset, &[word]);
    file
}

fn connect(daemon: &Daemon) -> UnixStream {
    UnixStream::connect(daemon.dir().join("shim.sock")).unwrap()
}

fn send(stream: &UnixStream, message: &[u8], descriptors: &[BorrowedFd<'_>]) {
    send_with(stream, message, descriptors, SendFlags::empty());
}

pub fn send_with(stream: &UnixStream, message: &[u8], descriptors: &[BorrowedFd<'_>], flags: SendFlags) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    rustix::net::sendmsg(stream, &[IoSlice::new(message)], &mut control, flags).unwrap();
}

pub fn offer(daemon: &Daemon, file: impl AsFd) {
    send(&connect(daemon), &MAGIC.to_ne_bytes(), &[file.as_fd()]);
}

/// What the daemon has logged of the test's own process.
fn complaints(daemon: &Daemon) -> Vec<String> {
    let own = format!("from process {} ", std::process::id());
    daemon.log().lines().filter(|line| line.contains(&own)).map(str::to_owned).collect()
}

#[track_caller]
fn expect_refusal(daemon: &Daemon, reason: &str, offend: impl FnOnce()) {
    let before = complaints(daemon).len();
    offend();
    let line = wait_for(reason, || complaints(daemon).into_iter().nth(before));
    assert!(line.contains(reason), "{line:?} does not say {reason:?}");
}

/// A real process, which is halfway through its calls.
struct Bystander(Running);

impl Bystander {
    fn start(daemon: &Daemon) -> Self {
        let mut process = Running::start(&mut steps(daemon, "session init barrier recv barrier finalize"));
        reach(&mut process, "barrier");
        Self(process)
    }

    /// Lets it finish, and checks its figures.
    fn check(mut self, daemon: &Daemon) -> Value {
        assert!(self.0.wait().success());
        let seen = daemon.process_when(self.0.pid(), has_ended);
        assert_eq!(
            (&seen["state"], number(&seen["host"]["mpiCalls"])),
            (&"PROCESS_STATE_EXITED".into(), 3.0)
        );
        seen
    }
}

fn each_bad_segment_is_refused_alone() {
    let daemon = Daemon::start();
    let bystander = Bystander::start(&daemon);
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", bystander.0.pid())).unwrap().flatten();
    let is_segment =
        |path: &_| std::fs::read_link(path).is_ok_and(|link| link.to_string_lossy().contains("memfd"));
    let bystanders_own = File::open(descriptors.map(|entry| entry.path()).find(is_segment).unwrap()).unwrap();
    let belongs = format!("belongs to process {}", bystander.0.pid());

    let bad = [
        ("truncated: 0 bytes", memfd(0, true)),
        ("truncated: 4096 bytes", with_header(memfd(4096, true))),
        ("not sealed", with_header(memfd(SIZE, false))),
        ("oversized", with_header(memfd(MAX_SIZE + 1, true))),
        ("oversized", with_header(memfd(1 << 50, true))),
        ("a bad size", with_header(memfd(SIZE + 8, true))),
        ("blank", memfd(SIZE, true)),
        ("magic number", with_word(offset_of!(Header, magic), 0xdead_beef)),
        ("upgrade the daemon", with_word(offset_of!(Header, version), VERSION + 1)),
        ("a bad clock", with_word(offset_of!(Header, clock), 77)),
        ("a bad table of parts", with_word(extent(Part::Slots), u64::MAX)),
        ("not a memfd", File::open("/dev/null").unwrap()),
        ("not a memfd", File::from(std::os::fd::OwnedFd::from(std::io::pipe().unwrap().0))),
        ("belongs to process", with_word(offset_of!(Header, start_time), u64::MAX)),
        (&belongs, bystanders_own),
    ];
    for (reason, file) in &bad {
        expect_refusal(&daemon, reason, || offer(&daemon, file));
    }
    // The same file again is not logged again, so the next line is the next fault's.
    offer(&daemon, &bad[0].1);
    expect_refusal(&daemon, "more than one descriptor", || {
        send(&connect(&daemon), &MAGIC.to_ne_bytes(), &[bad[0].1.as_fd(); 3]);
    });
    bystander.check(&daemon);
    let listed = daemon.query(&["ps", "--all"]);
    assert!(items(&listed["processes"]).iter().all(|process| process["pid"] != std::process::id()));

    offer(&daemon, with_header(memfd(SIZE, true)));
    let accepted = daemon.process_when(std::process::id(), |_| true);
    let job = daemon.query(&["report", accepted["jobId"].as_str().unwrap()]);
    assert!(
        items(&job["unseen"]).iter().any(|unseen| unseen["kind"] == "UNSEEN_KIND_REFUSED_SEGMENTS"),
        "{job}"
    );
}

fn another_users_segment_is_refused() {
    let daemon = Daemon::start();
    let file = with_header(memfd(SIZE, true));
    std::os::unix::fs::fchown(&file, Some(65534), None).unwrap();
    expect_refusal(&daemon, "belongs to user 65534", || offer(&daemon, &file));
}

fn silent_and_babbling_clients_hold_up_nobody_and_flood_no_log() {
    let daemon = Daemon::start();
    let slow = connect(&daemon);
    Bystander::start(&daemon).check(&daemon);
    send(&slow, &MAGIC.to_ne_bytes(), &[with_header(memfd(SIZE, true)).as_fd()]);
    daemon.process_when(std::process::id(), |_| true);

    expect_refusal(&daemon, "not a registration", || send(&connect(&daemon), b"GET / HTTP/1.1\r\n\r\n", &[]));
    let _silent: Vec<_> = (0..300).map(|_| connect(&daemon)).collect();
    wait_for("the log to fall silent", || daemon.log().contains("counted but not logged").then_some(()));
    Bystander::start(&daemon).check(&daemon);
    assert!(daemon.log().contains("too many silent connections"));
    assert!(complaints(&daemon).len() <= 40, "{}", daemon.log());
}

/// The last close of a lingering socket waits until its peer has taken the unsent data.
/// That peer comes with the socket, and dropping it lets the close end.
pub fn lingering_socket() -> (std::net::TcpStream, std::net::TcpListener) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let lingering = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    lingering.set_nonblocking(true).unwrap();
    while rustix::io::write(&lingering, &[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&lingering, Some(std::time::Duration::from_secs(600))).unwrap();
    (lingering, listener)
}

/// Gives the peer of the [`lingering_socket`] that the daemon is closing.
fn block_a_close(daemon: &Daemon) -> std::net::TcpListener {
    let (lingering, listener) = lingering_socket();
    // In flight inside another socket, so that the daemon's close is the last one.
    let (near, far) = UnixStream::pair().unwrap();
    send(&near, b"x", &[lingering.as_fd()]);
    drop(lingering);
    daemon.pause();
    offer(daemon, far);
    expect_refusal(daemon, "not a memfd", || daemon.process.signal(rustix::process::Signal::CONT));
    listener
}

fn descriptors_that_wait_to_be_closed_are_capped() {
    let daemon = Daemon::start();
    limit_descriptors(&daemon, 400);
    let peer = block_a_close(&daemon);
    let stray = File::open("/dev/null").unwrap();
    // A quarter of the limit, and then some that stay in the socket's backlog.
    (0..160).for_each(|_| offer(&daemon, &stray));
    wait_for("the pause", || daemon.log().contains("whose close blocks").then_some(()));
    let swept = Running::start(&mut steps(&daemon, "barrier recv"));
    daemon.process_when(swept.pid(), |_| true);
    let open = std::fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().flatten();
    let strays =
        open.filter(|entry| entry.path().read_link().is_ok_and(|link| link.as_os_str() == "/dev/null"));
    // A client that was accepted before the pause may still speak.
    let strays = strays.count();
    assert!((100..110).contains(&strays), "{strays}");

    drop(peer);
    let mut brief = Running::start(&mut steps(&daemon, "barrier"));
    assert!(brief.wait().success());
    daemon.process_when(brief.pid(), has_ended);
}

fn a_descriptor_whose_close_blocks_holds_up_nobody() {
    let daemon = Daemon::start();
    let _peer = block_a_close(&daemon);
    expect_refusal(&daemon, "not sealed", || offer(&daemon, memfd(SIZE, false)));
    Bystander::start(&daemon).check(&daemon);
}

fn a_descriptor_sent_out_of_band_holds_up_nobody() {
    let daemon = Daemon::start();
    let (lingering, _peer) = lingering_socket();
    // The daemon's close must be the last one.
    daemon.pause();
    send_with(&connect(&daemon), b"x", &[lingering.as_fd()], SendFlags::OOB);
    drop(lingering);
    expect_refusal(&daemon, "not a registration", || daemon.process.signal(rustix::process::Signal::CONT));
    Bystander::start(&daemon).check(&daemon);
}

fn a_segment_that_is_overwritten_spoils_only_its_own_job() {
    let daemon = Daemon::start();
    let bystander = Bystander::start(&daemon);
    let mut seed = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        // Small numbers are valid codes, and large ones overflow sums.
        [seed >> 32 & 3, seed >> 32 & 0xf, u64::MAX, u64::MAX - 1, seed >> 20, seed, 0, 1]
            [(seed >> 61) as usize]
    };
    let files = [(); 3].map(|()| with_header(memfd(SIZE, true)));
    let own = std::process::id();
    for (round, file) in (1..=12).zip(files.iter().flat_map(|file| [file; 4])) {
        if round % 4 == 1 {
            offer(&daemon, file);
            wait_for("the segment", || {
                let listed = daemon.query(&["ps", "--all"]);
                (items(&listed["processes"]).iter().filter(|found| found["pid"] == own).count()
                    > usize::try_from(round / 4).unwrap())
                .then_some(())
            });
        }
        let mut words: Vec<_> = (0..SIZE / 8).map(|_| random()).collect();
        // The process keeps running: without the flag, the missing lock is no sign of an `exec`.
        words[offset_of!(Header, flags) / 8] &= !1;
        for device in 0..DEVICES {
            let flags = (offset_of!(Fixed, devices) + device * size_of::<Device>()) / 8;
            words[flags] |= device_flag::READY | device_flag::USED | device_flag::TRACED;
        }
        let first = round * MIN_RECORDS as u64;
        for (number, record) in (first..).zip(words[RING_OFFSET / 8..].chunks_mut(size_of::<Record>() / 8)) {
            let work = Work::ALL[usize::try_from(number % 4).unwrap()];
            let device = u16::try_from(number % 200).unwrap();
            record.copy_from_slice(
                &Interval { device, work, regions: 0, start: random(), end: random() }.encode(number),
            );
        }
        let claimed = |part| (extent(part) + offset_of!(Extent, claimed)) / 8;
        words[claimed(Part::Ring)] = if round % 4 == 0 { u64::MAX } else { first + MIN_RECORDS as u64 };
        (words[claimed(Part::Slots)], words[claimed(Part::Devices)]) = (u64::MAX, u64::MAX);
        put(file, 0, &words);

        let age = |process: &Value| process["threads"][0].get("stateSeconds").map_or(0.0, number);
        let before = age(&daemon.process_when(bystander.0.pid(), |_| true));
        daemon.process_when(bystander.0.pid(), |process| age(process) > before + 0.2);
    }
    let scribbler = daemon.process_when(own, |_| true);
    assert!(!items(&daemon.query(&["report", scribbler["jobId"].as_str().unwrap()])["devices"]).is_empty());

    let process = bystander.check(&daemon);
    let job = daemon.query(&["report", process["jobId"].as_str().unwrap()]);
    assert_eq!(
        (&job["host"], items(&job["devices"]), items(&job["unseen"])),
        (&process["host"], &[][..], &[][..])
    );
    assert!(!daemon.log().contains("panicked"), "{}", daemon.log());
}
