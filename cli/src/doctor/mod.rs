//! `gputally doctor`: checks the node's set-up, and names the cure for each fault.

mod daemon_link;
mod driver;
mod finding;
mod injection;
mod load;
mod node;
mod probe;
mod system;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use gputally_daemon::server;
use serde::Serialize;

use self::daemon_link::DaemonLink;
use self::finding::{Finding, Status};
pub use self::probe::{PROBE, Probe};
use crate::arguments::{self, Drivers};
use crate::view::text::{counted, paragraph};
use crate::{configure, print};

/// The checks, in the order in which [`run_checks`] runs them.
const CHECKS: [&str; 10] = [
    "configuration",
    "daemon",
    "sockets",
    "permissions",
    "cgroups",
    "kubernetes",
    "clock",
    "driver",
    "injection",
    "cupti",
];
/// The time that a check may take beyond its timeouts.
const CHECK_MARGIN: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 for a warning too, such as that no daemon is running
    #[arg(long)]
    strict: bool,
    /// Also run `gputally load` on these devices for a second, and compare its own account with the shim's
    #[arg(long, value_name = "DEVICES", num_args = 0..=1, default_missing_value = "all")]
    load: Option<String>,
    /// How long to wait for the daemon, a driver or a child
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = arguments::window)]
    timeout: Duration,
    /// The configuration file [default: /etc/gputally/gputally.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    drivers: Drivers,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Diagnosis {
    status: Status,
    checks: Vec<Check>,
}

/// The checks run on another thread, which is abandoned if a file system or a driver makes it hang.
pub fn main(mut arguments: Arguments, runtime_dir: Option<PathBuf>) -> Result<ExitCode> {
    arguments.timeout = arguments.timeout.min(Duration::from_secs(24 * 60 * 60));
    let (json, strict, limit) = (arguments.json, arguments.strict, arguments.timeout * 2 + CHECK_MARGIN);
    let names = CHECKS.into_iter().chain(arguments.load.is_some().then_some("load"));
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || run_checks(&arguments, runtime_dir, &|found| _ = sender.send(found)))?;

    let (mut checks, mut is_stuck) = (Vec::new(), false);
    for name in names {
        let finding = if is_stuck {
            Finding::skipped("an earlier check did not end")
        } else {
            receiver.recv_timeout(limit).unwrap_or_else(|_| {
                is_stuck = true;
                let cure = "look for a file system or a driver that hangs, with `dmesg` and `findmnt`";
                Finding::failed("the check did not end", cure)
            })
        };
        if !json {
            print::answer(format_finding(name, &finding).as_bytes())?;
        }
        checks.push(Check { name, finding });
    }
    if !is_stuck {
        // The channel closes once the private daemon's directory is gone.
        let _ = receiver.recv_timeout(CHECK_MARGIN);
    }

    let count = |status| checks.iter().filter(|check| check.finding.status == status).count() as u64;
    let (failures, warnings) = (count(Status::Failed), count(Status::Warning));
    let status = checks.iter().map(|check| check.finding.status).fold(Status::Ok, Status::max);
    let summary =
        [counted(failures, "failure", "failures"), counted(warnings, "warning", "warnings")].join(", ");
    let text = if json { print::json(&Diagnosis { status, checks })? } else { format!("\n{summary}\n") };
    print::answer(text.as_bytes())?;
    Ok(if failures > 0 || strict && warnings > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn run_checks(arguments: &Arguments, runtime_dir: Option<PathBuf>, report: &dyn Fn(Finding)) {
    let Arguments { timeout, config, drivers, .. } = arguments;
    let (finding, settings) = node::configuration(configure::file_in_force(config.as_deref()), drivers);
    report(finding);
    let runtime_dir = runtime_dir.or(settings.runtime_dir.clone());
    let runtime_dir = runtime_dir.as_deref().unwrap_or(Path::new(arguments::DEFAULT_RUNTIME_DIR));

    let (finding, answer) = node::daemon(runtime_dir, *timeout);
    report(finding);
    report(node::sockets(runtime_dir, answer.is_some()));

    let daemon_env = answer.as_ref().and_then(|node| node.surroundings.as_ref());
    let own = server::surroundings();
    report(system::permissions(&own, daemon_env));
    report(system::cgroups(daemon_env.unwrap_or(&own)));
    report(node::kubernetes(daemon_env));
    report(system::clock(&own, daemon_env));

    // The node's daemon does not use drivers that are named on this command line.
    let link = if answer.is_some() && drivers.sysfs.is_none() && drivers.nvml_library.is_none() {
        Ok(DaemonLink::of_node(runtime_dir, *timeout))
    } else {
        DaemonLink::private(settings.clone(), *timeout)
    };
    match &link {
        Ok(link) => {
            let (finding, nvidia) = driver::check(link, &settings.devices.sysfs);
            report(finding);
            let finding = injection::shim(link);
            let is_injected = finding.status != Status::Failed;
            report(finding);
            report(match settings.kubernetes.service_account {
                Some(_) => Finding::skipped("each pod has the CUPTI of its own image"),
                None if is_injected => injection::cupti(link, nvidia),
                None => Finding::skipped("injection fails"),
            });
        }
        Err(error) => {
            report(Finding::from_error("cannot start a private daemon", error));
            (0..2).for_each(|_| report(Finding::skipped("it needs a daemon")));
        }
    }
    if let Some(devices) = &arguments.load {
        report(load::check(devices, *timeout * 2));
    }
}

fn format_finding(name: &str, finding: &Finding) -> String {
    let status = finding.status.to_string();
    let status = if finding.status >= Status::Warning { status.to_uppercase() } else { status };
    let lead = format!("{status:8} {name:14} ");
    let cure = finding.cure.as_ref().map(|cure| paragraph(&format!("{:1$}Cure: ", "", lead.len()), cure));
    paragraph(&lead, &finding.detail) + &cure.unwrap_or_default()
}
