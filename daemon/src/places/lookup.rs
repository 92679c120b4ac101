//! The daemon's side of a lookup: it runs the child processes, and trusts none of their answers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::names::bounded;
use super::protocol::{Answer, Found, MappedFile, Outcome, Request};
use crate::os::ProcessKey;

/// The hidden subcommand, without arguments, that must call [`lookup_main`](super::lookup_main).
pub const LOOKUP_COMMAND: &str = "look-up-places";

/// How long a child may take for each of its two answers.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 2 << 20;
/// A program may name a debug file, and that a file which it shares with others.
const MAX_ROUNDS: usize = 3;
const MAX_DEBUG_PATHS: usize = 16;

/// This binary, even once its file has been replaced.
pub(super) fn own_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gputally").arg(LOOKUP_COMMAND);
    command
}

/// The places at these offsets, as far as the file and its debug files tell.
pub(super) fn run(
    command: fn() -> Command,
    process: ProcessKey,
    file: &MappedFile,
    offsets: &[u64],
) -> io::Result<Vec<Option<Found>>> {
    let mut request =
        Request { process, file: file.clone(), offsets: offsets.into(), debug_paths: Vec::new() };
    let mut answer = ask(command(), &request)?;
    for _ in 1..MAX_ROUNDS {
        answer.debug_paths.retain(|path| !request.debug_paths.contains(path));
        if answer.debug_paths.is_empty() {
            break;
        }
        request.debug_paths.extend(answer.debug_paths.drain(..).take(MAX_DEBUG_PATHS));
        answer = ask(command(), &request).unwrap_or(answer);
    }
    let clean =
        |found: Found| Found { function: bounded(&found.function), file: bounded(&found.file), ..found };
    Ok(answer.places.into_iter().map(|found| found.map(clean)).collect())
}

/// Runs one child, and gives its last answer.
fn ask(mut command: Command, request: &Request) -> io::Result<Answer> {
    let (ours, theirs) = UnixStream::pair()?;
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    // A terminal signals only its foreground group.
    command.process_group(0);
    let mut child = command.env_remove("LD_PRELOAD").env("GPUTALLY_LEVEL", "off").spawn()?;
    // The command holds the child's end of the socket open.
    drop(command);
    let answer = converse(&ours, request);
    let _ = child.kill();
    // A process that is stuck in the kernel outlives SIGKILL. Waiting keeps them from piling up.
    let _ = child.wait();
    answer
}

fn converse(mut socket: &UnixStream, request: &Request) -> io::Result<Answer> {
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.set_write_timeout(Some(TIME_LIMIT))?;
    socket.write_all(&serde_json::to_vec(request)?)?;
    socket.shutdown(Shutdown::Write)?;
    let lines = BufReader::new(socket.take(MAX_ANSWER_BYTES)).lines().take(2);
    let last = lines.map_while(|line| serde_json::from_str::<Outcome>(&line.ok()?).ok()).last();
    let answer = last.unwrap_or_else(|| Err("the lookup ran out of time or memory".into()));
    answer
        .and_then(|it| match it.places.len() == request.offsets.len() {
            true => Ok(it),
            false => Err("the lookup's answer does not fit the question".into()),
        })
        .map_err(io::Error::other)
}
