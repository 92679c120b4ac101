//! The options and value parsers that several modules share.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use gputally_daemon::settings;

pub const DEFAULT_RUNTIME_DIR: &str = "/run/gputally";

#[derive(Args)]
pub struct Run {
    /// Also write the report to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also write the report to FILE, as a web page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write the report to FILE, for TALP-Pages
    #[arg(long, value_name = "FILE")]
    pub talp: Option<PathBuf>,
    /// Take [verdicts] and [devices] from this configuration file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How much to measure; `full` adds the time of each kernel and copy [default: $GPUTALLY_LEVEL, else full]
    #[arg(long, value_parser = ["off", "states", "full"])]
    pub level: Option<String>,
    /// Call the command STALLED once it has been stuck for this long, such as 30, 90s or 5m [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = window)]
    pub stall_after: Option<Duration>,
    /// When the command is STALLED, end it, print the diagnosis and the stacks, and exit with status 123
    #[arg(long)]
    pub kill_on_stall: bool,
    #[command(flatten)]
    pub drivers: Drivers,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Daemon {
    /// The configuration file; flags override it [default: /etc/gputally/gputally.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Check the configuration, print the settings in force, and exit
    #[arg(long)]
    pub check: bool,
    /// Where the history goes [default: /var/lib/gputally, or the runtime directory if that is not the default]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub drivers: Drivers,
    /// The node's name in reports [default: its host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
    /// The group, by name or number, whose members see every user's jobs
    #[arg(long, value_name = "GROUP")]
    pub operators_group: Option<String>,
    /// Serve /metrics for Prometheus at ADDR, such as 0.0.0.0:9411, or at a bare port on the loopback interface
    #[arg(long, value_name = "ADDR", value_parser = settings::parse_address)]
    pub metrics_listen: Option<std::net::SocketAddr>,
}

#[derive(Args)]
pub struct Drivers {
    /// Where sysfs is mounted [default: /sys]
    #[arg(long, value_name = "DIR", value_parser = PathBufValueParser::new().try_map(sysfs))]
    pub sysfs: Option<PathBuf>,
    /// NVIDIA's management library [default: libnvidia-ml.so.1 on the loader's path]
    #[arg(long, value_name = "FILE")]
    pub nvml_library: Option<PathBuf>,
}

#[derive(Args)]
pub struct Form {
    /// Print the answer as JSON
    #[arg(long)]
    pub json: bool,
}

/// The runtime directory from the flag, else from the environment variable unless that is empty.
pub fn runtime_dir(flag: Option<PathBuf>) -> Option<PathBuf> {
    let variable = std::env::var_os("GPUTALLY_RUNTIME_DIR").filter(|dir| !dir.is_empty());
    flag.or(variable.map(PathBuf::from))
}

/// Checks `--sysfs`, since a mistyped path would pass for a node without GPUs. A container may have no `/sys` at all.
pub fn sysfs(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.is_dir() || path.as_os_str() == "/sys" { Ok(path) } else { Err("there is no such directory") }
}

/// Parses a positive length of time.
pub fn window(text: &str) -> Result<Duration, String> {
    let length = Some(settings::parse_time(text)?).filter(|length| !length.is_zero());
    length.ok_or_else(|| "give a positive time, such as 30, 90s, 5m or 1h30m".to_owned())
}
