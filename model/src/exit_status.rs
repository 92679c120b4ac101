//! Exit statuses: from the kernel's encoding, and in words.

use std::fmt;

use crate::process_facts::ExitStatus;

/// The names of Linux's signals from 1 up, without `SIG`.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT \
                       STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

impl ExitStatus {
    /// Decodes the status that `wait` gives for a process that has ended.
    pub fn from_wait_status(status: i32) -> Self {
        match status & 0x7f {
            0 => Self::Code(status >> 8 & 0xff),
            signal => Self::Signal(signal),
        }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(out, "exit {code}"),
            Self::Aborted(code) => write!(out, "MPI_Abort({code})"),
            Self::Signal(signal) => match (1..).zip(SIGNALS.split(' ')).find(|named| named.0 == signal) {
                Some((_, name)) => write!(out, "SIG{name}"),
                None => write!(out, "signal {signal}"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_have_their_usual_names() {
        let names =
            [0, 3 << 8, 0x80 | 11, 15, 31, 40].map(|raw| ExitStatus::from_wait_status(raw).to_string());
        assert_eq!(names, ["exit 0", "exit 3", "SIGSEGV", "SIGTERM", "SIGSYS", "signal 40"]);
    }
}
