//! `gputally gpus`, `jobs`, `ps` and `report`.

use std::path::Path;

use anyhow::{Context, Result};
use gputally_proto::v1 as pb;

use crate::arguments::Query;
use crate::client::Client;
use crate::output::OutputFile;
use crate::{print, talp, view};

const PAGE_SIZE: i32 = 1000;

#[tokio::main(flavor = "current_thread")]
pub async fn start(query: Query, runtime_dir: &Path) -> Result<()> {
    let client = Client::connect(runtime_dir).await?;
    let next_page_token = String::new();
    let text = match query {
        Query::Gpus { form } => {
            let devices = devices(&client).await?;
            if form.json {
                print::json(&pb::ListDevicesResponse { devices, next_page_token })?
            } else {
                let answer =
                    client.call(async |service| service.get_node(pb::GetNodeRequest {}).await).await?;
                view::gpus(&devices, &answer.node.unwrap_or_default().backends)
            }
        }
        Query::Jobs { all, form } => {
            let jobs = jobs(&client, all).await?;
            if form.json {
                print::json(&pb::ListJobsResponse { jobs, ..Default::default() })?
            } else {
                view::jobs(&jobs, all)
            }
        }
        Query::Ps { all, job, form } => {
            let processes = processes(&client, all, &job.unwrap_or_default()).await?;
            if form.json {
                print::json(&pb::ListProcessesResponse { processes, next_page_token })?
            } else {
                view::ps(&processes, all)
            }
        }
        Query::Report { job: id, window, talp, form } => {
            let file = talp.as_deref().map(OutputFile::check).transpose()?;
            let request = pb::GetJobRequest {
                id,
                window_seconds: window.map(|window| window.as_secs_f64()),
                include_timeline: false,
            };
            let answer = client.call(async |service| service.get_job(request).await).await?;
            let job = answer.job.context("the daemon's answer has no job")?;
            let text = if form.json { print::json(&job)? } else { view::report(&job) };
            let printed = print::answer(text.as_bytes());
            return file.map_or(Ok(()), |file| talp::write(&job, file)).and(printed);
        }
    };
    print::answer(text.as_bytes())
}

async fn devices(client: &Client) -> Result<Vec<pb::Device>> {
    let pages = client.list(async |service, page_token| {
        let answer =
            service.list_devices(pb::ListDevicesRequest { page_size: PAGE_SIZE, page_token }).await?;
        Ok(answer.map(|page| (page.devices, page.next_page_token)))
    });
    pages.await
}

async fn jobs(client: &Client, include_ended: bool) -> Result<Vec<pb::Job>> {
    let pages = client.list(async |service, page_token| {
        let request =
            pb::ListJobsRequest { page_size: PAGE_SIZE, page_token, include_ended, ..Default::default() };
        Ok(service.list_jobs(request).await?.map(|page| (page.jobs, page.next_page_token)))
    });
    pages.await
}

async fn processes(client: &Client, include_ended: bool, job: &str) -> Result<Vec<pb::Process>> {
    let pages = client.list(async |service, page_token| {
        let request = pb::ListProcessesRequest {
            page_size: PAGE_SIZE,
            page_token,
            include_ended,
            job_id: job.to_owned(),
        };
        Ok(service.list_processes(request).await?.map(|page| (page.processes, page.next_page_token)))
    });
    pages.await
}
