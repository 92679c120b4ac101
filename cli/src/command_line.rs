//! The whole command line. Each subcommand's options are in its own module, or in `arguments`.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use gputally_daemon::{DEMANGLE_COMMAND, LOOKUP_COMMAND, POLLER_COMMAND, STACKS_COMMAND};

use crate::arguments::{Daemon, Run};
use crate::query::Query;
use crate::release::Release;

#[derive(Parser)]
#[command(version, about)]
pub struct CommandLine {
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
    /// Show where a job's threads are in their code, Python or native, without stopping them
    Stacks(crate::stacks::Arguments),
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
    /// Check the GPUs' health, as node-problem-detector asks: exit with 0 if well, 1 for a fault, 2 if unknown
    Health,
    /// Put a known load on GPUs, through CUDA or OpenCL, and print its own account
    Load(crate::load::Arguments),
    /// Do the work of Slurm's Prolog, TaskProlog and Epilog
    Slurm(crate::slurm::Arguments),
    /// Have the container runtime put the shim into Kubernetes pods; the Helm chart runs this
    NriPlugin(crate::nri::Arguments),
    #[command(name = crate::merge::kubectl::TASK_COMMAND, hide = true)]
    PodReports(crate::merge::srun::Task),
    #[command(name = crate::doctor::PROBE, hide = true)]
    DoctorProbe(crate::doctor::Probe),
    #[command(hide = true)]
    PackageFiles { directory: PathBuf },
    #[command(name = POLLER_COMMAND, hide = true)]
    PollDevices,
    #[command(name = LOOKUP_COMMAND, hide = true)]
    LookUpPlaces,
    #[command(name = DEMANGLE_COMMAND, hide = true)]
    Demangle,
    #[command(name = STACKS_COMMAND, hide = true)]
    WalkStacks,
    #[command(name = crate::merge::srun::TASK_COMMAND, hide = true)]
    NodeReport(crate::merge::srun::Task),
    #[command(name = crate::run::SIGNAL_HELPER, hide = true)]
    SignalHelper,
}
