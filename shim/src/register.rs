//! Offers the segment to each daemon, without blocking and without waiting for an answer.

use gputally_abi::layout::MAGIC;

use crate::os::file::{CLOSE_ON_EXEC, Descriptor};
use crate::os::syscall::{self, Errno, Limit, call, input};
use crate::settings;
use crate::text::Message;

/// Descriptors that a stopped daemon has not taken count against the user's limit on open files,
/// and past it the job's own descriptor passing fails. Each socket can hold 129, so one is sent
/// only while that stays under half of the limit. The daemon can still find it through `/proc`.
const LIMIT_FOR_EACH_SOCKET: usize = 2 * 129;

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
    let mut allowance = syscall::limit(Limit::OpenFiles) / LIMIT_FOR_EACH_SOCKET;
    settings::sockets(|path| {
        let message = Message::new().and(path);
        match send(path, (allowance > 0).then_some(segment)) {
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

fn send(path: &[u8], segment: Option<&Descriptor>) -> Result<(), Errno> {
    const UNIX: u16 = 1;
    const STREAM_NONBLOCKING: usize = 0o4001;
    const NO_SIGNAL: usize = 0x4000;
    const NAME_TOO_LONG: Errno = Errno(36);

    let mut address = Address { family: UNIX, path: [0; 108] };
    if path.len() >= address.path.len() {
        return Err(NAME_TOO_LONG);
    }
    address.path.iter_mut().zip(path).for_each(|(place, &byte)| *place = byte);

    let descriptor = segment.and_then(|segment| u32::try_from(segment.number()).ok());
    let rights =
        descriptor.map(|descriptor| Rights { length: 20, level: 1, kind: 1, descriptor, padding: 0 });
    let [control, control_size] =
        rights.as_ref().map_or([0, 0], |rights| [input(rights), size_of::<Rights>()]);
    let data = [input(&MAGIC), size_of_val(&MAGIC)];
    // A `struct msghdr`.
    let message = [0, 0, input(&data), 1, control, control_size, 0];

    // SAFETY: the socket is ours, and the structures are laid out as the kernel expects.
    unsafe {
        let socket =
            Descriptor::adopt(call(syscall::SOCKET, [UNIX.into(), STREAM_NONBLOCKING | CLOSE_ON_EXEC]), 3)?;
        call(syscall::CONNECT, [socket.number(), input(&address), size_of::<Address>()])?;
        call(syscall::SENDMSG, [socket.number(), input(&message), NO_SIGNAL])?;
    }
    Ok(())
}
