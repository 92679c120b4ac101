//! What a daemon is started with.

use std::path::PathBuf;

use crate::settings::Settings;

/// Whose processes a daemon counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Everyone's.
    Service,
    /// Only those of the command that `Daemon::name_run` names.
    Private,
}

/// How to start a daemon.
#[derive(Clone, Debug)]
pub struct Config {
    /// The directory for the sockets, which is created if need be.
    pub runtime_dir: PathBuf,
    /// The directory for the history. A private daemon keeps none.
    pub state_dir: Option<PathBuf>,
    /// The configuration file's keys, with the flags applied.
    pub settings: Settings,
    /// Whose processes to count.
    pub mode: Mode,
}
