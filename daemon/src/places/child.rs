//! A lookup's child process. It opens the files, gives up its capabilities, and only then parses them.

use std::io;
use std::process::ExitCode;

use super::files::ProcessFiles;
use super::protocol::{Answer, Request};
use super::{helper, symbols};
use crate::os::drop_privileges;

/// The main function of a lookup's process, whose standard input is a socket to the daemon.
pub fn lookup_main() -> ExitCode {
    helper::serve("gputally report", look_up)
}

fn look_up(request: &Request, send: &dyn Fn(Answer)) -> io::Result<()> {
    let files = ProcessFiles::of(request.process)?;
    let (path, program) = (files.path_inside(&request.file), files.mapped(&request.file)?);
    let debug_files: Vec<_> =
        request.debug_paths.iter().filter_map(|it| files.at(it.as_ref()).ok()).collect();
    if debug_files.is_empty() && !request.debug_paths.is_empty() {
        return Err(io::Error::other("there is no debug file"));
    }
    drop(files);
    drop_privileges(c"gputally-places")?;
    let debug_files: Vec<&[u8]> = debug_files.iter().map(|file| &**file).collect();
    symbols::look_up(&program, &path, &debug_files, &request.offsets, send);
    Ok(())
}
