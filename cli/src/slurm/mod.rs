//! `gputally slurm`: the work of the hooks in `deploy/slurm`.

mod deliver;
mod notes;
mod report_file;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use gputally_daemon::{Settings, spool};

use self::notes::Spool;
use crate::arguments::DEFAULT_RUNTIME_DIR;
use crate::{configure, inject, print};

/// The longest that Slurm is kept waiting, whatever hangs.
const HOOK_TIMEOUT: Duration = Duration::from_millis(700);
/// The time limit of the background process that a hook starts to write reports.
const WORKER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Arguments {
    /// The configuration file [default: /etc/gputally/gputally.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    hook: Hook,
}

#[derive(Subcommand)]
enum Hook {
    /// Note the start of the job that Slurm's environment variables describe; root only
    Prolog,
    /// Print the lines that make Slurm put the shim into a task
    TaskProlog {
        /// The shim, where every task can read it
        #[arg(long, value_name = "FILE")]
        shim: PathBuf,
    },
    /// Note the job's end, and write its report; root only
    Epilog,
    /// Write the pending reports, such as those of jobs that ended while the daemon was down; root only
    Flush {
        /// Run apart from the hook, starting with this note
        #[arg(long, hide = true)]
        behind: Option<PathBuf>,
    },
    /// Close a spool that an earlier release left open to all users; for the packages' scripts
    #[command(hide = true)]
    Protect,
}

/// The node's settings, and where its daemon and spool are.
struct HookContext {
    config: Option<PathBuf>,
    settings: Settings,
    /// Why the configuration file could not be used. The settings are then the defaults.
    problem: Option<anyhow::Error>,
    runtime_dir: PathBuf,
}

pub fn start(Arguments { config, hook }: Arguments, runtime_dir: Option<PathBuf>) -> Result<()> {
    let limit = match &hook {
        Hook::Flush { behind: None } | Hook::Protect => Duration::MAX,
        Hook::Flush { .. } => {
            let _ = rustix::process::setsid();
            WORKER_TIMEOUT
        }
        _ => HOOK_TIMEOUT,
    };
    let is_worker = matches!(hook, Hook::Flush { behind: Some(_) });
    let (reply, answer) = mpsc::channel();
    thread::Builder::new().spawn(move || reply.send(HookContext::read(config, runtime_dir).run(hook)))?;
    match answer.recv_timeout(limit) {
        Ok(outcome) if is_worker => outcome.map_err(notes::with_time),
        Ok(outcome) => outcome,
        Err(_) if is_worker => Err(notes::with_time(anyhow!(
            "stopped after a minute, as when the report directory hangs; the next Epilog will go on"
        ))),
        Err(_) if limit == Duration::MAX => bail!("writing the reports failed"),
        Err(_) => Ok(()),
    }
}

impl HookContext {
    fn read(config: Option<PathBuf>, runtime_dir: Option<PathBuf>) -> Self {
        let (settings, problem) = match configure::node_settings(config.as_deref()) {
            Ok(settings) => (settings, None),
            Err(problem) => (Settings::default(), Some(problem)),
        };
        let runtime_dir = runtime_dir.or(settings.runtime_dir.clone()).unwrap_or(DEFAULT_RUNTIME_DIR.into());
        Self { config, settings, problem, runtime_dir }
    }

    fn run(mut self, hook: Hook) -> Result<()> {
        match hook {
            Hook::TaskProlog { shim } => {
                // The file that cannot be read may be one that turns injection off.
                if let Some(problem) = &self.problem {
                    print::warning(&format!("only tasks that set GPUTALLY_LEVEL get the shim: {problem:#}"));
                    self.settings.slurm.inject = false;
                }
                print::answer(&inject::task_prolog(&shim, &self.settings.slurm, &self.runtime_dir)?)
            }
            Hook::Prolog => self.in_spool(|spool| {
                spool.note_start()?;
                if spool.pending()?.is_empty() {
                    Ok(())
                } else {
                    self.spawn_flush(spool, Path::new("-")).map(drop)
                }
            }),
            Hook::Epilog => self.in_spool(|spool| {
                self.spawn_flush(spool, &spool.note_end()?)?.wait()?;
                Ok(())
            }),
            Hook::Protect if spool::location(&self.settings, &self.runtime_dir).exists() => {
                self.spool().map(drop)
            }
            Hook::Protect => Ok(()),
            Hook::Flush { behind } => {
                // The defaults could put the reports in the wrong place.
                self.problem.take().map_or(Ok(()), Err)?;
                deliver::flush(&self.runtime_dir, &self.settings.slurm, &self.spool()?, behind.as_deref())
            }
        }
    }

    fn spool(&self) -> Result<Spool> {
        ensure!(rustix::process::geteuid().is_root(), "only root can write Slurm's spool");
        Spool::open(spool::location(&self.settings, &self.runtime_dir))
    }

    /// Slurm discards a hook's output, so a failure goes into the spool's log too.
    fn in_spool(&self, work: impl FnOnce(&Spool) -> Result<()>) -> Result<()> {
        let spool = self.spool()?;
        work(&spool).inspect_err(|error| spool.log(error))
    }

    /// The background process leaves the hook's session and streams, or Slurm would wait for it or kill it.
    fn spawn_flush(&self, spool: &Spool, first: &Path) -> Result<process::Child> {
        let mut command = process::Command::new(env::current_exe()?);
        command.arg0("gputally").arg("--runtime-dir").arg(&self.runtime_dir);
        command.args(["slurm", "flush", "--behind"]).arg(first);
        command.args(self.config.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
        let log = spool.log_file().map_or_else(|_| Stdio::null(), Stdio::from);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.spawn().context("cannot start the process that writes reports")
    }
}
