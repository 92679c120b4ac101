//! The settings, and their defaults.

use std::path::PathBuf;
use std::time::Duration;

use gputally_model::verdict::Thresholds;
use serde::{Deserialize, Serialize};

pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The keys of the configuration file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The directory of the sockets, if set.
    pub runtime_dir: Option<PathBuf>,
    /// The directory of the history, if set.
    pub state_dir: Option<PathBuf>,
    /// The group, by name or number, whose members see and change every job.
    pub operators_group: Option<String>,
    /// The containers whose callers count as the host's: jobs' IDs and cgroups' paths.
    pub trusted_containers: Vec<String>,
    /// `[devices]`
    pub devices: Devices,
    /// `[jobs]`
    pub jobs: Jobs,
    /// `[verdicts]`
    pub verdicts: Verdicts,
    /// `[slurm]`
    pub slurm: Slurm,
    /// `[metrics]`
    pub metrics: Metrics,
    /// `[tcp]`
    pub tcp: Tcp,
    /// `[history]`
    pub history: History,
}

/// Where to find the drivers.
#[derive(Clone, Debug, PartialEq)]
pub struct Devices {
    /// Where sysfs is mounted.
    pub sysfs: PathBuf,
    /// The NVML library, in place of the one on the loader's path.
    pub nvml_library: Option<PathBuf>,
    /// How AMD's GPUs are read.
    pub amd_backend: AmdBackend,
}

/// How AMD's GPUs are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmdBackend {
    /// The kernel's files.
    #[default]
    Sysfs,
    /// The ROCm SMI library, in a build with the `rocm-smi` feature.
    RocmSmi,
}

/// How jobs are found and ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Jobs {
    /// How long a job may be without processes before it counts as ended.
    pub end_grace: Duration,
    /// How often cgroups and processes are searched for jobs.
    pub survey_every: Duration,
    /// What Slurm's GPU numbers follow.
    pub slurm_gpu_order: SlurmGpuOrder,
    /// The owner of Flux's system instance, by name or number, if set.
    pub flux_user: Option<String>,
}

impl Jobs {
    /// The UID of `flux_user`, which is `flux` by default. `None` if there is no such user.
    pub fn flux_uid(&self) -> Option<u32> {
        let name = self.flux_user.as_deref().unwrap_or("flux");
        name.parse().ok().or_else(|| Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw()))
    }
}

/// What the numbers in `SLURM_JOB_GPUS` and `SLURM_STEP_GPUS` follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SlurmGpuOrder {
    /// The operator has not said.
    #[default]
    Unknown,
    /// PCI addresses, as with `AutoDetect=nvml`.
    Pci,
    /// The device files' minor numbers, as with `File=/dev/nvidia[0-3]`.
    Minor,
}

/// The thresholds of verdicts.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdicts {
    /// The length of time over which a running job is judged.
    pub window: Duration,
    /// How long a job may make no progress before it is stalled or waiting.
    pub stall_after: Duration,
    /// How long a job's devices may be unused before it is idle.
    pub idle_after: Duration,
    /// The busy fraction below which a device is unused.
    pub idle_below: f64,
    /// The efficiency from which a job is computing.
    pub computing_from: f64,
    /// The fraction of its power limit from which a device with work in flight is running a kernel.
    pub high_power: f64,
    /// The fraction of a core from which a process is computing.
    pub active_cpu: f64,
}

impl Verdicts {
    /// The thresholds that the model applies. The collector applies the rest.
    pub(crate) fn thresholds(&self) -> Thresholds {
        let Self { stall_after, idle_after, idle_below, computing_from, .. } = *self;
        Thresholds { stall_after, idle_after, idle_below, computing_from }
    }
}

/// The settings of Slurm's hooks. Each hook reads the file again.
#[derive(Clone, Debug, PartialEq)]
pub struct Slurm {
    /// Whether a task that chooses no level gets the shim.
    pub inject: bool,
    /// The level of CUDA and HIP in such a task: "states" or "full".
    pub cuda_hip_level: &'static str,
    /// Whether the Epilog writes reports.
    pub reports: bool,
    /// The directory of the reports. `%u` stands for the owner's name.
    pub report_dir: PathBuf,
    /// The directory in which the hooks leave notes for the daemon, if set.
    pub spool_dir: Option<PathBuf>,
}

/// `/metrics` for Prometheus.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// Where to listen, if anywhere.
    pub listen: Option<std::net::SocketAddr>,
    /// The file with the token that a scraper must send.
    pub token_file: Option<PathBuf>,
    /// Whether jobs have series even without a token.
    pub public_jobs: bool,
}

impl Metrics {
    /// What to tell an operator if the page is served without the jobs' series.
    pub fn why_jobs_are_hidden(&self) -> Option<&'static str> {
        (self.listen.is_some() && self.token_file.is_none() && !self.public_jobs).then_some(
            "/metrics has no job series, since anyone who can connect could read them: set \
             metrics.token_file, or metrics.public_jobs = true",
        )
    }
}

/// gRPC for other hosts. All the files are PEM.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tcp {
    /// Where to listen, if anywhere.
    pub listen: Option<std::net::SocketAddr>,
    /// The node's certificate.
    pub certificate: Option<PathBuf>,
    /// The certificate's private key, unless that is in the same file.
    pub key: Option<PathBuf>,
    /// The certificate of the authority that signs clients'.
    pub authority: Option<PathBuf>,
    /// The authority's revocation lists.
    pub revoked: Option<PathBuf>,
    /// The certificates of the clients that may change things.
    pub operators: Option<PathBuf>,
}

/// The history on disk.
#[derive(Clone, Debug, PartialEq)]
pub struct History {
    /// Whether a history is kept.
    pub enabled: bool,
    /// The age at which finished jobs and events are deleted.
    pub keep_for: Duration,
    /// The size, in bytes, beyond which the oldest are deleted.
    pub max_size: u64,
    /// How often running jobs are saved.
    pub checkpoint_every: Duration,
}

impl Default for Devices {
    fn default() -> Self {
        Self { sysfs: "/sys".into(), nvml_library: None, amd_backend: AmdBackend::default() }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            end_grace: Duration::from_secs(10),
            survey_every: Duration::from_secs(2),
            slurm_gpu_order: SlurmGpuOrder::default(),
            flux_user: None,
        }
    }
}

impl Default for Verdicts {
    fn default() -> Self {
        Self {
            window: 5 * MINUTE,
            stall_after: 5 * MINUTE,
            idle_after: 10 * MINUTE,
            idle_below: 0.01,
            computing_from: 0.7,
            high_power: 0.35,
            active_cpu: 0.05,
        }
    }
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            inject: true,
            cuda_hip_level: "states",
            reports: true,
            report_dir: "/var/log/gputally".into(),
            spool_dir: None,
        }
    }
}

impl Default for History {
    fn default() -> Self {
        Self {
            enabled: true,
            keep_for: 30 * DAY,
            max_size: 256_000_000,
            checkpoint_every: Duration::from_secs(30),
        }
    }
}
