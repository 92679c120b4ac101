//! The kubelet's pod-resources API, which says who holds which device. The messages have only the fields in use.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use tokio::runtime::Runtime;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Endpoint;

const LIST: &str = "/v1.PodResourcesLister/List";
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<PluginDevices>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct PluginDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(Message)]
struct Claim {
    #[prost(message, repeated, tag = "4")]
    devices: Vec<ClaimedDevice>,
}

#[derive(Message)]
struct ClaimedDevice {
    #[prost(string, tag = "2")]
    driver: String,
    #[prost(string, tag = "3")]
    pool: String,
    #[prost(string, tag = "4")]
    name: String,
}

/// A GPU that the kubelet has given to a container.
pub struct ContainerGpu {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The container's name.
    pub container: String,
    /// Which GPU it is.
    pub gpu: GpuName,
}

/// A GPU's name in Kubernetes.
pub enum GpuName {
    /// A device plug-in's ID.
    Plugin(String),
    /// A DRA device's `DRIVER/POOL/NAME`.
    Claimed(String),
}

/// A blocking client.
pub struct Kubelet {
    socket: PathBuf,
    runtime: Runtime,
}

impl Kubelet {
    /// A client that connects anew for each call, as the kubelet may have restarted.
    pub fn new(socket: &Path) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { socket: socket.to_owned(), runtime })
    }

    /// The GPUs of all pods that have not finished.
    pub fn gpus(&self, timeout: Duration) -> Result<Vec<ContainerGpu>> {
        let answer = self.runtime.block_on(async { tokio::time::timeout(timeout, self.list()).await });
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        let pods =
            answer.with_context(|| format!("cannot ask the kubelet at {}", self.socket.display()))?.pods;
        let containers =
            pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
        let each = containers.flat_map(|(pod, container)| {
            container.gpus().map(|gpu| ContainerGpu {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                container: container.name.clone(),
                gpu,
            })
        });
        Ok(each.collect())
    }

    async fn list(&self) -> Result<ListResponse> {
        let channel = Endpoint::from_shared(format!("unix://{}", self.socket.display()))?.connect().await;
        let channel = channel.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        client.ready().await?;
        let (path, codec) = (PathAndQuery::from_static(LIST), tonic_prost::ProstCodec::default());
        Ok(client.unary(tonic::Request::new(()), path, codec).await?.into_inner())
    }
}

impl ContainerResources {
    /// Network cards and other devices come the same way. Sites rename resources, but not their IDs.
    fn gpus(&self) -> impl Iterator<Item = GpuName> {
        let of_plugins = self.devices.iter().flat_map(|PluginDevices { resource, ids }| {
            let is_gpus = resource.ends_with("/gpu") || resource.starts_with("amd.com/");
            ids.iter()
                .filter(move |id| is_gpus || ["GPU-", "MIG-", "nvidia"].iter().any(|it| id.starts_with(it)))
        });
        let claimed =
            self.claims.iter().flat_map(|claim| &claim.devices).filter(|it| it.driver.starts_with("gpu."));
        let claimed = claimed.map(|it| GpuName::Claimed(format!("{}/{}/{}", it.driver, it.pool, it.name)));
        of_plugins.cloned().map(GpuName::Plugin).chain(claimed)
    }
}
