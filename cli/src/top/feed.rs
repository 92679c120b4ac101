//! Asks the daemon, on a thread of its own, so that keys work whatever hangs.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gputally_proto::v1 as pb;
use tokio::sync::{mpsc, watch};

use crate::client::{Client, time_ago};
use crate::query;
use crate::view::gpus::current;

/// The stretch that the figures cover, when they are not for the whole job.
const RECENT_SECONDS: f64 = 60.0;
/// The stretch from which a device that no driver reads is told to be busy.
const NOW_SECONDS: f64 = 2.0;
const ENDED_WITHIN: Duration = Duration::from_secs(60 * 60);
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq)]
pub struct Wish {
    pub job: Option<String>,
    pub with_ended: bool,
    pub recent: bool,
}

#[derive(Default)]
pub struct Sample {
    /// It comes at the interval, and not because the wish has changed.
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

type Ends = (watch::Sender<Wish>, mpsc::Receiver<Result<Sample>>);

pub fn start(runtime_dir: &Path, interval: Duration, wish: Wish) -> Result<Ends> {
    let ((wishes, mut wished), (tell, samples)) = (watch::channel(wish), mpsc::channel(1));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let runtime_dir = runtime_dir.to_owned();
    let mut follow = async move || {
        let (mut client, mut users, mut ticks) = (None, HashMap::new(), tokio::time::interval(interval));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_tick = tokio::select! {
                _ = ticks.tick() => true,
                Ok(()) = wished.changed() => false,
            };
            let wish = wished.borrow_and_update().clone();
            let asked = async {
                let open = match client.take() {
                    Some(open) => open,
                    None => Client::connect(&runtime_dir).await.map_err(|_| anyhow!("it is not running"))?,
                };
                let sample = sample(&open, &wish).await.map_err(|_| anyhow!("the connection broke"))?;
                client = Some(open);
                Ok(sample)
            };
            let answer = tokio::time::timeout(PATIENCE, asked)
                .await
                .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
            let answer = answer.map(|sample| {
                for job in &sample.jobs {
                    users.entry(job.uid).or_insert_with(|| user_name(job.uid));
                }
                Sample { is_tick, users: users.clone(), ..sample }
            });
            if tell.send(answer).await.is_err() {
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(follow()))?;
    Ok((wishes, samples))
}

fn user_name(uid: u32) -> String {
    nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

async fn sample(client: &Client, wish: &Wish) -> Result<Sample> {
    let (devices, window_seconds) = (query::devices(client).await?, wish.recent.then_some(RECENT_SECONDS));
    let (include_ended, ended_after) = (wish.with_ended, Some(time_ago(ENDED_WITHIN)));
    let request = pb::ListJobsRequest { include_ended, ended_after, window_seconds, ..Default::default() };
    let jobs = query::jobs(client, &request).await?.jobs;
    let is_unread =
        |device: &pb::Device| current(&device.utilization).is_none() && !device.job_ids.is_empty();
    let traced = if devices.iter().any(is_unread) { traced(client).await? } else { HashMap::new() };
    let open = match &wish.job {
        Some(id) => Some((id.clone(), job(client, id, window_seconds).await)),
        None => None,
    };
    // Last, so that a daemon that dies meanwhile is an outage, and not an error in place of the open job.
    let node = client.call(async |service| service.get_node(pb::GetNodeRequest {}).await).await?.node;
    Ok(Sample { node: node.unwrap_or_default(), devices, jobs, traced, open, ..Sample::default() })
}

async fn traced(client: &Client) -> Result<HashMap<String, f64>> {
    let request = pb::ListJobsRequest { window_seconds: Some(NOW_SECONDS), ..Default::default() };
    let mut busy = HashMap::<_, f64>::new();
    for device in query::jobs(client, &request).await?.jobs.into_iter().flat_map(|job| job.devices) {
        if let Some(time) = device.complete.filter(|time| time.seconds > 0.0) {
            let sum = busy.entry(device.device_id).or_default();
            *sum = (*sum
                + (time.kernel_seconds + time.collective_seconds + time.copy_seconds) / time.seconds)
                .min(1.0);
        }
    }
    Ok(busy)
}

/// With its running processes' threads, which a report leaves out.
pub async fn job(client: &Client, id: &str, window_seconds: Option<f64>) -> Result<pb::Job> {
    let request = pb::GetJobRequest { id: id.to_owned(), window_seconds, ..Default::default() };
    let answer = client.call(async |service| service.get_job(request).await).await?;
    let mut job = answer.job.context("the daemon's answer has no job")?;
    let running = query::processes(client, false, id).await?;
    let mut threads: HashMap<_, _> =
        running.into_iter().map(|process| (process.pid, process.threads)).collect();
    for process in job.processes.iter_mut().filter(|process| process.end_time.is_none()) {
        process.threads = threads.remove(&process.pid).unwrap_or_default();
    }
    Ok(job)
}
