//! `gputally gpus`, `jobs`, `ps` and `events`.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use gputally_api::fields::names;
use gputally_proto::v1 as pb;

use crate::arguments::{Form, window};
use crate::client::{Client, time_ago};
use crate::{events, job_name, print, view};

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
        /// Include the jobs that ended this recently, such as 90s, 5m or 2d
        #[arg(long, value_name = "TIME", value_parser = window)]
        since: Option<Duration>,
        /// Cover only the last TIME of each job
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
        #[arg(value_name = "JOB")]
        named: Option<String>,
        /// The same as JOB
        #[arg(long, conflicts_with = "named")]
        job: Option<String>,
        #[command(flatten)]
        form: Form,
    },
    /// List events: changes of verdict and of device health, device errors, stray processes
    Events(events::Arguments),
}

#[tokio::main(flavor = "current_thread")]
pub async fn start(query: Query, runtime_dir: &Path) -> Result<()> {
    let client = match query {
        Query::Jobs { .. } | Query::Ps { .. } => Client::connect_or_runs(runtime_dir).await?,
        _ => Client::connect(runtime_dir).await?,
    };
    client.warn_of_silent_run();
    let next_page_token = String::new();
    let text = match query {
        Query::Gpus { long, form } => {
            let mut devices = client.devices().await?;
            if form.json {
                print::json(&pb::ListDevicesResponse { devices, next_page_token })?
            } else {
                let ids = devices.iter_mut().flat_map(|it| {
                    let of_processes = it.processes.iter_mut().filter_map(|process| process.job_id.as_mut());
                    it.holder_job_ids.iter_mut().chain(&mut it.job_ids).chain(of_processes)
                });
                name_pods(&client, ids.collect(), false).await?;
                let view = if long { view::gpu_detail } else { view::gpus };
                view(&devices, &client.node().await?.backends)
            }
        }
        Query::Jobs { all, since, window, form } => {
            let request = pb::ListJobsRequest {
                include_ended: all || since.is_some(),
                ended_after: since.map(time_ago),
                window_seconds: window.map(|window| window.as_secs_f64()),
                ..Default::default()
            };
            let answer = client.jobs(&request).await?;
            print::warning(&answer.history_problem);
            if form.json { print::json(&answer)? } else { view::jobs(&answer.jobs, request.include_ended) }
        }
        Query::Events(arguments) => return events::start(client, runtime_dir, arguments).await,
        Query::Ps { all, named, job, form } => {
            let job = match named.or(job).filter(|job| !job.is_empty()) {
                Some(given) => job_name::resolve(&client, Some(&given)).await?,
                None => String::new(),
            };
            let mut processes = client.processes(all, &job).await?;
            if form.json {
                print::json(&pb::ListProcessesResponse { processes, next_page_token })?
            } else {
                name_pods(&client, processes.iter_mut().map(|it| &mut it.job_id).collect(), all).await?;
                view::ps(&processes, all)
            }
        }
    };
    print::answer(text.as_bytes())
}

/// Replaces pods' IDs with their names, for a table.
async fn name_pods(client: &Client, ids: Vec<&mut String>, include_ended: bool) -> Result<()> {
    if ids.iter().any(|id| id.starts_with("k8s:")) {
        let jobs = client.jobs(&pb::ListJobsRequest { include_ended, ..Default::default() }).await?.jobs;
        let by_id: HashMap<_, _> = jobs.iter().map(|job| (&job.id, names::job(job))).collect();
        for id in ids {
            by_id.get(id).inspect(|name| name.to_string().clone_into(id));
        }
    }
    Ok(())
}
