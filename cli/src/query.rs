//! `gputally gpus`, `jobs`, `ps` and `events`.

use std::cell::Cell;
use std::path::Path;

use anyhow::Result;
use gputally_proto::v1 as pb;

use crate::arguments::Query;
use crate::client::{Client, PAGE_SIZE, time_ago};
use crate::{events, print, view};

#[tokio::main(flavor = "current_thread")]
pub async fn start(query: Query, runtime_dir: &Path) -> Result<()> {
    let client = Client::connect(runtime_dir).await?;
    let next_page_token = String::new();
    let text = match query {
        Query::Gpus { long, form } => {
            let devices = devices(&client).await?;
            if form.json {
                print::json(&pb::ListDevicesResponse { devices, next_page_token })?
            } else {
                let answer =
                    client.call(async |service| service.get_node(pb::GetNodeRequest {}).await).await?;
                let view = if long { view::gpu_detail } else { view::gpus };
                view(&devices, &answer.node.unwrap_or_default().backends)
            }
        }
        Query::Jobs { all, since, window, form } => {
            let request = pb::ListJobsRequest {
                include_ended: all || since.is_some(),
                ended_after: since.map(time_ago),
                window_seconds: window.map(|window| window.as_secs_f64()),
                ..Default::default()
            };
            let answer = jobs(&client, &request).await?;
            print::warning(&answer.history_problem);
            if form.json { print::json(&answer)? } else { view::jobs(&answer.jobs, request.include_ended) }
        }
        Query::Events(arguments) => return events::start(client, arguments).await,
        Query::Ps { all, job, form } => {
            let processes = processes(&client, all, &job.unwrap_or_default()).await?;
            if form.json {
                print::json(&pb::ListProcessesResponse { processes, next_page_token })?
            } else {
                view::ps(&processes, all)
            }
        }
    };
    print::answer(text.as_bytes())
}

pub async fn devices(client: &Client) -> Result<Vec<pb::Device>> {
    let pages = client.list(async |service, page_token| {
        let answer =
            service.list_devices(pb::ListDevicesRequest { page_size: PAGE_SIZE, page_token }).await?;
        Ok(answer.map(|page| (page.devices, page.next_page_token)))
    });
    pages.await
}

pub async fn jobs(client: &Client, request: &pb::ListJobsRequest) -> Result<pb::ListJobsResponse> {
    let problem = Cell::new(None);
    let pages = client.list(async |service, page_token| {
        let request = pb::ListJobsRequest { page_size: PAGE_SIZE, page_token, ..request.clone() };
        Ok(service.list_jobs(request).await?.map(|page| {
            problem.set(problem.take().or(Some(page.history_problem).filter(|said| !said.is_empty())));
            (page.jobs, page.next_page_token)
        }))
    });
    let jobs = pages.await?;
    Ok(pb::ListJobsResponse {
        jobs,
        history_problem: problem.take().unwrap_or_default(),
        ..Default::default()
    })
}

pub async fn processes(client: &Client, include_ended: bool, job: &str) -> Result<Vec<pb::Process>> {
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
