//! A plain gRPC client of the node's daemon, whose errors say what to do.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use gputally_api::wire;
use gputally_proto::v1 as pb;
use gputally_proto::v1::node_service_client::NodeServiceClient;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use crate::arguments::DEFAULT_RUNTIME_DIR;
use crate::{own_runs, print};

const PAGE_SIZE: i32 = 1000;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RUN_TIMEOUT: Duration = Duration::from_secs(2);
const SILENT_RUN: &str = "a `gputally run` of yours does not answer, as when it is suspended";

pub type Service = NodeServiceClient<Channel>;

/// One of the [`Service`]'s methods, which takes a `Q` and answers with a `T`.
pub trait Method<Q, T>: AsyncFn(&mut Service, Q) -> Result<Response<T>, Status> {}
impl<Q, T, F: AsyncFn(&mut Service, Q) -> Result<Response<T>, Status>> Method<Q, T> for F {}

/// Calls a list method for each page. The answer is the last page with the items of all, and their first problem.
macro_rules! whole_list {
    ($client:expr, $method:ident($request:expr), $items:ident $(, $problem:ident)?) => {{
        let mut request = $request;
        request.page_size = PAGE_SIZE;
        let mut all = $client.call(Service::$method, request.clone()).await?;
        while !all.next_page_token.is_empty() {
            request.page_token = all.next_page_token;
            let mut page = $client.call(Service::$method, request.clone()).await?;
            all.$items.append(&mut page.$items);
            page.$items = all.$items;
            $(if !all.$problem.is_empty() {
                page.$problem = all.$problem;
            })?
            all = page;
        }
        all
    }};
}

pub struct Client {
    socket: PathBuf,
    service: Service,
    /// Where no node daemon runs, the client is that of the user's latest run, and these are their other runs.
    other_runs: Option<Vec<Self>>,
    /// A run of the user's did not answer, and is left out.
    lacks_run: bool,
}

/// The daemon's answer that it has no job of some ID.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoSuchJob(String);

/// Nothing listens on this socket.
#[derive(Debug, thiserror::Error)]
#[error(
    "no daemon at {}; start one with `gputally daemon`, point GPUTALLY_RUNTIME_DIR at one, or use `gputally run`, which needs none",
    .0.display()
)]
struct NoDaemon(PathBuf);

impl Client {
    pub async fn connect(runtime_dir: &Path) -> Result<Self> {
        let socket = runtime_dir.join(gputally_daemon::API_SOCKET);
        let stream = UnixStream::connect(&socket).await.map_err(|error| connect_error(&socket, &error))?;
        Ok(Self { socket, service: over(stream), other_runs: None, lacks_run: false })
    }

    /// A client of another node's daemon.
    pub fn remote(node: &str, service: Service) -> Self {
        Self { socket: node.into(), service, other_runs: None, lacks_run: false }
    }

    /// As [`Self::connect`], but turns to the user's own runs if the usual directory has no daemon.
    pub async fn connect_or_runs(runtime_dir: &Path) -> Result<Self> {
        let error = match Self::connect(runtime_dir).await {
            Err(error) if runtime_dir == Path::new(DEFAULT_RUNTIME_DIR) => error,
            connected => return connected,
        };
        let (mut runs, mut lacks_run) = (Vec::new(), false);
        for socket in own_runs::sockets() {
            let Ok(run) = Self::connect(socket.parent().unwrap_or(&socket)).await else { continue };
            // A run that is suspended does not answer.
            let jobs = run.call_within(RUN_TIMEOUT, Service::list_jobs, pb::ListJobsRequest::default()).await;
            lacks_run |= jobs.is_err();
            let started = jobs.ok().and_then(|list| list.jobs.first()?.start_time);
            runs.extend(started.map(|started| (wire::decode_timestamp(started), run)));
        }
        runs.sort_by_key(|(started, _)| *started);
        let mut runs: Vec<_> = runs.into_iter().map(|(_, run)| run).collect();
        let latest = runs.pop().ok_or_else(|| match lacks_run {
            true => anyhow!(SILENT_RUN),
            false if error.is::<NoDaemon>() => anyhow!(
                "no daemon at {}, and no `gputally run` of yours is in progress; start one with `gputally daemon`, \
                 or point GPUTALLY_RUNTIME_DIR at one. A run that has ended keeps its report only with --json or --html",
                runtime_dir.join(gputally_daemon::API_SOCKET).display()
            ),
            false => error,
        })?;
        Ok(Self { other_runs: Some(runs), lacks_run, ..latest })
    }

    /// Says so on standard error if the client's answers leave out a run.
    pub fn warn_of_silent_run(&self) {
        print::warning(if self.lacks_run { SILENT_RUN } else { "" });
    }

