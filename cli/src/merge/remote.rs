//! Asks other nodes' daemons, over TCP with mutual TLS.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use futures_util::future::join_all;
use gputally_api::merge::Answer;
use gputally_daemon::hostlist;
use gputally_daemon::tls;
use gputally_proto::v1::GetJobRequest;
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::Code;

use super::pods::{self, NodePods};
use crate::arguments;
use crate::client::{self, Client, Service};

/// Well under the usual limit of 1,024 descriptors.
const MAX_CONNECTIONS: usize = 512;

#[derive(Args)]
#[command(next_help_heading = "Other nodes")]
pub struct Arguments {
    /// Ask these nodes' daemons, such as 'n[01-04]', and merge their answers
    #[arg(long, value_name = "LIST", conflicts_with_all = ["merge", "timeline"])]
    pub nodes: Option<String>,
    /// The daemons' port, unless a name ends in :PORT [default: 9410]
    // Read only when it is needed, so that a bad environment variable does not stop a local report.
    #[arg(long, env = "GPUTALLY_PORT")]
    port: Option<String>,
    /// Your certificate, in PEM
    #[arg(long, value_name = "FILE", env = "GPUTALLY_CERT")]
    cert: Option<PathBuf>,
    /// Your private key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", env = "GPUTALLY_KEY")]
    key: Option<PathBuf>,
    /// The certificate of the authority that signed the nodes'
    #[arg(long, value_name = "FILE", env = "GPUTALLY_CA")]
    ca: Option<PathBuf>,
    /// How long a node has to answer
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = arguments::window)]
    pub timeout: Duration,
}

pub async fn ask(list: &str, arguments: &Arguments, request: &GetJobRequest) -> Result<Vec<Answer>> {
    ensure!(request.id.contains(':'), "a job's ID begins with its kind, as in slurm:{}", request.id);
    let get = async |_: &str, mut service: Service| match service.get_job(request.clone()).await {
        Ok(answer) => answer.into_inner().job.context("the answer has no job"),
        Err(status) if status.code() == Code::NotFound => Err(anyhow!("no such job there")),
        Err(status) => Err(anyhow!("the daemon failed to answer: {}", status.message())),
    };
    ask_each(list, arguments, get).await
}

pub async fn ask_for_pods(
    list: &str,
    arguments: &Arguments,
    request: &GetJobRequest,
) -> Result<Vec<NodePods>> {
    let get = async |node: &str, service| pods::on_node(&Client::remote(node, service), request).await;
    ask_each(list, arguments, get).await
}

async fn ask_each<T>(
    list: &str,
    arguments: &Arguments,
    get: impl AsyncFn(&str, Service) -> Result<T>,
) -> Result<Vec<(String, Result<T, String>)>> {
    let nodes = hostlist::expand(list)?;
    let (cert, ca) = arguments.cert.as_ref().zip(arguments.ca.as_ref()).context(
        "--nodes needs --cert and --ca, or GPUTALLY_CERT and GPUTALLY_CA; `report --merge DIR` needs no certificate",
    )?;
    let connector = TlsConnector::from(tls::client(cert, arguments.key.as_ref().unwrap_or(cert), ca)?);
    let port =
        arguments.port.as_deref().filter(|text| !text.is_empty()).map_or(Ok(tls::USUAL_PORT), |text| {
            text.parse().ok().with_context(|| format!("\"{text}\" is no port; see --port and GPUTALLY_PORT"))
        })?;
    let (permits, timeout) = (Semaphore::new(MAX_CONNECTIONS), arguments.timeout);
    let ask = async |node: String| {
        let _permit = permits.acquire().await;
        let answer = tokio::time::timeout(timeout, async {
            get(&node, connect(&node, port, &connector).await?).await
        })
        .await;
        let answer = answer
            .unwrap_or_else(|_| Err(anyhow!("no answer within {}", humantime::format_duration(timeout))));
        (node, answer.map_err(|error| format!("{error:#}")))
    };
    Ok(join_all(nodes.into_iter().map(&ask)).await)
}

async fn connect(node: &str, port: u16, connector: &TlsConnector) -> Result<Service> {
    let (host, port) = match node.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().with_context(|| format!("\"{port}\" is no port"))?),
        None => (node, port),
    };
    let host = host.trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned()).ok().context("that is no host name")?;
    let stream = TcpStream::connect((host, port)).await.context("cannot connect")?;
    stream.set_nodelay(true)?;
    let mut stream = connector.connect(name, stream).await.context("TLS failed")?;
    // The daemon judges our certificate after our side of the handshake, and speaks first if it is good.
    stream.fill_buf().await.context("the daemon refused the certificate")?;
    Ok(client::over(stream))
}
