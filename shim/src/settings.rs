//! What the environment tells the shim.

use core::ffi::CStr;

use gputally_abi::codes::Level;

use crate::os::file;
use crate::os::libc::{getauxval, variable};
use crate::text::{self, Message, Text};

/// How much to measure, or `None` for nothing.
pub fn level() -> Option<Level> {
    if is_privileged() {
        return None;
    }
    let named =
        |name: &[u8]| variable(c"GPUTALLY_LEVEL").map(|value| value.to_bytes().eq_ignore_ascii_case(name));
    match (named(b"full"), named(b"states")) {
        (None | Some(true), _) => Some(Level::Full),
        (_, Some(true)) => Some(Level::States),
        // A value that we do not know may well be an attempt to opt out.
        _ => {
            debug("not measuring: GPUTALLY_LEVEL is neither states nor full");
            None
        }
    }
}

/// Whether the device work of the runtimes that are costly to trace is timed. A site can turn that off
/// for the jobs that choose no level.
pub fn traces_costly_runtimes() -> bool {
    let chosen = variable(c"GPUTALLY_LEVEL").or_else(|| variable(c"GPUTALLY_CUDA_HIP_LEVEL"));
    chosen.is_none_or(|level| level.to_bytes().eq_ignore_ascii_case(b"full"))
}

/// A variable that holds a whole number.
pub fn number(name: &CStr) -> Option<u64> {
    text::number(variable(name)?.to_bytes())
}

/// Whether a switch is set to 1, true, yes or on.
pub fn is_on(name: &CStr) -> bool {
    let is = |value: &CStr, word: &str| value.to_bytes().eq_ignore_ascii_case(word.as_bytes());
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].iter().any(|word| is(value, word)))
}

/// Under `AT_SECURE` the environment belongs to a less trusted user than the process.
pub fn is_privileged() -> bool {
    getauxval(23) != 0
}

/// Prints a line on stderr if `GPUTALLY_DEBUG` is set.
pub fn debug(message: impl AsRef<[u8]>) {
    if variable(c"GPUTALLY_DEBUG").is_some() && !is_privileged() {
        file::write_to_stderr(Text::<320>::new().and("gputally: ").and(message).and("\n").as_ref());
    }
}

/// Calls `each` with the path of every daemon's socket.
pub fn sockets(mut each: impl FnMut(&[u8])) {
    if let Some(list) = variable(c"GPUTALLY_SOCKETS") {
        return list.to_bytes().split(|&byte| byte == b':').filter(|path| !path.is_empty()).for_each(each);
    }
    let directory = variable(c"GPUTALLY_RUNTIME_DIR").unwrap_or(c"/run/gputally");
    each(Message::new().and(directory.to_bytes()).and("/shim.sock").as_ref());
}

/// The process's rank, and the number of ranks if the launcher says.
///
/// MPI itself is not asked: `MPI_COMM_WORLD` differs between ABIs, and a wrong guess ends the job.
pub fn rank() -> Option<(u64, Option<u64>)> {
    gputally_abi::launchers::rank(|name| variable(name).is_some(), number)
}
