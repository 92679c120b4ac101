//! Which containers get the shim, and the mounts and environment variables that give it to them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use gputally_daemon::{Kubelet, SHIM_SOCKET, shim_queues};

use super::messages::{Adjustment, Container, KeyValue, Mount, Pod};
use crate::inject::{self, unpack};

const LEVEL_ANNOTATION: &str = "gputally/level";
/// A place in the container that no volume is above, since a read-only one would leave no room for a mount.
const INSIDE: &str = "/.gputally";
/// The runtime drops a plug-in that takes 2 s.
const KUBELET_TIMEOUT: Duration = Duration::from_millis(700);
/// Linux starts no program with a variable of 128 KiB.
const MAX_VALUE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Containers {
    /// Those that hold a GPU
    Gpu,
    /// Every one
    All,
    /// None
    None,
}

pub struct Injector {
    /// The containers that get the shim unless their pod says otherwise.
    pub containers: Containers,
    pub cuda_hip_level: String,
    /// Paths are the same here as on the host.
    pub shim_dir: PathBuf,
    pub runtime_dir: PathBuf,
    pub kubelet: Kubelet,
}

impl Injector {
    /// `None` for a container that is to be left alone. So is one for which there is an error.
    pub fn adjust(&self, pod: &Pod, container: &Container) -> Result<Option<Adjustment>> {
        let annotated = pod.annotations.get(LEVEL_ANNOTATION).map(String::as_str);
        let level = annotated.or(container.variable("GPUTALLY_LEVEL"));
        let level = level.map(|level| level.trim().to_ascii_lowercase()).filter(|level| !level.is_empty());
        let is_wanted = match level.as_deref() {
            Some("off") => false,
            Some("states" | "full") => true,
            // It may well be an attempt to opt out.
            Some(_) => bail!("its {LEVEL_ANNOTATION} or GPUTALLY_LEVEL is none of off, states and full"),
            None if self.containers == Containers::Gpu => self.holds_gpu(pod, container)?,
            None => self.containers == Containers::All,
        };
        if !is_wanted {
            return Ok(None);
        }
        let is_in_the_way = |mount: &&Mount| {
            Path::new(INSIDE).starts_with(&mount.destination)
                || Path::new(&mount.destination).starts_with(INSIDE)
        };
        if let Some(mount) = container.mounts.iter().find(is_in_the_way) {
            bail!("it has a volume at {}", mount.destination);
        }
        // Both sources are made anew if they are missing, since the container would not start.
        let (shim, queues) =
            (self.shim()?, shim_queues(&self.runtime_dir).context("cannot make the sockets' directory")?);
        let library = shim.parent().context("the shim is in no directory")?;
        let (library_inside, socket) = (format!("{INSIDE}/lib"), format!("{INSIDE}/{SHIM_SOCKET}"));
        let queues_inside = Path::new(INSIDE).join(queues.file_name().unwrap_or_default());

        let hooks = inject::hooks_for(&shim, &|name| container.variable(name).map(OsString::from))?;
        let moved =
            |value: OsString| value.to_string_lossy().replace(&*library.to_string_lossy(), &library_inside);
        let mut variables: Vec<_> = hooks.into_iter().map(|(name, value)| (name, moved(value))).collect();
        let listed = container.variable("GPUTALLY_SOCKETS").filter(|list| !list.is_empty());
        variables.push(("GPUTALLY_SOCKETS", Vec::from_iter(listed.into_iter().chain([&*socket])).join(":")));
        variables.extend(level.map(|level| ("GPUTALLY_LEVEL", level)));
        if container.variable(inject::CUDA_HIP_LEVEL).is_none() {
            variables.push((inject::CUDA_HIP_LEVEL, self.cuda_hip_level.clone()));
        }
        if let Some((name, _)) = variables.iter().find(|(_, value)| value.len() > MAX_VALUE_BYTES) {
            bail!("its {name} is too long");
        }
        // The runtime refuses the container if two plug-ins set one variable, unless the later one removes it first.
        let env = variables.into_iter().flat_map(|(name, value)| {
            [KeyValue { key: format!("-{name}"), value: String::new() }, KeyValue { key: name.into(), value }]
        });
        let mounts = vec![bind(library, Path::new(&library_inside)), bind(&queues, &queues_inside)];
        Ok(Some(Adjustment { mounts, env: env.collect() }))
    }

    /// Each version has a directory of its own, so an upgrade changes nothing in a running container.
    pub fn shim(&self) -> Result<PathBuf> {
        let shim = unpack::unpack_under(&self.shim_dir);
        shim.with_context(|| format!("cannot put the shim in {}", self.shim_dir.display()))
    }

    fn holds_gpu(&self, pod: &Pod, container: &Container) -> Result<bool> {
        // CUDA's images set this to "all", which gives a container nothing to hold.
        let named = container.variable("NVIDIA_VISIBLE_DEVICES");
        if named.is_some_and(|list| ["GPU-", "MIG-"].iter().any(|start| list.starts_with(start))) {
            return Ok(true);
        }
        let gpus = self.kubelet.gpus(KUBELET_TIMEOUT)?;
        Ok(gpus.iter().any(|it| {
            (&it.namespace, &it.pod, &it.container) == (&pod.namespace, &pod.name, &container.name)
        }))
    }
}

fn bind(source: &Path, destination: &Path) -> Mount {
    let [source, destination] = [source, destination].map(|path| path.to_string_lossy().into_owned());
    let options = ["bind", "ro", "nosuid", "nodev"].map(String::from).into();
    Mount { destination, kind: "bind".into(), source, options }
}
