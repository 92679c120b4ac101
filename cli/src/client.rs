//! A plain gRPC client of the node's daemon, whose errors say what to do.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use gputally_proto::v1::node_service_client::NodeServiceClient;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub const PAGE_SIZE: i32 = 1000;
const PATIENCE: Duration = Duration::from_secs(10);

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
        let stream = UnixStream::connect(&socket).await.map_err(|error| unreachable(&socket, &error))?;
        Ok(Self { socket, service: over(stream) })
    }

    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut Service) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let answer = tokio::time::timeout(PATIENCE, call(&mut self.service.clone())).await;
        let answer = answer.map_err(|_| silent(&self.socket))?;
        answer.map(Response::into_inner).map_err(|status| match status.code() {
            Code::NotFound | Code::InvalidArgument | Code::PermissionDenied | Code::FailedPrecondition | Code::ResourceExhausted => anyhow!("{}", status.message()),
            // With no source, it is the daemon's own answer and not the transport's.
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

fn unreachable(socket: &Path, error: &io::Error) -> anyhow::Error {
    let path = socket.display();
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
            "no daemon at {path}; start one with `gputally daemon`, point GPUTALLY_RUNTIME_DIR at one, \
             or use `gputally run`, which needs none"
        ),
        ErrorKind::WouldBlock => silent(socket),
        _ => anyhow!("cannot connect to {path}: {error}; check the runtime directory's path and permissions"),
    }
}

fn silent(socket: &Path) -> anyhow::Error {
    anyhow!("the daemon at {} does not answer; check whether it is stopped, or restart it", socket.display())
}
