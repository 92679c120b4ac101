//! Tells whether a process has confined itself with a seccomp filter, which may end it at its first socket.
//! A filter that it inherited, such as a container's, is made for programs in general.

use core::ffi::CStr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::file;
use super::syscall::{self, call};
use crate::text::{self, Text};

const UNKNOWN: u64 = u64::MAX;
static INHERITED: AtomicU64 = AtomicU64::new(UNKNOWN);

/// Takes the present filters as inherited, the first time. For a process that has just loaded a measured runtime.
pub fn note_inherited() {
    if INHERITED.load(Relaxed) == UNKNOWN {
        INHERITED.store(own_status().map_or(0, |status| status.filters), Relaxed);
    }
}

pub fn has_own_filter() -> bool {
    let Some(own) = own_status() else { return false };
    let of_parent = || {
        let path = Text::<40>::new().and("/proc/").and_number(own.parent).and("/status");
        Status::read(path.as_c_str()).map(|parent| parent.filters)
    };
    let inherited = Some(INHERITED.load(Relaxed)).filter(|&count| count != UNKNOWN).or_else(of_parent);
    inherited.is_some_and(|inherited| own.filters > inherited)
}

struct Status {
    parent: u64,
    filters: u64,
}

/// `None` if the process has no filter, or that cannot be told.
fn own_status() -> Option<Status> {
    const GET_SECCOMP: usize = 21;
    // SAFETY: the call only gives a number.
    let mode = unsafe { call(syscall::PRCTL, [GET_SECCOMP]) };
    (mode != Ok(0)).then(|| Status::read(c"/proc/self/status"))?
}

impl Status {
    fn read(path: &CStr) -> Option<Self> {
        let mut buffer = [0; 4096];
        let lines = file::read(path, &mut buffer).split(|&byte| byte == b'\n');
        let number = |name: &[u8]| text::number(lines.clone().find_map(|line| line.strip_prefix(name))?);
        // Kernels before 5.9 give only the mode.
        let filters = number(b"Seccomp_filters:").or_else(|| number(b"Seccomp:"))?;
        Some(Self { parent: number(b"PPid:")?, filters })
    }
}
