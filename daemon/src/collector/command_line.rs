//! The command line of a job whose command nobody gave.

use std::ffi::OsString;
use std::sync::Arc;

use gputally_model::secrets;
use serde::{Deserialize, Serialize};

use crate::os::ProcessInfo;

/// The most arguments of a process that are shown, and the most bytes of them all.
const MAX_ARGUMENTS: usize = 256;
const MAX_BYTES: usize = 4096;
const EARLIER: &str = " (and earlier commands)";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct CommandLine {
    pub text: Option<Arc<str>>,
    /// The text is that of a process that only starts the ranks, whose own will take its place.
    pub is_launchers: bool,
}

impl CommandLine {
    pub fn of(process: &ProcessInfo) -> Self {
        Self {
            text: process.arguments().map(masked).map(Arc::from),
            is_launchers: process.lineage.is_launcher,
        }
    }

    /// Takes the command line of a further program in a session, and says so if it differs.
    pub fn follow_with(&mut self, process: &ProcessInfo, earlier_name: &str) {
        let earlier = self.text.as_deref().unwrap_or(earlier_name);
        let next = process.arguments().map(masked).filter(|next| next != earlier.trim_end_matches(EARLIER));
        self.text = next.map(|next| (next + EARLIER).into()).or(self.text.take());
    }
}

/// Whole arguments alone are shown, since a secret that is cut in two may not be known for one.
fn masked(mut arguments: Vec<OsString>) -> String {
    let mut room = MAX_BYTES;
    let fits = |word: &OsString| room.checked_sub(word.len()).map(|left| room = left);
    let fitting = arguments.iter().take(MAX_ARGUMENTS).map_while(fits).count();
    let rest = if arguments.split_off(fitting).is_empty() { "" } else { " …" };
    secrets::command_line(&arguments) + rest
}
