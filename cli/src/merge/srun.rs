//! Asks the daemons of a running Slurm job's nodes, through a step of that job.
//!
//! `srun` mixes its tasks' output and splits long lines. So each task prints its answer as short lines of Base64,
//! each with the node's name.

use std::collections::HashMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use gputally_api::merge::Answer;
use gputally_daemon::hostlist;
use gputally_proto::v1::{GetJobRequest, Job};
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::client::Client;
use crate::{arguments, print};

/// The subcommand that each task runs.
pub const TASK_COMMAND: &str = "node-report";
/// The first word of an answer's lines, since a site's TaskProlog can print others.
const MARK: &str = "gputally-report";
/// A multiple of 3, so that only the last line is padded.
const BYTES_A_LINE: usize = 600;
/// How long `srun` has to end its step once it is told to.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// The options for a step with one small task on each node, beside the job's own steps.
const STEP_OPTIONS: &str = "--overlap --ntasks-per-node=1 --cpus-per-task=1 --cpu-bind=none --gres=none --mpi=none \
    --job-name=gputally --chdir=/ --input=none --kill-on-bad-exit=0 --wait=0 --quiet";
/// The variables that lead to a cluster. All others of Slurm's would shape the step like the caller's own job.
const KEPT_VARIABLES: [&str; 3] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"];

/// Without a `runtime_dir`, each node's configuration says where its daemon is.
pub async fn ask(
    request: &GetJobRequest,
    timeout: Duration,
    runtime_dir: Option<&Path>,
) -> Result<Vec<Answer>> {
    let number = request.id.strip_prefix("slurm:").unwrap_or(&request.id);
    ensure!(
        number.parse::<u32>().is_ok(),
        "--all-nodes needs a Slurm job's number, as in slurm:1234, or NAMESPACE/NAME, not \"{}\"; for other jobs use --nodes",
        request.id
    );
    let nodes = nodes_of(number, timeout).await?;
    let mut srun = slurm_command("srun");
    let count = nodes.len();
    srun.args([format!("--jobid={number}"), format!("--nodes={count}"), format!("--ntasks={count}")]);
    srun.args(STEP_OPTIONS.split(' '));
    // A node may lack this file and have gputally elsewhere. A step that failed would show in the job's accounting.
    srun.args(["/bin/sh", "-c", r#"own=$0; [ -x "$own" ] || own=gputally; "$own" "$@"; exit 0"#]);
    srun.arg(env::current_exe()?).args([TASK_COMMAND, &format!("slurm:{number}")]);
    srun.args(request.window_seconds.map(|seconds| format!("--window={seconds}")));
    srun.envs(runtime_dir.map(|directory| ("GPUTALLY_RUNTIME_DIR", directory)));
    let output = run(srun.env("GPUTALLY_LEVEL", "off"), "srun", timeout).await?;

    let mut texts = HashMap::<_, String>::new();
    for (node, part) in output.text.lines().filter_map(|line| line.strip_prefix(MARK)?.trim().split_once(' '))
    {
        texts.entry(node).or_default().push_str(part);
    }
    let answer = |node: String| {
        let answer = match texts.get(&*node) {
            Some(text) => decode(text).unwrap_or_else(|| Err("its answer was cut short".into())),
            None => Err(output.problem.clone()),
        };
        (node, answer)
    };
    Ok(nodes.into_iter().map(answer).collect())
}

fn decode(text: &str) -> Option<Result<Job, String>> {
    serde_json::from_slice(&BASE64_STANDARD.decode(text).ok()?).ok()
}

async fn nodes_of(number: &str, timeout: Duration) -> Result<Vec<String>> {
    let mut squeue = slurm_command("squeue");
    squeue.args(["--noheader", "--states=all", "--format=%A %T %N", "--jobs", number]);
    let output = run(&mut squeue, "squeue", timeout).await?;
    ensure!(output.succeeded, "Slurm does not tell of job {number}: {}", output.problem);
    // An array's number lists all of its tasks.
    let row =
        output.text.lines().find_map(|line| line.strip_prefix(number)?.strip_prefix(' ')?.split_once(' '));
    match row {
        Some(("RUNNING", list)) => hostlist::expand(list),
        Some((state, _)) => bail!(
            "job {number} is {}, so no step can be started in it; for an ended job use --merge",
            state.to_lowercase()
        ),
        None => bail!("Slurm lists no job {number}; for an ended job use --merge"),
    }
}

fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let is_slurms = ["SLURM_", "SRUN_", "SQUEUE_"]
            .iter()
            .any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()));
        if is_slurms && !KEPT_VARIABLES.iter().any(|kept| name == *kept) {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

struct Output {
    text: String,
    succeeded: bool,
    /// Why an answer may be missing from the text.
    problem: String,
}

/// Gives what the command has printed by its end, or by the `timeout`.
async fn run(command: &mut Command, name: &str, timeout: Duration) -> Result<Output> {
    let mut child =
        command.spawn().with_context(|| format!("--all-nodes needs Slurm's {name} on the PATH"))?;
    let (mut out, mut err) = child.stdout.take().zip(child.stderr.take()).context("a pipe is missing")?;
    let (mut text, mut errors) = (Vec::new(), Vec::new());
    let finish = async {
        futures_util::future::try_join(out.read_to_end(&mut text), err.read_to_end(&mut errors)).await?;
        io::Result::Ok(child.wait().await?.success())
    };
    let (succeeded, problem) = match tokio::time::timeout(timeout, finish).await {
        Ok(succeeded) => {
            let errors = String::from_utf8_lossy(&errors);
            (succeeded?, errors.lines().next().unwrap_or("it gave no answer").to_owned())
        }
        Err(_) => {
            // Killing srun outright would leave its step behind.
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                rustix::process::kill_process(pid, Signal::TERM)?;
                let _ = tokio::time::timeout(STOP_TIMEOUT, child.wait()).await;
            }
            (false, format!("no answer within {}", humantime::format_duration(timeout)))
        }
    };
    Ok(Output { text: String::from_utf8_lossy(&text).into_owned(), succeeded, problem })
}

#[derive(Args)]
pub struct Task {
    job: String,
    #[arg(long, value_parser = arguments::window)]
    window: Option<Duration>,
}

impl Task {
    pub fn request(self) -> GetJobRequest {
        GetJobRequest {
            id: self.job,
            window_seconds: self.window.map(|it| it.as_secs_f64()),
            ..Default::default()
        }
    }
}

/// Prints this node's report, or why there is none.
pub fn answer(task: Task, runtime_dir: &Path) -> Result<()> {
    let node =
        env::var("SLURMD_NODENAME").context("only `gputally report --all-nodes` starts this command")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(async { Client::connect(runtime_dir).await?.job(task.request()).await });
    let json = serde_json::to_vec(&report.map_err(|error| format!("{error:#}")))?;
    let lines =
        json.chunks(BYTES_A_LINE).map(|part| format!("{MARK} {node} {}\n", BASE64_STANDARD.encode(part)));
    print::answer(lines.collect::<String>().as_bytes())
}
