//! Polls the daemon on a thread of its own, so that keys work even while the daemon hangs.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use gputally_api::fields::device::BUSY;
use gputally_api::fields::job_device::traced_utilization;
use gputally_proto::v1 as pb;
use tokio::sync::{mpsc, watch};

use crate::client::{Client, time_ago};

/// The window that the figures cover when they are not for the whole job.
const RECENT_SECONDS: f64 = 60.0;
/// The window of the jobs' traces that gives the utilisation of a GPU that no driver reads.
const TRACE_SECONDS: f64 = 2.0;
const ENDED_WITHIN: Duration = Duration::from_secs(60 * 60);
const TIMEOUT: Duration = Duration::from_secs(3);

/// What the screen needs from the daemon.
#[derive(Clone, Default, PartialEq)]
pub struct Query {
    pub job: Option<String>,
    pub with_ended: bool,
    pub recent: bool,
}

#[derive(Default)]
pub struct Sample {
    /// Whether the sample came at the regular interval, rather than because the query changed.
    pub is_tick: bool,
    pub node: pb::Node,
    pub devices: Vec<pb::Device>,
    pub jobs: Vec<pb::Job>,
    /// The busy share of the devices that no driver reads, by the jobs' own traces.
    pub traced: HashMap<String, f64>,
    pub users: HashMap<u32, String>,
    /// The ID that was asked for, and that job with its processes' threads.
    pub open: Option<(String, Result<pb::Job>)>,
}

impl Sample {
    /// A GPU's utilisation from its driver, else from the jobs' traces.
    pub fn busy(&self, device: &pb::Device) -> Option<f64> {
        BUSY.value(device).or_else(|| self.traced.get(&device.id).copied())
    }

    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }
}

type Channels = (watch::Sender<Query>, mpsc::Receiver<Result<Sample>>);

pub fn start(runtime_dir: &Path, interval: Duration, query: Query) -> Result<Channels> {
    let ((queries, mut latest_query), (sender, samples)) = (watch::channel(query), mpsc::channel(1));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let runtime_dir = runtime_dir.to_owned();
    let mut follow = async move || {
        let (mut client, mut users, mut ticks) = (None, HashMap::new(), tokio::time::interval(interval));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_tick = tokio::select! {
                _ = ticks.tick() => true,
                Ok(()) = latest_query.changed() => false,
            };
            let query = latest_query.borrow_and_update().clone();
            let poll = async {
                let open = match client.take() {
                    Some(open) => open,
                    None => Client::connect_or_runs(&runtime_dir)
                        .await
                        .map_err(|_| anyhow!("it is not running"))?,
                };
                let sample = sample(&open, &query).await.map_err(|_| anyhow!("the connection broke"))?;
                client = Some(open).filter(|open| !open.is_of_runs());
                Ok(sample)
            };
            let answer = tokio::time::timeout(TIMEOUT, poll).await;
            let answer = answer.unwrap_or_else(|_| Err(anyhow!("it does not answer"))).map(|sample| {
                for job in &sample.jobs {
                    users.entry(job.uid).or_insert_with(|| user_name(job.uid));
                }
                Sample { is_tick, users: users.clone(), ..sample }
            });
            if sender.send(answer).await.is_err() {
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(follow()))?;
    Ok((queries, samples))
}

fn user_name(uid: u32) -> String {
    nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

async fn sample(client: &Client, query: &Query) -> Result<Sample> {
    let (devices, window_seconds) = (client.devices().await?, query.recent.then_some(RECENT_SECONDS));
    let (include_ended, ended_after) = (query.with_ended, Some(time_ago(ENDED_WITHIN)));
    let request = pb::ListJobsRequest { include_ended, ended_after, window_seconds, ..Default::default() };
    let jobs = client.jobs(&request).await?.jobs;
    let is_unread = |device: &pb::Device| BUSY.value(device).is_none() && !device.job_ids.is_empty();
    let latest = pb::ListJobsRequest { window_seconds: Some(TRACE_SECONDS), ..Default::default() };
    let latest = if devices.iter().any(is_unread) { client.jobs(&latest).await?.jobs } else { Vec::new() };
    let traced = traced_utilization(&latest);
    let open = match &query.job {
        Some(id) => Some((id.clone(), job(client, id, window_seconds).await)),
        None => None,
    };
    // GetNode comes last, so that a daemon that dies meanwhile is an outage, and not an error in place of the open job.
    Ok(Sample { node: client.node().await?, devices, jobs, traced, open, ..Sample::default() })
}

/// A job's report, with the threads of its running processes added.
async fn job(client: &Client, id: &str, window_seconds: Option<f64>) -> Result<pb::Job> {
    let request = pb::GetJobRequest { id: id.to_owned(), window_seconds, ..Default::default() };
    let mut job = client.job(request).await?;
    let running = client.processes(false, id).await?;
    let mut threads: HashMap<_, _> =
        running.into_iter().map(|process| (process.pid, process.threads)).collect();
    for process in job.processes.iter_mut().filter(|process| process.end_time.is_none()) {
        process.threads = threads.remove(&process.pid).unwrap_or_default();
    }
    Ok(job)
}
