//! Finds the file that every user of the node locks.

use core::ffi::CStr;

use gputally_abi::layout::STARTUP_LOCK;

use crate::os::file::{CLOSE_ON_EXEC, CURRENT_DIRECTORY, Descriptor};
use crate::os::libc::variable;
use crate::os::syscall::{self, Errno, call, input, output};
use crate::settings;
use crate::text::Message;

/// For a node on which no daemon has run.
const WITHOUT_A_DAEMON: &CStr = c"/dev/shm/gputally-startup.lock";

const MISSING: Errno = Errno(2);
const EXISTS: Errno = Errno(17);

/// The file may be another user's, so it must not be a way to hang us or to reach a device.
const CAREFULLY: usize = {
    let (no_block, no_terminal) = (0o4000, 0o400);
    let no_follow = if cfg!(target_arch = "x86_64") { 0o400_000 } else { 0o100_000 };
    CLOSE_ON_EXEC | no_block | no_terminal | no_follow
};
const CREATE_NEW: usize = 0o300;
/// `flock` needs no more than the right to read.
const READABLE_BY_ALL: usize = 0o444;

const EXCLUSIVE_AT_ONCE: usize = 2 | 4;
const UNLOCK: usize = 8;

pub struct LockFile {
    pub descriptor: Descriptor,
    /// The file's device and inode.
    pub identity: [u64; 2],
}

impl LockFile {
    pub fn open() -> Result<Self, Errno> {
        let descriptor = match variable(c"GPUTALLY_STARTUP_LOCK") {
            Some(path) => open_or_create(path),
            None => beside_a_socket().map_or_else(|| open_or_create(WITHOUT_A_DAEMON), Ok),
        }?;
        Ok(Self { identity: identity(descriptor.number())?, descriptor })
    }

    /// The file that was left open under this number, unless the host has closed or reused that.
    pub fn reclaim(number: usize, expected: [u64; 2]) -> Option<Self> {
        let identity = identity(number).ok().filter(|&found| found == expected)?;
        Some(Self { descriptor: Descriptor::adopt(Ok(number), 0).ok()?, identity })
    }

    pub fn try_lock(&self) -> Result<(), Errno> {
        self.flock(EXCLUSIVE_AT_ONCE)
    }

    pub fn unlock(&self) {
        let _ = self.flock(UNLOCK);
    }

    fn flock(&self, operation: usize) -> Result<(), Errno> {
        // SAFETY: the descriptor is ours.
        unsafe { call(syscall::FLOCK, [self.descriptor.number(), operation]) }.map(drop)
    }
}

/// Only a node's daemon makes the file, so this passes over the private one of `gputally run`.
fn beside_a_socket() -> Option<Descriptor> {
    let mut found = None;
    settings::sockets(|socket| {
        let directory = socket.iter().rposition(|&byte| byte == b'/').and_then(|slash| socket.get(..=slash));
        if found.is_none() {
            let path = Message::new().and(directory.unwrap_or_default()).and(STARTUP_LOCK);
            found = open(path.as_c_str(), 0).ok();
        }
    });
    found
}

/// In a sticky directory the kernel may refuse `O_CREAT` on another user's file, so that comes second.
fn open_or_create(path: &CStr) -> Result<Descriptor, Errno> {
    match open(path, 0) {
        Err(MISSING) => {}
        found => return found,
    }
    match open(path, CREATE_NEW) {
        Err(EXISTS) => open(path, 0),
        created => created.inspect(|file| {
            // SAFETY: the descriptor is ours. This undoes the umask.
            let _ = unsafe { call(syscall::FCHMOD, [file.number(), READABLE_BY_ALL]) };
        }),
    }
}

fn open(path: &CStr, flags: usize) -> Result<Descriptor, Errno> {
    // SAFETY: the path is a C string, and the file is opened for reading.
    let opened = unsafe {
        call(syscall::OPENAT, [CURRENT_DIRECTORY, input(path), CAREFULLY | flags, READABLE_BY_ALL])
    };
    Descriptor::adopt(opened, 3)
}

fn identity(number: usize) -> Result<[u64; 2], Errno> {
    let mut status = [0_u64; 18];
    // SAFETY: the buffer has room for a `struct stat`, which starts with the device and the inode.
    unsafe { call(syscall::FSTAT, [number, output(&mut status)]) }.map(|_| [status[0], status[1]])
}
