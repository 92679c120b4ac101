//! Output that never panics, as `println!` does on a closed pipe.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use tracing::Level;

use crate::view::text::{escaped, spelled_out};

/// Writes to standard output. A reader that stops early, such as `head`, is no error.
pub fn answer(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Whether standard output still has a reader.
pub fn has_reader() -> bool {
    let out = io::stdout();
    rustix::event::poll(&mut [PollFd::new(&out, PollFlags::empty())], Some(&Timespec::default())) != Ok(1)
}

/// Writes to standard error, and ignores a failure.
pub fn aside(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn error(error: &anyhow::Error) {
    aside(&format!("gputally: {}\n", escaped(&format!("{error:#}"))));
}

/// Prints all errors but the last, and returns that one for the caller to print.
pub fn errors(mut all: Vec<anyhow::Error>) -> Result<()> {
    let last = all.pop();
    all.iter().for_each(error);
    last.map_or(Ok(()), Err)
}

/// Prints a warning, unless `text` is empty.
pub fn warning(text: &str) {
    if !text.is_empty() {
        aside(&format!("gputally: warning: {}\n", escaped(text)));
    }
}

/// Sends the daemon's log to standard error.
pub fn log_from(level: Level) {
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).log_internal_errors(false);
    log.with_ansi(false).with_writer(io::stderr).init();
}

/// A message's protobuf JSON, safe on a terminal too: JSON itself escapes only the ASCII controls.
pub fn json(message: &impl Serialize) -> Result<String> {
    Ok(safe(&serde_json::to_string_pretty(message)?))
}

/// As [`json`], on one line.
pub fn json_line(message: &impl Serialize) -> Result<String> {
    Ok(safe(&serde_json::to_string(message)?))
}

fn safe(json: &str) -> String {
    json.lines()
        .map(|line| spelled_out(line, |letter| format!("\\u{:04x}", u32::from(letter))) + "\n")
        .collect()
}
