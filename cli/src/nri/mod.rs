//! `gputally nri-plugin`: has the container runtime put the shim into pods, and tells the daemon of their groups.

mod adjust;
mod messages;
mod ttrpc;

use std::convert::Infallible;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use gputally_daemon::{Kubelet, Notes, PodGroup};
use prost::Message;
use rustix::process::DumpableBehavior;
use tracing::{info, warn};

use self::adjust::{Containers, Injector};
use self::messages::{
    CREATE_CONTAINER, ConfigureResponse, CreateContainerRequest, CreateContainerResponse, Pod,
    RUNTIME_SERVICE, RegisterPluginRequest, SynchronizeRequest, SynchronizeResponse,
};
use self::ttrpc::Connection;
use crate::view::text::escaped;
use crate::{configure, systemd};

/// The plug-in comes last, so that it sees the others' changes and none of them clashes with its own.
const INDEX: &str = "99";
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// The container runtime's NRI socket
    #[arg(long, value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    socket: PathBuf,
    /// The containers that get the shim, unless their pod has the annotation gputally/level
    #[arg(long, value_enum, default_value = "gpu")]
    containers: Containers,
    /// The level of CUDA and HIP in a pod that chooses none
    #[arg(long, value_name = "LEVEL", value_parser = ["states", "full"], default_value = "states")]
    cuda_hip_level: String,
    /// Where to keep the shim; the path must be the same on the host
    #[arg(long, value_name = "DIR", default_value = "/var/lib/gputally-shim")]
    shim_dir: PathBuf,
}

struct Plugin {
    injector: Injector,
    notes: Notes,
}

pub fn start(arguments: Arguments, runtime_dir: &Path) -> Result<()> {
    let Arguments { socket, containers, cuda_hip_level, shim_dir } = arguments;
    systemd::start_log();
    // The socket is as good as root on the node, so no process of the same user may reach it through this one.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let kubelet = Kubelet::new(&configure::node_settings(None)?.kubernetes.kubelet_socket)?;
    let (shim_dir, runtime_dir) = (path::absolute(shim_dir)?, path::absolute(runtime_dir)?);
    let notes = Notes::in_runtime_dir(&runtime_dir);
    let status = notes.claim().with_context(|| format!("cannot write in {}", runtime_dir.display()))?;
    let plugin =
        Plugin { injector: Injector { containers, cuda_hip_level, shim_dir, runtime_dir, kubelet }, notes };

    let mut last = None;
    let mut report = |problem: String| {
        if last.as_ref() != Some(&problem) {
            match problem.is_empty() {
                true => info!("connected to the container runtime at {}", socket.display()),
                false => warn!("{problem}"),
            }
            let _ = status.set(last.insert(problem));
        }
    };
    loop {
        let Err(error) = plugin.serve(&socket, &mut report);
        report(format!(
            "the NRI plug-in has no connection to {}: {error}, so new pods get no shim and no group; check that \
             the container runtime runs, and has NRI enabled",
            socket.display()
        ));
        std::thread::sleep(RETRY_AFTER);
    }
}

impl Plugin {
    /// Answers the runtime's calls until the connection fails.
    fn serve(&self, socket: &Path, report: &mut dyn FnMut(String)) -> io::Result<Infallible> {
        let mut connection = Connection::new(UnixStream::connect(socket)?);
        let request = RegisterPluginRequest { name: "gputally".into(), index: INDEX.into() };
        connection.call(RUNTIME_SERVICE, "RegisterPlugin", &request)?;
        loop {
            let call = connection.next_call()?;
            let (answer, pods) = match call.method.as_str() {
                "Configure" => (ConfigureResponse { events: CREATE_CONTAINER }.encode_to_vec(), Vec::new()),
                "Synchronize" => {
                    let SynchronizeRequest { pods, more } = SynchronizeRequest::decode(&*call.payload)?;
                    (SynchronizeResponse { more }.encode_to_vec(), pods)
                }
                "CreateContainer" => {
                    let request = CreateContainerRequest::decode(&*call.payload)?;
                    (self.create(&request).encode_to_vec(), vec![request.pod])
                }
                _ => Default::default(),
            };
            connection.reply(&call, answer)?;
            pods.iter().for_each(|pod| self.note(pod));
            if call.method == "Synchronize" {
                let problem = |error| format!("{error:#}, so pods get none; choose another --shim-dir");
                report(self.injector.shim().err().map(problem).unwrap_or_default());
            }
        }
    }

    fn create(&self, request: &CreateContainerRequest) -> CreateContainerResponse {
        let CreateContainerRequest { pod, container } = request;
        let adjust = self.injector.adjust(pod, container).unwrap_or_else(|error| {
            let text =
                format!("{} of {}/{} gets no shim: {error:#}", container.name, pod.namespace, pod.name);
            warn!("container {}", escaped(&text));
            None
        });
        CreateContainerResponse { adjust }
    }

    fn note(&self, pod: &Pod) {
        let written =
            PodGroup::of(&pod.labels, &pod.annotations).map(|group| self.notes.write(&pod.uid, &group));
        if let Some(Err(error)) = written {
            warn!("cannot tell the daemon of the group of {}/{}: {error}", pod.namespace, pod.name);
        }
    }
}
