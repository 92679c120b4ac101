//! The cluster's API server, as a pod's service account reaches it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use crate::os::lock;
use crate::tls;

const TIMEOUT: Duration = Duration::from_secs(5);
/// The attributes by which DRA drivers say which GPU a device is, best first.
const GPU_ATTRIBUTES: [&str; 3] = ["uuid", "resource.kubernetes.io/pciBusID", "pciAddr"];

/// The UUID or PCI address of each of a node's DRA devices, by its `DRIVER/POOL/NAME`.
pub(super) type DraDevices = HashMap<String, String>;

pub(crate) struct ApiServer {
    agent: Agent,
    url: String,
    /// The kubelet renews this file.
    token: PathBuf,
    /// Why the latest Event was not taken, if it was not.
    event_problem: Mutex<Option<String>>,
}

impl ApiServer {
    /// `account` is the directory of the service account's `token` and `ca.crt`.
    pub fn new(account: &Path) -> Result<Self> {
        let variable =
            |name| std::env::var(name).with_context(|| format!("{name} is not set, as it is in a pod"));
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let file = account.join("ca.crt");
        let text = std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let roots = ureq::tls::parse_pem(&text).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        let roots = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .unversioned_rustls_crypto_provider(tls::provider())
            .build();
        let config = Agent::config_builder().tls_config(roots).proxy(None).max_redirects(0);
        let agent = config.timeout_global(Some(TIMEOUT)).http_status_as_error(false).build().into();
        let (url, token) = (format!("https://{host}:{port}"), account.join("token"));
        Ok(Self { agent, url, token, event_problem: Mutex::default() })
    }

    fn ask(&self, method: Method, path: &str, body: String) -> Result<Response<ureq::Body>> {
        let token =
            std::fs::read_to_string(&self.token).context("cannot read the service account's token")?;
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("Authorization", format!("Bearer {}", token.trim()));
        Ok(self.agent.run(request.header("Content-Type", "application/json").body(body)?)?)
    }

    /// Gives false if the Event should be offered again later.
    pub fn create_event(&self, namespace: &str, event: &Value) -> bool {
        let create = || {
            let path = format!("/api/v1/namespaces/{namespace}/events");
            let mut answer = self.ask(Method::POST, &path, event.to_string())?;
            let (status, text) = (answer.status(), answer.body_mut().read_to_string()?);
            // An earlier daemon has made it, or the namespace is gone.
            let is_needless = [StatusCode::CONFLICT, StatusCode::NOT_FOUND].contains(&status)
                || text.contains("NamespaceTerminating");
            ensure!(status.is_success() || is_needless, "the API server says {status}");
            Ok(())
        };
        let problem = create().err().map(|error| {
            format!("cannot put an Event on a pod: {error:#}; let the daemon reach the API server and create events")
        });
        let is_done = problem.is_none();
        *lock(&self.event_problem) = problem;
        is_done
    }

    /// Whether a pod was gone by `time`, or had been told to end.
    pub fn was_deleted(&self, namespace: &str, name: &str, uid: &str, time: SystemTime) -> Result<bool> {
        let answer =
            self.ask(Method::GET, &format!("/api/v1/namespaces/{namespace}/pods/{name}"), String::new())?;
        if answer.status() == StatusCode::NOT_FOUND {
            return Ok(true);
        }
        let pod = json(answer)?;
        let metadata = &pod["metadata"];
        // The timestamp is that of the grace period's end.
        let deadline = metadata["deletionTimestamp"].as_str().map(humantime::parse_rfc3339).transpose()?;
        let grace = Duration::from_secs(metadata["deletionGracePeriodSeconds"].as_u64().unwrap_or(0));
        // A static pod has another UID in the API server than on its node.
        let is_same = metadata["uid"] == uid || metadata["annotations"]["kubernetes.io/config.mirror"] == uid;
        Ok(!is_same || deadline.and_then(|it| it.checked_sub(grace)).is_some_and(|asked| asked <= time))
    }

    pub fn event_problem(&self) -> Option<String> {
        lock(&self.event_problem).clone()
    }

    pub fn dra_devices(&self, node: &str) -> Result<DraDevices> {
        let path = format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName%3D{node}");
        let list = json(self.ask(Method::GET, &path, String::new())?)?;
        let slices = list["items"].as_array().into_iter().flatten().map(|slice| &slice["spec"]);
        let each = slices.flat_map(|slice| {
            slice["devices"].as_array().into_iter().flatten().filter_map(move |device| {
                let id =
                    GPU_ATTRIBUTES.iter().find_map(|name| device["attributes"][name]["string"].as_str())?;
                let name =
                    [slice["driver"].as_str()?, slice["pool"]["name"].as_str()?, device["name"].as_str()?];
                Some((name.join("/"), id.to_owned()))
            })
        });
        Ok(each.collect())
    }
}

fn json(mut answer: Response<ureq::Body>) -> Result<Value> {
    ensure!(answer.status().is_success(), "the API server says {}", answer.status());
    Ok(serde_json::from_str(&answer.body_mut().read_to_string()?)?)
}
