//! What this process inherited, so that the command inherits the same.
//!
//! Rust's runtime ignores `SIGPIPE` and reopens closed standard streams before `main`, and the
//! private daemon may raise the descriptor limit. A constructor sees the state before all of that.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::signals::{self, SignalSet};

struct Inherited {
    ignored: Vec<c_int>,
    blocked: SignalSet,
    closed_streams: [bool; 3],
    descriptor_limit: Rlimit,
}

static AT_START: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = remember;

extern "C" fn remember() {
    AT_START.get_or_init(|| Inherited {
        ignored: signals::all().filter(|&signal| signals::is_ignored(signal)).collect(),
        blocked: SignalSet::blocked(),
        // SAFETY: `F_GETFD` only asks about a descriptor, and fails on one that is closed.
        closed_streams: [0, 1, 2].map(|stream| unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0),
        descriptor_limit: getrlimit(Resource::Nofile),
    });
}

/// Makes `command` start as it would have in this process's place.
pub fn pass_on(command: &mut Command) {
    let inherited = AT_START.get().expect("constructors run before main");
    let restore = move || {
        for signal in signals::all() {
            signals::set_ignored(signal, inherited.ignored.contains(&signal));
        }
        inherited.blocked.block_only();
        for (stream, _) in (0..).zip(inherited.closed_streams).filter(|&(_, closed)| closed) {
            // SAFETY: the descriptor is the `/dev/null` that Rust's runtime opened, and the child no longer uses it.
            unsafe { libc::close(stream) };
        }
        Ok(setrlimit(Resource::Nofile, inherited.descriptor_limit)?)
    };
    // SAFETY: the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(restore) };
}
