//! The thread that gathers what is known of the pods.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tracing::warn;

use super::api_server::{ApiServer, DraDevices};
use super::kubelet::{ContainerGpu, GpuName, Kubelet};
use super::names;
use super::notes::Notes;
use super::pods::{HeldGpu, Pod, Pods};
use crate::os::lock;
use crate::settings::{Kubernetes, Settings};

const KUBELET_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a node without pods is checked for a kubelet that has started since.
const ABSENT_EVERY: Duration = Duration::from_secs(10);
/// How long the DRA devices that the API server has listed are taken to be the same GPUs.
const DRA_LIFE: Duration = Duration::from_secs(30);

/// The collector's end. Dropping it ends the thread, without waiting.
pub(crate) struct PodWatch {
    latest: Arc<Mutex<Option<Arc<Pods>>>>,
    _alive: mpsc::Sender<()>,
}

struct Worker {
    settings: Kubernetes,
    node: String,
    notes: Notes,
    api: Option<Arc<ApiServer>>,
    kubelet: Option<Kubelet>,
    /// The kubelet's latest answer.
    held: Option<Vec<ContainerGpu>>,
    /// The latest DRA devices, and when they were asked for.
    dra: Option<(Result<DraDevices, String>, Instant)>,
}

impl PodWatch {
    pub fn start(
        settings: &Settings,
        node: &str,
        runtime_dir: &Path,
        api: Option<Arc<ApiServer>>,
    ) -> io::Result<Self> {
        let (every, settings) = (settings.jobs.survey_every, settings.kubernetes.clone());
        let (node, notes) = (node.to_owned(), Notes::in_runtime_dir(runtime_dir));
        let (latest, (alive, ended)) = (Arc::<Mutex<Option<Arc<Pods>>>>::default(), mpsc::channel());
        let mut worker = Worker { settings, node, notes, api, kubelet: None, held: None, dra: None };
        let shared = Arc::clone(&latest);
        std::thread::Builder::new().name("pods".into()).spawn(move || {
            let mut logged = Vec::new();
            loop {
                let before = lock(&shared).clone().unwrap_or_default();
                let pods = worker.read(&before);
                let pause = if pods.is_some() { every } else { ABSENT_EVERY };
                // The kubelet and the plug-in take a moment to start, so a problem must last to be logged.
                let problems = pods.iter().flat_map(|pods| &pods.problems);
                let lasting = Vec::from_iter(problems.filter(|it| before.problems.contains(it)).cloned());
                lasting.iter().filter(|it| !logged.contains(*it)).for_each(|it| warn!("{it}"));
                logged = lasting;
                *lock(&shared) = pods.map(Arc::new);
                if ended.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Disconnected) {
                    return;
                }
            }
        })?;
        Ok(Self { latest, _alive: alive })
    }

    /// `None` on a node without Kubernetes.
    pub fn latest(&self) -> Option<Arc<Pods>> {
        lock(&self.latest).clone()
    }
}

impl Worker {
    fn read(&mut self, before: &Pods) -> Option<Pods> {
        let (directory, mut problems) = (self.settings.pod_logs.clone(), Vec::new());
        if self.api.is_none() && directory.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            return None;
        }
        let mut pods = names::read(&directory).unwrap_or_else(|error| {
            let directory = directory.display();
            problems.push(format!(
                "cannot list {directory}: {error}, so pods have no names; see kubernetes.pod_logs"
            ));
            Vec::new()
        });
        // The kubelet is asked last, so that a pod never gets the GPUs of an earlier one of its name.
        problems.extend(self.ask_kubelet().err().map(|error| {
            format!("{error:#}, so pods' GPUs may be unknown; see kubernetes.kubelet_socket, which only root may use")
        }));
        self.notes.prune(|uid| pods.iter().any(|(own, _)| own == uid));

        let mut pending = Vec::<Pod>::new();
        for (namespace, name, gpu) in self.gpus(&mut problems) {
            let is_named = |pod: &Pod| pod.namespace == namespace && pod.name == name;
            match pods.iter_mut().rev().map(|(_, pod)| pod).chain(&mut pending).find(|pod| is_named(pod)) {
                Some(pod) => pod.gpus.push(gpu),
                None => pending.push(Pod { namespace, name, gpus: vec![gpu], ..Pod::default() }),
            }
        }
        let by_job = pods.into_iter().map(|(uid, pod)| {
            let id = format!("k8s:{uid}");
            let known = before.by_job.get(&id).and_then(|pod| pod.group.clone());
            (id, Pod { group: known.or_else(|| self.notes.read(&uid)), ..pod })
        });
        let by_job = by_job.collect();
        problems.extend(self.notes.plugin_problem());
        problems.extend(self.api.as_ref().and_then(|api| api.event_problem()));
        Some(Pods { by_job, pending, are_gpus_known: self.held.is_some(), problems })
    }

    fn ask_kubelet(&mut self) -> anyhow::Result<()> {
        let kubelet = self.kubelet.take().map_or_else(|| Kubelet::new(&self.settings.kubelet_socket), Ok)?;
        self.held = Some(self.kubelet.insert(kubelet).gpus(KUBELET_TIMEOUT)?);
        Ok(())
    }

    /// Each held GPU with its pod's namespace and name. A DRA device keeps its own name unless its GPU is known.
    fn gpus(&mut self, problems: &mut Vec<String>) -> Vec<(String, String, HeldGpu)> {
        let claimed = || self.held.iter().flatten().filter(|held| matches!(held.gpu, GpuName::Claimed(_)));
        self.dra.take_if(|(_, asked)| claimed().next().is_none() || asked.elapsed() > DRA_LIFE);
        if let Some(api) = self.api.as_ref().filter(|_| claimed().next().is_some() && self.dra.is_none()) {
            self.dra =
                Some((api.dra_devices(&self.node).map_err(|error| format!("{error:#}")), Instant::now()));
        }
        let known = self.dra.as_ref().map(|(known, _)| known.as_ref());
        problems.extend(known.and_then(Result::err).map(|error| {
            format!("cannot tell which GPUs DRA claims mean: {error}; let the daemon list resourceslices")
        }));
        let each = self.held.iter().flatten().map(|ContainerGpu { namespace, pod, container, gpu }| {
            let id = match gpu {
                GpuName::Plugin(id) => id,
                GpuName::Claimed(name) => known.and_then(|known| known.ok()?.get(name)).unwrap_or(name),
            };
            (namespace.clone(), pod.clone(), HeldGpu { container: container.clone(), id: id.clone() })
        });
        each.collect()
    }
}
