//! The daemon's side of a lookup: it runs the child processes, and trusts none of their answers.

use std::io;
use std::process::{Command, Stdio};

use super::helper;
use super::names::bounded;
use super::protocol::{Answer, MappedFile, Request, SourceLocation};
use crate::os::ProcessKey;

/// The hidden subcommand, without arguments, that must call [`lookup_main`](super::lookup_main).
pub const LOOKUP_COMMAND: &str = "look-up-places";

/// A program may name a debug file, and that a file which it shares with others.
const MAX_ROUNDS: usize = 3;
const MAX_DEBUG_PATHS: usize = 16;
const MAX_INLINED: usize = 32;

/// The places at these offsets, as far as the file and its debug files tell.
pub(crate) fn look_up(
    command: fn() -> Command,
    process: ProcessKey,
    file: &MappedFile,
    offsets: &[u64],
) -> io::Result<Vec<Option<SourceLocation>>> {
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
    Ok(answer.places.into_iter().map(|found| found.map(|found| clean(found, MAX_INLINED))).collect())
}

fn clean(found: SourceLocation, most_callers: usize) -> SourceLocation {
    let callers = found.inlined_into.into_iter().take(most_callers).map(|caller| clean(caller, 0));
    SourceLocation {
        function: bounded(&found.function),
        file: bounded(&found.file),
        inlined_into: callers.collect(),
        ..found
    }
}

fn ask(command: Command, request: &Request) -> io::Result<Answer> {
    let answer: Answer = helper::ask(command, Stdio::null(), request)?;
    let fits = answer.places.len() == request.offsets.len();
    fits.then_some(answer).ok_or_else(|| io::Error::other("the lookup's answer does not fit the question"))
}
