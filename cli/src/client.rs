//! A plain gRPC client of the node's daemon, whose errors say what to do.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use gputally_proto::v1 as pb;
use gputally_proto::v1::node_service_client::NodeServiceClient;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub const PAGE_SIZE: i32 = 1000;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub type Service = NodeServiceClient<Channel>;

pub struct Client {
    socket: PathBuf,
    service: Service,
}

impl Client {
    pub async fn connect(runtime_dir: &Path) -> Result<Self> {
        Self::at(runtime_dir.join(gputally_daemon::API_SOCKET)).await
    }

    /// Replaces the connection, if the daemon takes a new one.
    pub async fn reconnect(&mut self) {
        if let Ok(fresh) = Self::at(self.socket.clone()).await {
            *self = fresh;
        }
    }

    async fn at(socket: PathBuf) -> Result<Self> {
        let stream = UnixStream::connect(&socket).await.map_err(|error| connect_error(&socket, &error))?;
        Ok(Self { socket, service: over(stream) })
    }

    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut Service) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let answer = tokio::time::timeout(CALL_TIMEOUT, call(&mut self.service.clone())).await;
        let answer = answer.map_err(|_| timed_out(&self.socket))?;
        answer.map(Response::into_inner).map_err(|status| match status.code() {
            Code::NotFound | Code::InvalidArgument | Code::PermissionDenied | Code::FailedPrecondition | Code::ResourceExhausted => anyhow!("{}", status.message()),
            // A status without a source comes from the daemon, and not from the transport.
            Code::Unavailable if std::error::Error::source(&status).is_none() => anyhow!("{}", status.message()),
            _ => anyhow!(
                "the daemon at {} failed to answer ({}); see its log, and whether you hold too many connections",
                self.socket.display(),
                status.message()
            ),
        })
    }

    /// Joins the pages of a list. `page` takes a token, and gives the items and the next token.
    pub async fn list<T>(
        &self,
        page: impl AsyncFn(&mut Service, String) -> Result<Response<(Vec<T>, String)>, Status>,
    ) -> Result<Vec<T>> {
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let (items, next) = self.call(async |service| page(service, token).await).await?;
            all.extend(items);
            if next.is_empty() {
                return Ok(all);
            }
            token = next;
        }
    }

    /// Every device of the node.
    pub async fn devices(&self) -> Result<Vec<pb::Device>> {
        let pages = self.list(async |service, page_token| {
            let answer =
                service.list_devices(pb::ListDevicesRequest { page_size: PAGE_SIZE, page_token }).await?;
            Ok(answer.map(|page| (page.devices, page.next_page_token)))
        });
        pages.await
    }

    /// The jobs that `request` selects, with the first history problem of any page.
    pub async fn jobs(&self, request: &pb::ListJobsRequest) -> Result<pb::ListJobsResponse> {
        let problem = Cell::new(None);
        let pages = self.list(async |service, page_token| {
            let request = pb::ListJobsRequest { page_size: PAGE_SIZE, page_token, ..request.clone() };
            Ok(service.list_jobs(request).await?.map(|page| {
                problem.set(problem.take().or(Some(page.history_problem).filter(|text| !text.is_empty())));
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

    /// The processes of one job, or of all if `job` is empty.
    pub async fn processes(&self, include_ended: bool, job: &str) -> Result<Vec<pb::Process>> {
        let pages = self.list(async |service, page_token| {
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
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(length);
    pbjson_types::Timestamp {
        seconds: time.as_secs().cast_signed(),
        nanos: time.subsec_nanos().cast_signed(),
    }
}

fn connect_error(socket: &Path, error: &io::Error) -> anyhow::Error {
    let path = socket.display();
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
            "no daemon at {path}; start one with `gputally daemon`, point GPUTALLY_RUNTIME_DIR at one, \
             or use `gputally run`, which needs none"
        ),
        ErrorKind::WouldBlock => timed_out(socket),
        _ => anyhow!("cannot connect to {path}: {error}; check the runtime directory's path and permissions"),
    }
}

fn timed_out(socket: &Path) -> anyhow::Error {
    anyhow!("the daemon at {} does not answer; check whether it is stopped, or restart it", socket.display())
}
