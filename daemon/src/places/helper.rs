//! A child process that parses what a job controls, within limits on time and memory. Both of its sides are here.
//!
//! The child gets one request and answers up to twice, each time with a line of JSON. Capabilities belong to
//! threads, so it starts none.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::{socket_to_daemon, spawn_child};

/// How long a child may take for each of its two answers.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 8 << 20;
/// The limit on the heap. The files are mapped, which does not count.
const MAX_HEAP_BYTES: u64 = 1 << 30;

/// Runs one child, and gives its last answer.
pub(crate) fn ask<A: DeserializeOwned>(
    command: Command,
    stdout: Stdio,
    request: &impl Serialize,
) -> io::Result<A> {
    let (socket, mut child) = spawn_child(command, stdout)?;
    let answer = converse(&socket, request);
    let _ = child.kill();
    // A process that is stuck in the kernel outlives SIGKILL. Waiting keeps them from piling up.
    let _ = child.wait();
    answer
}

fn converse<A: DeserializeOwned>(mut socket: &UnixStream, request: &impl Serialize) -> io::Result<A> {
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.set_write_timeout(Some(TIME_LIMIT))?;
    socket.write_all(&serde_json::to_vec(request)?)?;
    socket.shutdown(Shutdown::Write)?;
    let lines = BufReader::new(socket.take(MAX_ANSWER_BYTES)).lines().take(2);
    let last = lines.map_while(|line| serde_json::from_str::<Result<A, String>>(&line.ok()?).ok()).last();
    last.unwrap_or_else(|| Err("the child ran out of time or memory".into())).map_err(io::Error::other)
}

/// The child's main function. Someone who starts it by hand is pointed to the `public_command`.
pub(crate) fn serve<R: DeserializeOwned, A: Serialize>(
    public_command: &str,
    work: impl FnOnce(&R, &dyn Fn(A)) -> io::Result<()>,
) -> ExitCode {
    let Some((daemon, request)) = connect() else {
        eprintln!(
            "gputally: only the daemon starts this command; to see where a job waits, use `{public_command}`"
        );
        return ExitCode::FAILURE;
    };
    let send = |outcome: Result<A, String>| {
        let _ = serde_json::to_string(&outcome).map(|line| (&daemon).write_all((line + "\n").as_bytes()));
    };
    match set_limits().and_then(|()| work(&request, &|answer| send(Ok(answer)))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            send(Err(error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn connect<R: DeserializeOwned>() -> Option<(UnixStream, R)> {
    let daemon = socket_to_daemon()?;
    let request = serde_json::from_str(&io::read_to_string(&daemon).ok()?).ok()?;
    Some((daemon, request))
}

/// The service's filter forbids `setrlimit`, but not `prlimit64`, which this uses.
fn set_limits() -> io::Result<()> {
    let limits =
        [(Resource::Data, MAX_HEAP_BYTES), (Resource::Cpu, 2 * TIME_LIMIT.as_secs()), (Resource::Core, 0)];
    for (resource, limit) in limits {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    // At the service's limit on memory, the kernel is to end this child and not the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // Opening a job's files can block for ever.
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}
