//! `gputally events`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use gputally_proto::v1::{GetJobRequest, ListEventsRequest, ListEventsResponse};

use crate::arguments::{self, Form};
use crate::client::{Client, time_ago};
use crate::{print, view};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Arguments {
    /// Only this job's events
    #[arg(long)]
    job: Option<String>,
    /// Only this device's events: its ID, UUID, PCI address or index
    #[arg(long, value_name = "ID")]
    device: Option<String>,
    /// Only the events of the last TIME, such as 90s, 5m or 2d
    #[arg(long, value_name = "TIME", value_parser = arguments::window)]
    since: Option<Duration>,
    /// Go on printing events as they come, across restarts of the daemon; with --json, one object a line
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    form: Form,
}

pub async fn start(mut client: Client, runtime_dir: &Path, arguments: Arguments) -> Result<()> {
    let mut request = ListEventsRequest {
        after_time: arguments.since.map(time_ago),
        job_id: arguments.job.unwrap_or_default(),
        device_id: arguments.device.unwrap_or_default(),
        ..ListEventsRequest::default()
    };
    let mut answer = client.events(&request).await?;
    print::warning(&answer.history_problem);
    request.device_id.clone_from(&answer.device_id);
    if answer.events.is_empty() {
        warn_of_unknown_names(&client, &request).await?;
    }
    if !arguments.follow {
        let text = match arguments.form.json {
            true => print::json(&answer)?,
            false if answer.events.is_empty() => "No events.\n".to_owned(),
            false => answer.events.iter().map(view::event).collect(),
        };
        return print::answer(text.as_bytes());
    }
    while print::has_reader() {
        for event in &answer.events {
            let line = if arguments.form.json { print::json_line(event)? } else { view::event(event) };
            print::answer(line.as_bytes())?;
        }
        request.after_sequence = answer.latest_sequence;
        let last_problem = answer.history_problem;
        answer = next(&mut client, runtime_dir, &request).await;
        if answer.history_problem != last_problem {
            print::warning(&answer.history_problem);
        }
    }
    Ok(())
}

/// A mistyped name must not pass for a job or a device to which nothing has happened.
async fn warn_of_unknown_names(client: &Client, request: &ListEventsRequest) -> Result<()> {
    let ListEventsRequest { job_id, device_id, .. } = request;
    let job = GetJobRequest { id: job_id.clone(), ..GetJobRequest::default() };
    if !job_id.is_empty()
        && let Err(error) = client.job(job).await
    {
        print::warning(&error.to_string());
    }
    if !device_id.is_empty() && client.devices().await?.iter().all(|device| device.id != *device_id) {
        print::warning(&format!("no device \"{device_id}\"; `gputally gpus --long` gives their IDs"));
    }
    Ok(())
}

/// Waits for the next answer, however long the daemon is down.
async fn next(client: &mut Client, runtime_dir: &Path, request: &ListEventsRequest) -> ListEventsResponse {
    let mut warned = false;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        match client.events(request).await {
            Ok(answer) => return answer,
            Err(_) if std::mem::replace(&mut warned, true) => {}
            Err(_) => print::warning("the daemon does not answer; waiting for it"),
        }
        if let Ok(fresh) = Client::connect(runtime_dir).await {
            *client = fresh;
        }
    }
}
