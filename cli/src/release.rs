//! `gputally release`.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use gputally_proto::v1 as pb;

use crate::arguments::window;
use crate::client::{Client, Service};
use crate::view::text::time;
use crate::{print, run};

#[derive(Args)]
pub struct Release {
    /// When the daemon takes the drivers back by itself, such as 90s or 1h [default: 10m]
    #[arg(long = "for", value_name = "TIME", value_parser = window)]
    pub lease: Option<Duration>,
    /// Give the drivers back now
    #[arg(long, conflicts_with_all = ["lease", "command"])]
    pub end: bool,
    /// Run this command once they are free, and give them back when it ends
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: Release, runtime_dir: &Path) -> Result<ExitCode> {
    if arguments.end {
        let text = if reclaim(runtime_dir, None).await? {
            "The daemon is loading the drivers again.\n"
        } else {
            "The drivers were not released.\n"
        };
        return print::answer(text.as_bytes()).map(|()| ExitCode::SUCCESS);
    }
    let request =
        pb::ReleaseDriversRequest { lease_seconds: arguments.lease.map(|lease| lease.as_secs_f64()) };
    let client = Client::connect(runtime_dir).await?;
    let answer = client.call(Service::release_drivers, request).await?;
    drop(client);

    let Some((program, rest)) = arguments.command.split_first() else {
        let end = time(answer.lease_end_time.unwrap_or_default());
        let text =
            format!("The daemon has let go of the drivers until {end}, or `gputally release --end`.\n");
        return print::answer(text.as_bytes()).map(|()| ExitCode::SUCCESS);
    };
    let status = Command::new(program).args(rest).status();
    // A failure here is only printed: the command's status matters more, and the lease expires anyway.
    if let Err(error) = reclaim(runtime_dir, Some(answer.lease_id)).await {
        print::error(&error);
    }
    status.map(run::shell_code).with_context(|| format!("cannot run {}", program.display()))
}

async fn reclaim(runtime_dir: &Path, lease_id: Option<u64>) -> Result<bool> {
    let client = Client::connect(runtime_dir).await?;
    Ok(client.call(Service::reclaim_drivers, pb::ReclaimDriversRequest { lease_id }).await?.was_released)
}
