//! `gputally stacks`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use gputally_api::wire::decode_stacks;
use gputally_proto::v1::{GetStacksRequest, GetStacksResponse};

use crate::arguments::Form;
use crate::client::{Client, Service};
use crate::{job_name, print, view};

/// A reading takes at most 50 s, and may have to wait for another.
const TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Args)]
#[group(id = "stacks")]
pub struct Arguments {
    /// The job's ID, as `gputally jobs` shows it, or its number, or its start [default: your latest job]
    job: Option<String>,
    /// Show every frame of every thread
    #[arg(short, long)]
    long: bool,
    #[command(flatten)]
    form: Form,
}

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: &Arguments, runtime_dir: &Path) -> Result<()> {
    let client = Client::connect_or_runs(runtime_dir).await?;
    client.warn_of_silent_run();
    let answer = ask(&client, arguments.job.as_deref()).await?;
    let text = if arguments.form.json { print::json(&answer)? } else { text(answer, arguments.long) };
    print::answer(text.as_bytes())
}

pub async fn ask(client: &Client, job: Option<&str>) -> Result<GetStacksResponse> {
    // A daemon that hangs is noticed by this, well before the reading's own limit.
    let job_id = job_name::resolve(client, job).await?;
    client.holder(&job_id).await.call_within(TIMEOUT, Service::get_stacks, GetStacksRequest { job_id }).await
}

pub fn text(answer: GetStacksResponse, is_full: bool) -> String {
    match decode_stacks(answer) {
        Some(stacks) if stacks.groups.is_empty() => "The job has no process on this node.\n".into(),
        Some(stacks) => view::stacks::stacks(&stacks, is_full),
        None => {
            "The job has ended, and no stacks were kept: they are only for a job that was held up.\n".into()
        }
    }
}
