//! Waits for the command, and passes on the signals that were meant for it.
//!
//! A terminal or a scheduler signals the whole process group, and a second copy would make `mpirun` abort without
//! cleaning up. The kernel does not say whether a signal went to a group, so a helper process (`signal-witness`) joins
//! our group: a signal that the helper did not get was sent to this process alone.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use libc::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU,
};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};

use super::signals::{self, SignalSet};

/// The hidden subcommand that runs [`signal_helper`].
pub const SIGNAL_HELPER: &str = "signal-witness";

/// How long a scheduler that signals processes one by one has to reach the helper.
const HELPER_TIMEOUT: Duration = Duration::from_millis(50);

/// The signals to forward. Job control is left out: it acts on the group, and must stop this process too.
fn forwarded() -> impl Iterator<Item = c_int> {
    let named = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGWINCH, SIGXCPU];
    named.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).chain([SIGCHLD])
}

/// The signals that end a job, other than those that this process was started to ignore.
fn fatal() -> impl Iterator<Item = c_int> {
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&signal| !signals::is_ignored(signal))
}

pub struct Relay {
    /// Without the helper, every signal is forwarded.
    helper: Option<Child>,
    /// The signals that have come.
    received: BTreeSet<c_int>,
}

impl Relay {
    /// Must come before any thread starts, so that all of them have the signals blocked.
    pub fn start() -> Self {
        // With `SIGCHLD` ignored, the kernel would discard the command's status.
        signals::set_ignored(SIGCHLD, false);
        // A blocked `SIGCONT` still continues this process, and stays pending for the private daemon to see.
        forwarded().chain([SIGCONT]).collect::<SignalSet>().block_only();
        // The helper's name differs from ours, so that a signal sent to gputally by name misses it.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(SIGNAL_HELPER).arg(SIGNAL_HELPER);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Self { helper: command.spawn().ok(), received: BTreeSet::new() }
    }

    /// The status for a fatal signal that is already pending, which a command started now would miss.
    pub fn pending_exit(&self) -> Option<ExitStatus> {
        fatal().collect::<SignalSet>().take(Duration::ZERO).map(ExitStatus::from_raw)
    }

    /// Whether this process got a fatal signal, or the one that ended the command.
    pub fn was_cancelled(&self, status: ExitStatus) -> bool {
        let signals = || fatal().chain(status.signal());
        // A signal to the whole group can end the command before this process has taken it.
        signals().any(|signal| self.received.contains(&signal))
            || signals().collect::<SignalSet>().take(Duration::ZERO).is_some()
    }

    /// `meanwhile` is called at least once a second, and `on_fatal` before a fatal signal is passed on.
    pub fn wait(
        &mut self,
        command: &mut Child,
        mut meanwhile: impl FnMut(),
        on_fatal: impl Fn(),
    ) -> io::Result<ExitStatus> {
        let (pid, forwarded) = (Pid::from_child(command), forwarded().collect::<SignalSet>());
        loop {
            if let Some(status) = command.try_wait()? {
                return Ok(status);
            }
            meanwhile();
            let Some(signal) = forwarded.take(Duration::from_secs(1)).filter(|&signal| signal != SIGCHLD)
            else {
                continue;
            };
            self.received.insert(signal);
            if fatal().any(|it| it == signal) {
                on_fatal();
            }
            let went_to_group = self.helper_received(signal).unwrap_or(false);
            if !(went_to_group && process::getpgid(Some(pid)) == Ok(process::getpgrp())) {
                signals::send(pid, signal);
            }
        }
    }

    fn helper_received(&mut self, signal: c_int) -> Option<bool> {
        let helper = self.helper.as_mut()?;
        helper.stdin.as_mut()?.write_all(&[signal.try_into().ok()?]).ok()?;
        let mut answer = [0];
        helper.stdout.as_mut()?.read_exact(&mut answer).ok()?;
        Some(answer == [1])
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(helper) = &mut self.helper {
            let _ = helper.kill();
            let _ = helper.wait();
        }
    }
}

/// Answers each signal number on standard input with whether that signal has come.
pub fn signal_helper() -> io::Result<()> {
    forwarded().collect::<SignalSet>().block_only();
    let mut answers = io::stdout();
    for signal in io::stdin().lock().bytes() {
        let came = SignalSet::from_iter([signal?.into()]).take(HELPER_TIMEOUT).is_some();
        answers.write_all(&[came.into()])?;
        answers.flush()?;
    }
    Ok(())
}

/// Ends this process as the command ended. A core file of ours could overwrite the command's.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        signals::set_ignored(signal, false);
        signals::all().filter(|&other| other != signal).collect::<SignalSet>().block_only();
        signals::send(process::getpid(), signal);
    }
    // The first process of a PID namespace survives its own signal, and reports it as a shell would.
    shell_code(status)
}

/// The exit code that a shell gives for a command's status.
pub fn shell_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
