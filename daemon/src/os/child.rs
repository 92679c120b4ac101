//! The daemon's child processes, which run a driver's code or parse a job's files in its place.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// This binary, even once its file has been replaced.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// A hidden subcommand of this binary.
pub(crate) fn own_command(name: &str) -> Command {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("gputally").arg(name);
    command
}

/// Starts a child without the shim, and gives the socket whose other end is its standard input.
pub(crate) fn spawn_child(mut command: Command, stdout: Stdio) -> io::Result<(UnixStream, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    // A stuck child must not hold the daemon's output open, nor may a library print to it.
    command.stdin(OwnedFd::from(theirs)).stdout(stdout).stderr(Stdio::null());
    // A terminal signals only its foreground group.
    command.process_group(0);
    // Dropping the command closes this process's copy of the child's end.
    Ok((ours, command.env_remove("LD_PRELOAD").env("GPUTALLY_LEVEL", "off").spawn()?))
}

/// A child's end of that socket. `None` if the subcommand was started by hand.
pub(crate) fn socket_to_daemon() -> Option<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    socket.peer_addr().is_ok().then_some(socket)
}

/// Drops all capabilities, for later threads too, and names the process, which then ends with its parent.
/// Emptying the permitted set also empties the ambient one.
pub(crate) fn drop_privileges(name: &CStr) -> io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(rustix::thread::set_name(name)?)
}
