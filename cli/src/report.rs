//! `gputally report`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use gputally_api::merge::{Origin, merge};
use gputally_proto::v1::{GetJobRequest, Job};

use crate::arguments::{self, Form};
use crate::client::Client;
use crate::exports::{Exports, without_timelines};
use crate::merge::{files, kubectl, pods, remote, srun};
use crate::{configure, job_name, print, view};

#[derive(Args)]
#[group(id = "report")]
pub struct Arguments {
    /// The job's ID, as `gputally jobs` shows it, or its number, or its start; for Kubernetes, NAMESPACE/POD or NAMESPACE/GROUP [default: your latest job]
    job: Option<String>,
    /// Cover only the job's last stretch of this length, such as 30, 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = arguments::window)]
    window: Option<Duration>,
    /// Add the job's course through time, in slices that coarsen with age
    #[arg(long)]
    timeline: bool,
    /// Also write the report to FILE, as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the report to FILE, for TALP-Pages
    #[arg(long, value_name = "FILE", conflicts_with = "window")]
    talp: Option<PathBuf>,
    #[command(flatten)]
    form: Form,
    /// Merge the nodes' reports in DIR, as Slurm's Epilog writes them; needs no daemon
    #[arg(long, value_name = "DIR", conflicts_with_all = ["window", "timeline"], help_heading = "Other nodes")]
    merge: Option<PathBuf>,
    /// Ask all nodes of a running Slurm job through srun, or of a Kubernetes cluster through kubectl, and merge their answers; needs no certificate
    #[arg(long, requires = "job", conflicts_with_all = ["merge", "nodes", "timeline"], help_heading = "Other nodes")]
    all_nodes: bool,
    /// Print every table of a job with more than 16 nodes, and not a summary
    #[arg(long, help_heading = "Other nodes")]
    long: bool,
    #[command(flatten)]
    remote: remote::Arguments,
}

pub fn start(arguments: Arguments, runtime_dir: Option<PathBuf>) -> Result<()> {
    let exports = Exports::check(None, arguments.html.as_deref(), arguments.talp.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let job = runtime.block_on(find(&arguments, runtime_dir));
    // A look-up of a node's name may still hang.
    runtime.shutdown_background();
    let job = job?;
    let shown = if arguments.timeline { &job } else { &*without_timelines(&job) };
    let text = match arguments.form.json {
        true => print::json(shown)?,
        false if shown.nodes.len() > view::MANY_NODES && !arguments.long => view::summary(shown),
        false => view::report(shown),
    };
    let printed = print::answer(text.as_bytes());
    print::errors(exports.write(&job)).and(printed)
}

async fn find(arguments: &Arguments, runtime_dir: Option<PathBuf>) -> Result<Job> {
    let request = GetJobRequest {
        id: arguments.job.clone().unwrap_or_default(),
        window_seconds: arguments.window.map(|window| window.as_secs_f64()),
        include_timeline: arguments.timeline,
        // Timelines are not merged.
        include_process_timelines: (arguments.timeline && arguments.form.json || arguments.html.is_some())
            && arguments.remote.nodes.is_none(),
    };
    let (id, remote) = (&request.id, &arguments.remote);
    let of_pods =
        |nodes| pods::joined(id, nodes)?.with_context(|| format!("no node has a pod or a group {id}"));
    if let Some(dir) = &arguments.merge {
        merge(files::read(dir, arguments.job.as_deref())?, Origin::Files)
    } else if arguments.all_nodes && pods::is_pod_name(id) {
        of_pods(kubectl::ask(&request, remote.timeout).await?)
    } else if arguments.all_nodes {
        merge(srun::ask(&request, remote.timeout, runtime_dir.as_deref()).await?, Origin::Daemons)
    } else if let Some(list) = &remote.nodes {
        ensure!(arguments.job.is_some(), "--nodes needs the job's whole ID");
        match pods::is_pod_name(id) {
            true => of_pods(remote::ask_for_pods(list, remote, &request).await?),
            false => merge(remote::ask(list, remote, &request).await?, Origin::Daemons),
        }
    } else {
        let client = Client::connect_or_runs(&configure::node_dir(runtime_dir)).await?;
        client.warn_of_silent_run();
        if pods::is_pod_name(id)
            && let Some(job) =
                pods::joined(id, vec![(String::new(), Ok(pods::on_node(&client, &request).await?))])?
        {
            return Ok(job);
        }
        let id = job_name::resolve(&client, arguments.job.as_deref()).await?;
        client.job(GetJobRequest { id, ..request }).await
    }
}
