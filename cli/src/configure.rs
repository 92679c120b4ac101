//! Joins the configuration file, the flags and the defaults.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gputally_daemon::server::group_id;
use gputally_daemon::settings::{AmdBackend, File};
use gputally_daemon::{Config, Mode, Settings};

use crate::arguments::{self, DEFAULT_RUNTIME_DIR, Drivers};
use crate::print;

const NODE_FILE: &str = "/etc/gputally/gputally.toml";
const DEFAULT_STATE_DIR: &str = "/var/lib/gputally";

/// The runtime directory of the node's daemon. Errors in the node's file are left for the daemon to report.
pub fn node_dir(given: Option<PathBuf>) -> PathBuf {
    let from_file = || File::read(Path::new(NODE_FILE)).ok()?.settings.runtime_dir;
    given.or_else(from_file).unwrap_or_else(|| DEFAULT_RUNTIME_DIR.into())
}

/// The file that is named, else the node's if there is one.
pub fn file_in_force(named: Option<&Path>) -> Option<&Path> {
    // If the check itself fails, assume that the file exists, so that reading it reports the error.
    named.or_else(|| Some(Path::new(NODE_FILE)).filter(|path| path.try_exists().unwrap_or(true)))
}

/// The settings in the file in force, or the file's first problem.
pub fn node_settings(named: Option<&Path>) -> Result<Settings> {
    let file = file_in_force(named).map_or_else(|| Ok(File::default()), File::read);
    Ok(file.map_err(|mut problems| problems.remove(0))?.settings)
}

/// The configuration of the node's daemon.
pub fn service(flags: &arguments::Daemon, runtime_dir: Option<PathBuf>) -> Result<(Config, Option<u32>)> {
    let file = read(file_in_force(flags.config.as_deref()))?;
    let mut settings = with_drivers(&file, &flags.drivers)?;

    let operators = match (&flags.operators_group, &settings.operators_group) {
        (Some(group), _) => Some(group_id(group)?),
        (None, Some(group)) => Some(group_id(group).map_err(|error| file.problem("operators_group", error))?),
        (None, None) => None,
    };
    if let Some(user) = settings.jobs.flux_user.as_ref().filter(|_| settings.jobs.flux_uid().is_none()) {
        let cause = format!("there is no user \"{user}\"; name the owner of Flux's system instance");
        return Err(file.problem("jobs.flux_user", cause).into());
    }
    settings.operators_group = flags.operators_group.clone().or(settings.operators_group);
    settings.node_name = flags.node_name.clone().or(settings.node_name);
    settings.metrics.listen = flags.metrics_listen.or(settings.metrics.listen);

    let runtime_dir = runtime_dir.or(settings.runtime_dir).unwrap_or_else(|| DEFAULT_RUNTIME_DIR.into());
    let is_default = runtime_dir == Path::new(DEFAULT_RUNTIME_DIR);
    let usual = if is_default { Path::new(DEFAULT_STATE_DIR) } else { &runtime_dir };
    let state_dir = flags.state_dir.clone().or(settings.state_dir).unwrap_or_else(|| usual.into());
    (settings.runtime_dir, settings.state_dir) = (Some(runtime_dir.clone()), Some(state_dir.clone()));
    Ok((Config { runtime_dir, state_dir: Some(state_dir), settings, mode: Mode::Service }, operators))
}

/// The configuration of the private daemon of `gputally run`.
pub fn private(run: &arguments::Run, runtime_dir: &Path) -> Result<Config> {
    let mut settings = with_drivers(&read(run.config.as_deref())?, &run.drivers)?;
    settings.verdicts.stall_after = run.stall_after.unwrap_or(settings.verdicts.stall_after);
    Ok(private_from(settings, runtime_dir))
}

/// A private daemon with the drivers and thresholds of these settings.
pub fn private_from(Settings { devices, verdicts, .. }: Settings, runtime_dir: &Path) -> Config {
    let settings = Settings { devices, verdicts, ..Settings::default() };
    Config { runtime_dir: runtime_dir.into(), state_dir: None, settings, mode: Mode::Private }
}

/// Reads a configuration file. Prints each problem but the last, which becomes the error.
fn read(path: Option<&Path>) -> Result<File> {
    path.map_or_else(|| Ok(File::default()), File::read).or_else(|problems| {
        print::errors(problems.into_iter().map(Into::into).collect())?;
        bail!("the configuration file is not valid")
    })
}

pub fn with_drivers(file: &File, flags: &Drivers) -> Result<Settings> {
    let mut settings = file.settings.clone();
    let devices = &mut settings.devices;
    let from_file =
        || arguments::sysfs(devices.sysfs.clone()).map_err(|it| file.problem("devices.sysfs", it));
    devices.sysfs = flags.sysfs.clone().map_or_else(from_file, Ok)?;
    devices.nvml_library = flags.nvml_library.clone().or(devices.nvml_library.take());
    if devices.amd_backend == AmdBackend::RocmSmi && !cfg!(feature = "rocm-smi") {
        let cause = r#"this build has no ROCm SMI; choose "sysfs", or build with `--features rocm-smi`"#;
        return Err(file.problem("devices.amd_backend", cause).into());
    }
    Ok(settings)
}
