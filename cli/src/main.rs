//! The `gputally` command.

mod arguments;
mod client;
mod command_line;
mod configure;
mod daemon;
mod doctor;
mod events;
mod exports;
mod health;
mod html;
mod inject;
mod job_name;
mod load;
mod merge;
mod nri;
mod output;
mod own_runs;
mod package_files;
mod print;
mod query;
mod release;
mod report;
mod run;
mod scheduling;
mod slurm;
mod stacks;
mod systemd;
mod talp;
mod top;
mod view;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::command_line::{Command, CommandLine};

fn main() -> ExitCode {
    let CommandLine { runtime_dir, command } = CommandLine::parse();
    let runtime_dir = arguments::runtime_dir(runtime_dir);
    let node_dir = || configure::node_dir(runtime_dir.clone());
    let outcome = match command {
        Command::Run(run) => return run::main(&run, &node_dir()),
        Command::Daemon(daemon) => daemon::start(daemon, runtime_dir),
        Command::Env => env(&node_dir()),
        Command::Report(report) => report::start(*report, runtime_dir),
        Command::Stacks(stacks) => stacks::start(&stacks, &node_dir()),
        Command::Top(top) => return status(top::start(&top, &node_dir())),
        Command::Query(query) => query::start(query, &node_dir()),
        Command::Release(release) => return status(release::start(release, &node_dir())),
        Command::Doctor(doctor) => return status(doctor::main(doctor, runtime_dir)),
        Command::Load(load) => return status(load::start(&load)),
        Command::DoctorProbe(probe) => probe.main(),
        Command::Slurm(hook) => slurm::start(hook, runtime_dir),
        Command::Health => return health::start(&node_dir()),
        Command::NriPlugin(plugin) => nri::start(plugin, &node_dir()),
        Command::PodReports(task) => merge::kubectl::answer(task, &node_dir()),
        Command::Scheduling(command) => scheduling::start(command, &node_dir()),
        Command::PackageFiles { directory } => package_files::write(&directory),
        Command::PollDevices => return gputally_daemon::poller_main(),
        Command::LookUpPlaces => return gputally_daemon::lookup_main(),
        Command::Demangle => return gputally_daemon::demangle_main(),
        Command::WalkStacks => return gputally_daemon::stacks_main(),
        Command::NodeReport(task) => merge::srun::answer(task, &node_dir()),
        Command::SignalHelper => run::signal_helper().map_err(Into::into),
    };
    status(outcome.map(|()| ExitCode::SUCCESS))
}

fn status(outcome: Result<ExitCode>) -> ExitCode {
    outcome.inspect_err(print::error).unwrap_or(ExitCode::FAILURE)
}

fn env(runtime_dir: &Path) -> Result<()> {
    let mut environment = inject::hooks()?;
    if runtime_dir != Path::new(arguments::DEFAULT_RUNTIME_DIR) {
        environment.push(inject::sockets(None, runtime_dir)?);
    }
    print::answer(&inject::exports(&environment)?)
}
