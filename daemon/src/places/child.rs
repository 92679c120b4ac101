//! A lookup's child process. It opens the files, gives up its capabilities, and only then parses them.
//!
//! Capabilities belong to threads, so the child starts none.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, Signal};

use super::files::ProcessFiles;
use super::lookup::TIME_LIMIT;
use super::protocol::{Outcome, Request};
use super::symbols;
use crate::os::drop_privileges;

/// The limit on the heap. The files are mapped, which does not count.
const MAX_HEAP_BYTES: u64 = 1 << 30;

/// The main function of a lookup's process, whose standard input is a socket to the daemon.
pub fn lookup_main() -> ExitCode {
    let Some((daemon, request)) = connect() else {
        eprintln!(
            "gputally: only the daemon starts this command; to see where a job waits, use `gputally report`"
        );
        return ExitCode::FAILURE;
    };
    let send = |outcome: Outcome| {
        let _ = serde_json::to_string(&outcome).map(|line| (&daemon).write_all((line + "\n").as_bytes()));
    };
    match look_up(&request, &send) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            send(Err(error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn connect() -> Option<(UnixStream, Request)> {
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    daemon.peer_addr().ok()?;
    let request = serde_json::from_str(&io::read_to_string(&daemon).ok()?).ok()?;
    Some((daemon, request))
}

fn look_up(request: &Request, send: &dyn Fn(Outcome)) -> io::Result<()> {
    set_limits()?;
    let files = ProcessFiles::of(request.process)?;
    let (path, program) = (files.path_inside(&request.file), files.mapped(&request.file)?);
    let debug_files: Vec<_> =
        request.debug_paths.iter().filter_map(|it| files.at(it.as_ref()).ok()).collect();
    drop(files);
    drop_privileges(c"gputally-places")?;
    let debug_files: Vec<&[u8]> = debug_files.iter().map(|file| &**file).collect();
    symbols::look_up(&program, &path, &debug_files, &request.offsets, &|answer| send(Ok(answer)));
    Ok(())
}

/// The service's filter forbids `setrlimit`, but not `prlimit64`, which this uses.
fn set_limits() -> io::Result<()> {
    let limits =
        [(Resource::Data, MAX_HEAP_BYTES), (Resource::Cpu, 2 * TIME_LIMIT.as_secs()), (Resource::Core, 0)];
    for (resource, limit) in limits {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    // Opening a job's files can block for ever.
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}