    /// Whether the client is one of runs, which come and go.
    pub fn is_of_runs(&self) -> bool {
        self.other_runs.is_some()
    }

    fn daemons(&self) -> impl Iterator<Item = &Self> {
        self.other_runs.iter().flatten().chain([self])
    }

    /// The client of the daemon that has a job.
    pub async fn holder(&self, id: &str) -> &Self {
        for run in self.other_runs.iter().flatten() {
            let request =
                pb::ListProcessesRequest { job_id: id.to_owned(), page_size: 1, ..Default::default() };
            if run.call(Service::list_processes, request).await.is_ok() {
                return run;
            }
        }
        self
    }

    pub async fn call<Q, T>(&self, method: impl Method<Q, T>, request: Q) -> Result<T> {
        self.call_within(CALL_TIMEOUT, method, request).await
    }

    pub async fn call_within<Q, T>(
        &self,
        limit: Duration,
        method: impl Method<Q, T>,
        request: Q,
    ) -> Result<T> {
        let answer = tokio::time::timeout(limit, method(&mut self.service.clone(), request)).await;
        let answer = answer.map_err(|_| timed_out(&self.socket))?;
        answer.map(Response::into_inner).map_err(|status| match status.code() {
            Code::NotFound => NoSuchJob(status.message().to_owned()).into(),
            Code::InvalidArgument | Code::PermissionDenied | Code::FailedPrecondition | Code::ResourceExhausted => anyhow!("{}", status.message()),
            // A status without a source comes from the daemon, and not from the transport.
            Code::Unavailable if std::error::Error::source(&status).is_none() => anyhow!("{}", status.message()),
            _ => anyhow!(
                "the daemon at {} failed to answer ({}); see its log, and whether you hold too many connections",
                self.socket.display(),
                status.message()
            ),
        })
    }

    pub async fn node(&self) -> Result<pb::Node> {
        let answer = self.call(Service::get_node, pb::GetNodeRequest {}).await?;
        answer.node.context("the daemon's answer is empty")
    }

    pub async fn job(&self, request: pb::GetJobRequest) -> Result<pb::Job> {
        let answer = self.holder(&request.id).await.call(Service::get_job, request).await?;
        answer.job.context("the daemon's answer has no job")
    }

    pub async fn devices(&self) -> Result<Vec<pb::Device>> {
        let request = pb::ListDevicesRequest::default();
        Ok(whole_list!(self, list_devices(request), devices).devices)
    }

    pub async fn jobs(&self, request: &pb::ListJobsRequest) -> Result<pb::ListJobsResponse> {
        let mut all = pb::ListJobsResponse::default();
        for daemon in self.daemons() {
            let list = whole_list!(daemon, list_jobs(request.clone()), jobs, history_problem);
            all.jobs.extend(list.jobs);
            all.history_problem = list.history_problem;
        }
        Ok(all)
    }

    pub async fn events(&self, request: &pb::ListEventsRequest) -> Result<pb::ListEventsResponse> {
        Ok(whole_list!(self, list_events(request.clone()), events, history_problem))
    }

    /// The processes of one job, or of all if `job` is empty.
    pub async fn processes(&self, include_ended: bool, job: &str) -> Result<Vec<pb::Process>> {
        let request =
            pb::ListProcessesRequest { include_ended, job_id: job.to_owned(), ..Default::default() };
        let daemons = if job.is_empty() { self.daemons().collect() } else { vec![self.holder(job).await] };
        let mut all = Vec::new();
        for daemon in daemons {
            all.extend(whole_list!(daemon, list_processes(request.clone()), processes).processes);
        }
        Ok(all)
    }
}

/// A client on a connection that is open already.
pub fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Service {
    let mut stream = Some(stream);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::from(ErrorKind::NotConnected)))
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector);
    Service::new(channel).max_decoding_message_size(usize::MAX)
}

pub fn time_ago(length: Duration) -> pbjson_types::Timestamp {
    wire::timestamp(SystemTime::now().checked_sub(length).unwrap_or(SystemTime::UNIX_EPOCH))
}

fn connect_error(socket: &Path, error: &io::Error) -> anyhow::Error {
    let path = socket.display();
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoDaemon(socket.into()).into(),
        ErrorKind::WouldBlock => timed_out(socket),
        _ => anyhow!("cannot connect to {path}: {error}; check the runtime directory's path and permissions"),
    }
}

fn timed_out(socket: &Path) -> anyhow::Error {
    anyhow!("the daemon at {} does not answer; check whether it is stopped, or restart it", socket.display())
}
