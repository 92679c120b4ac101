//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use gputally_daemon::{devices, settings};

pub const DEFAULT_RUNTIME_DIR: &str = "/run/gputally";

#[derive(Parser)]
#[command(version, about)]
pub struct Arguments {
    /// Where the node's daemon has its sockets [default: $GPUTALLY_RUNTIME_DIR, else the configuration's, else /run/gputally]
    #[arg(long, global = true, value_name = "DIR")]
    pub runtime_dir: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command and report how it used its CPUs and GPUs; needs no daemon and no root
    Run(Run),
    #[command(flatten)]
    Query(Query),
    /// Watch the devices, the jobs and their ranks, live
    Top(crate::top::Arguments),
    /// Show a job's verdict, efficiencies, ranks and devices, on this node or on several
    Report(Box<crate::report::Arguments>),
    #[command(flatten)]
    Scheduling(crate::scheduling::Command),
    /// Print the shell lines that put the shim into every program: eval "$(gputally env)"
    Env,
    /// Account for every job on this node, and answer queries
    Daemon(Daemon),
    /// Make the daemon let go of the GPU drivers, for a reset, a MIG change or an upgrade; operators only
    Release(Release),
    /// Check the driver, CUPTI, sockets, permissions, cgroups, clock and injection, and name the cures
    Doctor(crate::doctor::Arguments),
    /// Put a known load on GPUs, through CUDA or OpenCL, and print its own account
    Load(crate::load::Arguments),
    /// Do the work of Slurm's Prolog, TaskProlog and Epilog
    Slurm(crate::slurm::Arguments),
    #[command(name = crate::doctor::PROBE, hide = true)]
    DoctorProbe(crate::doctor::Probe),
    #[command(hide = true)]
    PackageFiles { folder: PathBuf },
    #[command(name = devices::POLLER_COMMAND, hide = true)]
    PollDevices,
    #[command(name = crate::run::WITNESS, hide = true)]
    SignalWitness,
}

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
    /// The group, by name or number, whose members see every user's jobs
    #[arg(long, value_name = "GROUP")]
    pub operators_group: Option<String>,
    /// Serve /metrics for Prometheus at ADDR, such as 0.0.0.0:9411, or at a bare port on the loopback interface
    #[arg(long, value_name = "ADDR", value_parser = settings::parse_address)]
    pub metrics_listen: Option<std::net::SocketAddr>,
}

#[derive(Args)]
pub struct Release {
    /// When the daemon takes the drivers back by itself, such as 90s or 1h [default: 10m]
    #[arg(long = "for", value_name = "TIME", value_parser = window)]
    pub lease: Option<Duration>,
    /// Give the drivers back now
    #[arg(long, conflicts_with_all = ["lease", "command"])]
    pub end: bool,
    /// Run this command once they are free, and give them back when it ends
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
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

#[derive(Subcommand)]
pub enum Query {
    /// List the node's devices, with what their drivers say
    Gpus {
        /// Show every reading, the XIDs and the processes
        #[arg(short, long)]
        long: bool,
        #[command(flatten)]
        form: Form,
    },
    /// List running jobs
    Jobs {
        /// Include jobs that have ended, those in the history too
        #[arg(short, long)]
        all: bool,
        /// Include the jobs that ended within the last stretch of this length, such as 90s, 5m or 2d
        #[arg(long, value_name = "TIME", value_parser = window)]
        since: Option<Duration>,
        /// Cover only each job's last stretch of this length
        #[arg(long, value_name = "TIME", value_parser = window)]
        window: Option<Duration>,
        #[command(flatten)]
        form: Form,
    },
    /// List running processes, with the call that each is in
    Ps {
        /// Include processes that have ended
        #[arg(short, long)]
        all: bool,
        /// Only this job's processes
        #[arg(long)]
        job: Option<String>,
        #[command(flatten)]
        form: Form,
    },
    /// List events: changes of verdict and of device health, device errors, stray processes
    Events(crate::events::Arguments),
}

#[derive(Args)]
pub struct Form {
    /// Print the answer as JSON
    #[arg(long)]
    pub json: bool,
}

/// An empty variable counts as unset.
pub fn runtime_dir(flag: Option<PathBuf>) -> Option<PathBuf> {
    let variable = std::env::var_os("GPUTALLY_RUNTIME_DIR").filter(|dir| !dir.is_empty());
    flag.or(variable.map(PathBuf::from))
}

/// A mistyped path would pass for a node without cards. A container may have no `/sys` at all.
pub fn sysfs(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.is_dir() || path.as_os_str() == "/sys" { Ok(path) } else { Err("there is no such folder") }
}

pub fn window(text: &str) -> Result<Duration, String> {
    let length = settings::parse_time(text)?;
    if length.is_zero() {
        Err("give a positive time, such as 30, 90s, 5m or 1h30m".to_owned())
    } else {
        Ok(length)
    }
}
