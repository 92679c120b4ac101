//! `gputally run`: one command under a private daemon.

mod inherited;
mod program;
mod relay;
mod signals;
mod stall;

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, anyhow, ensure};
use gputally_api::wire::with_fitted_advice;
use gputally_daemon::{Daemon, run_tag, server};
use gputally_model::secrets;
use gputally_proto::v1::{Job, Unseen, UnseenKind};
use tempfile::TempDir;
use tracing::Level;

use self::relay::Relay;
pub use self::relay::{SIGNAL_HELPER, shell_code, signal_helper};
use self::stall::StallWatch;
use crate::arguments::Run;
use crate::exports::{Exports, without_timelines};
use crate::{configure, inject, own_runs, print, view};

/// The statuses that `env` and `timeout` use for the same cases.
const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// The status after `--kill-on-stall`, which differs from `timeout`'s 124.
const STALLED: i32 = 123;

/// The longest path of a temporary directory under which a socket's path still fits.
const MAX_TMPDIR_BYTES: usize = 80;

pub fn main(run: &Run, node_dir: &Path) -> ExitCode {
    // Under a limit on file size, our own writes must fail rather than kill us.
    signals::set_ignored(libc::SIGXFSZ, true);
    print::log_from(Level::WARN);
    measure(run, node_dir).inspect_err(print::error).map_or(ExitCode::from(OWN_FAILURE), relay::end_like)
}

/// Fails only before the command has started; after that its status is the result.
fn measure(run: &Run, node_dir: &Path) -> Result<ExitStatus> {
    let (program, arguments) = run.command.split_first().context("no command was given")?;
    let mut environment = if level_off(run).is_some() { Vec::new() } else { inject::hooks()? };
    environment.extend(run.level.as_ref().map(|level| ("GPUTALLY_LEVEL", level.into())));
    if run.kill_on_stall && level_off(run).is_some() {
        ensure!(
            run.level.is_none(),
            "--kill-on-stall cannot see a stall at --level off; choose states or full"
        );
        print::warning("GPUTALLY_LEVEL is off, so --kill-on-stall cannot see a stall; add --level states");
    }
    let exports = Exports::check(run.json.as_deref(), run.html.as_deref(), run.talp.as_deref())?;
    let obstacle = level_off(run).or_else(|| program::obstacle(program));

    let mut relay = Relay::start();
    let dir = private_dir()?;
    environment.push(inject::sockets(Some(dir.path()), node_dir)?);
    environment.push(("GPUTALLY_RUN", run_tag().to_string().into()));
    let config = configure::private(run, dir.path())?;
    let identifier = server::Identifier::new(None, &config.settings);
    let daemon = Daemon::start(config)?;
    if let Some(status) = relay.pending_exit() {
        return Ok(status);
    }

    let mut command = Command::new(program);
    inherited::pass_on(command.args(arguments).envs(environment));
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(cannot_start(program, &error)),
    };
    daemon.name_run(child.id(), &secrets::command_line(&run.command));
    // The command is measured whether or not it can be queried.
    let _ = serve(&daemon, identifier);
    let (mut watch, pid) = (StallWatch::default(), child.id());
    let check = || {
        if run.kill_on_stall {
            watch.check(&daemon, pid)
        }
    };
    let status =
        relay.wait(&mut child, check, || daemon.cancel_run()).context("cannot wait for the command")?;
    if relay.was_cancelled(status) {
        daemon.cancel_run();
    }
    daemon.end_run(status);
    let status = if watch.report.is_some() { ExitStatus::from_raw(STALLED << 8) } else { status };

    let job =
        server::report(&daemon.finish()).context("the private daemon stopped early, so there is no report");
    match job {
        Ok(mut job) => {
            if let Some(Job { verdict, stacks, stacks_time, stacks_omitted_threads, .. }) = watch.report {
                job = with_fitted_advice(Job { verdict, stacks, stacks_time, stacks_omitted_threads, ..job });
            }
            let saw_nothing = job.unseen.iter().any(|unseen| unseen.kind() == UnseenKind::NoRuntime);
            let obstacle = obstacle.or_else(|| saw_nothing.then(|| program::openmp_obstacle(program))?);
            publish(job, obstacle, exports);
        }
        Err(error) => print::error(&error),
    }
    Ok(status)
}

/// Answers `top`, `ps`, `stacks` and `report` on a thread of its own, until the daemon stops.
fn serve(daemon: &Daemon, identifier: server::Identifier) -> Result<()> {
    let serving = server::serve(daemon.listen_api()?, None, daemon.handles().clone(), identifier);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("api".into()).spawn(move || runtime.block_on(serving))?;
    Ok(())
}

fn publish(mut job: Job, obstacle: Option<Unseen>, exports: Exports) {
    if let Some(obstacle) = obstacle {
        // The obstacle explains why no runtime was seen, so it replaces that note.
        job.unseen.retain(|unseen| unseen.kind() != UnseenKind::NoRuntime);
        job.unseen.insert(0, obstacle);
    } else if let Some(tool) = inject::other_cuda_tool() {
        let description = format!(
            "CUDA_INJECTION64_PATH names {}, so CUDA was not measured, and any time in its calls counts as \
             useful. Unset it to measure CUDA.",
            tool.display()
        );
        job.unseen.insert(0, Unseen { kind: UnseenKind::Adapter.into(), description });
    }
    let errors = exports.write(&job);
    print::aside(&format!("\n{}", view::report(&without_timelines(&job))));
    errors.iter().for_each(print::error);
}

fn level_off(run: &Run) -> Option<Unseen> {
    let level = run.level.clone().or_else(|| std::env::var("GPUTALLY_LEVEL").ok())?;
    let source = if run.level.is_some() { "--level" } else { "GPUTALLY_LEVEL" };
    (level == "off").then(|| Unseen {
        kind: UnseenKind::Level.into(),
        description: format!("{source} is off, so the command ran without the shim."),
    })
}

/// A new directory that only this user may enter, with a path that `GPUTALLY_SOCKETS` can carry.
pub fn private_dir() -> Result<TempDir> {
    let suits = |parent: &PathBuf| {
        let bytes = parent.as_os_str().as_bytes();
        parent.is_absolute() && bytes.len() <= MAX_TMPDIR_BYTES && !bytes.contains(&b':')
    };
    let mut dir = tempfile::Builder::new();
    dir.prefix(own_runs::DIRECTORY_PREFIX).permissions(Permissions::from_mode(0o700));
    let parents = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
    parents.into_iter().filter(suits).find_map(|parent| dir.tempdir_in(parent).ok()).context(
        "cannot create a directory in TMPDIR, /tmp, /var/tmp or /dev/shm; set TMPDIR to a short, writable path",
    )
}

fn cannot_start(program: &OsStr, error: &io::Error) -> ExitStatus {
    let (code, advice) = match error.kind() {
        ErrorKind::NotFound if program::locate(program).is_some_and(|path| path.exists()) => {
            (NOT_FOUND, "the file exists, so check the interpreter that it names")
        }
        ErrorKind::NotFound => (NOT_FOUND, "check its name and PATH"),
        _ => (NOT_EXECUTABLE, "check that it is a program that you may execute"),
    };
    print::error(&anyhow!("cannot run {}: {error}; {advice}", program.display()));
    ExitStatus::from_raw(i32::from(code) << 8)
}
