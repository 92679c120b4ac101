//! Offers the segment to each daemon, without waiting for an answer.

use core::ffi::CStr;

use gputally_abi::layout::MAGIC;
use gputally_abi::sockets::{MAX_LEASE_SECONDS, USER_QUEUES_SUFFIX, queue_of};

use crate::clock::Clock;
use crate::os::file::{self, CLOSE_ON_EXEC, CURRENT_DIRECTORY, Descriptor};
use crate::os::seccomp;
use crate::os::syscall::{self, Errno, Limit, call, input, output};
use crate::settings;
use crate::text::{self, Message};

/// Descriptors that a stopped daemon has not taken count against the user's limit on open files,
/// and past it the job's own descriptor passing fails. Each socket can hold 129, so one is sent
/// only while that stays under half of the limit. The daemon can still find it through `/proc`.
const LIMIT_FOR_EACH_SOCKET: usize = 2 * 129;

const UNIX: u16 = 1;
const INTERRUPTED: Errno = Errno(4);
const QUEUE_IS_FULL: Errno = Errno(11);
const TOO_MANY_IN_FLIGHT: Errno = Errno(109);
const SECOND: u64 = 1_000_000_000;

#[repr(C)]
struct Address {
    family: u16,
    path: [u8; 108],
}

/// A `struct cmsghdr` with one descriptor.
#[repr(C)]
struct Rights {
    length: usize,
    level: u32,
    kind: u32,
    descriptor: u32,
    padding: u32,
}

pub fn offer(segment: &Descriptor) {
    if seccomp::has_own_filter() {
        return settings::debug("not using sockets, which the process's own seccomp filter may forbid");
    }
    let (mut allowance, user) = (syscall::limit(Limit::OpenFiles) / LIMIT_FOR_EACH_SOCKET, user());
    settings::sockets(|path| {
        let message = Message::new().and(path);
        match connect_as(user, path).and_then(|socket| send(&socket, (allowance > 0).then_some(segment))) {
            Ok(()) => {
                allowance = allowance.saturating_sub(1);
                settings::debug(message.and(": segment offered"));
            }
            Err(Errno(code)) => {
                settings::debug(message.and(": no daemon took the segment, errno ").and_number(code as u64))
            }
        }
    });
}

/// The user as the node knows them. In a rootless container every user is root.
fn user() -> u64 {
    let (user, mut buffer) = (syscall::user_id(), [0; 64]);
    if user != 0 {
        return user.into();
    }
    let map = file::read(c"/proc/self/uid_map", &mut buffer);
    map.split(u8::is_ascii_whitespace).filter_map(text::number).nth(1).unwrap_or(0)
}

/// Connects to the user's own queue, or to the shared socket of a daemon that has no such queues.
fn connect_as(user: u64, path: &[u8]) -> Result<Descriptor, Errno> {
    const STREAM_NONBLOCKING: usize = 0o4001;
    // SAFETY: the call only opens a descriptor.
    let opened = unsafe { call(syscall::SOCKET, [UNIX.into(), STREAM_NONBLOCKING | CLOSE_ON_EXEC]) };
    let socket = Descriptor::adopt(opened, 3)?;
    let shared = Message::new().and(path);
    let own = Message::new().and(path).and(USER_QUEUES_SUFFIX).and("/").and_number(queue_of(user));
    match connect(&socket, own.as_ref()) {
        Err(error) if error != QUEUE_IS_FULL => match connect(&socket, path) {
            Err(QUEUE_IS_FULL) => connect_during_lease(&socket, &shared),
            outcome => outcome,
        },
        outcome => outcome,
    }?;
    Ok(socket)
}

fn connect(socket: &Descriptor, path: &[u8]) -> Result<(), Errno> {
    const NAME_TOO_LONG: Errno = Errno(36);
    let mut address = Address { family: UNIX, path: [0; 108] };
    if path.len() >= address.path.len() {
        return Err(NAME_TOO_LONG);
    }
    address.path.iter_mut().zip(path).for_each(|(place, &byte)| *place = byte);
    // SAFETY: the socket is ours, and the address is laid out as the kernel expects.
    unsafe { call(syscall::CONNECT, [socket.number(), input(&address), size_of::<Address>()]) }.map(drop)
}

/// Waits for room in the queue, for as long as the daemon holds [a lease](gputally_abi::sockets).
fn connect_during_lease(socket: &Descriptor, path: &Message) -> Result<(), Errno> {
    const SET_STATUS_FLAGS: usize = 4;
    const SOCKET_LEVEL: usize = 1;
    const SEND_TIMEOUT: usize = 21;
    socket.control(SET_STATUS_FLAGS, 0)?;
    while let Some(left) = lease_left(path.as_c_str()) {
        // A `struct timeval`, in which zero would mean no limit.
        let timeout = [left / SECOND, (left % SECOND / 1000).max(1)];
        let option = [socket.number(), SOCKET_LEVEL, SEND_TIMEOUT, input(&timeout), size_of_val(&timeout)];
        // SAFETY: the socket is ours, and the value has that size.
        unsafe { call(syscall::SETSOCKOPT, option) }?;
        match connect(socket, path.as_ref()) {
            Err(QUEUE_IS_FULL | INTERRUPTED) => {}
            outcome => return outcome,
        }
    }
    Err(QUEUE_IS_FULL)
}

/// The nanoseconds until the socket's modification time, if that is in the near future.
fn lease_left(path: &CStr) -> Option<u64> {
    const REAL_TIME: u8 = 0;
    let mut stat = [0_u64; 18];
    // SAFETY: the path is a C string, and the buffer holds a `struct stat` of either architecture.
    unsafe { call(syscall::FSTATAT, [CURRENT_DIRECTORY, input(path), output(&mut stat)]) }.ok()?;
    let modified = stat[11].wrapping_mul(SECOND).wrapping_add(stat[12]);
    modified.checked_sub(Clock::SystemCall.read(REAL_TIME)).filter(|&left| left <= MAX_LEASE_SECONDS * SECOND)
}

fn send(socket: &Descriptor, segment: Option<&Descriptor>) -> Result<(), Errno> {
    const NO_SIGNAL_NO_WAIT: usize = 0x4040;

    let descriptor = segment.and_then(|segment| u32::try_from(segment.number()).ok());
    let rights =
        descriptor.map(|descriptor| Rights { length: 20, level: 1, kind: 1, descriptor, padding: 0 });
    let [control, control_size] =
        rights.as_ref().map_or([0, 0], |rights| [input(rights), size_of::<Rights>()]);
    let data = [input(&MAGIC), size_of_val(&MAGIC)];
    // A `struct msghdr`.
    let message = [0, 0, input(&data), 1, control, control_size, 0];

    // SAFETY: the socket is ours, and the structures are laid out as the kernel expects.
    match unsafe { call(syscall::SENDMSG, [socket.number(), input(&message), NO_SIGNAL_NO_WAIT]) } {
        Err(TOO_MANY_IN_FLIGHT) if segment.is_some() => send(socket, None),
        outcome => outcome.map(drop),
    }
}
