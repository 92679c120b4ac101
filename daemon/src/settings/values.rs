//! The one list of keys, with their types and defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use gputally_model::verdict::Thresholds;
use serde::{Deserialize, Serialize};

use super::keys::Field;

pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Declares [`Settings`] from the keys outside a section, and then the sections. A key is written
/// `name: type = default => kind`, where the kind is the [`Field`] that parses it.
macro_rules! settings {
    (@struct $(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $key:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$about])* pub $key: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
    (
        { $($(#[$top_doc:meta])* $top:ident: $top_type:ty = $top_default:expr => $top_kind:ident,)* }
        $($(#[$doc:meta])* $section:ident: $name:ident {
            $($(#[$about:meta])* $key:ident: $type:ty = $default:expr => $kind:ident,)*
        })*
    ) => {
        $(settings!(@struct $(#[$doc])* $name { $($(#[$about])* $key: $type = $default,)* });)*
        settings!(@struct #[doc = "The keys of the configuration file."] Settings {
            $($(#[$top_doc])* $top: $top_type = $top_default,)*
            $($(#[$doc])* $section: $name = $name::default(),)*
        });

        impl Settings {
            /// Every key, with its section.
            pub(super) fn fields(&mut self) -> Vec<(&'static str, Field<'_>)> {
                vec![
                    $((stringify!($top), Field::$top_kind(&mut self.$top)),)*
                    $($((concat!(stringify!($section), ".", stringify!($key)), Field::$kind(&mut self.$section.$key)),)*)*
                ]
            }
        }
    };
}

settings! {
    {
        /// The directory of the sockets, if set.
        runtime_dir: Option<PathBuf> = None => OptionalPath,
        /// The directory of the history, if set.
        state_dir: Option<PathBuf> = None => OptionalPath,
        /// The node's name in reports, in place of its host name.
        node_name: Option<String> = None => Name,
        /// The group, by name or number, whose members see and change every job.
        operators_group: Option<String> = None => Name,
        /// The containers whose callers count as the host's: jobs' IDs and cgroups' paths.
        trusted_containers: Vec<String> = Vec::new() => Containers,
    }
    /// Where to find the drivers.
    devices: Devices {
        /// Where sysfs is mounted.
        sysfs: PathBuf = "/sys".into() => Directory,
        /// The NVML library, in place of the one on the loader's path.
        nvml_library: Option<PathBuf> = None => Library,
        /// How AMD's GPUs are read.
        amd_backend: AmdBackend = AmdBackend::Sysfs => AmdBackend,
    }
    /// How jobs are found and ended.
    jobs: Jobs {
        /// How long a job may be without processes before it counts as ended.
        end_grace: Duration = Duration::from_secs(10) => Time,
        /// How often cgroups and processes are searched for jobs.
        survey_every: Duration = Duration::from_secs(2) => Time,
        /// What Slurm's GPU numbers follow.
        slurm_gpu_order: SlurmGpuOrder = SlurmGpuOrder::Unknown => GpuOrder,
        /// The owner of Flux's system instance, by name or number, if set.
        flux_user: Option<String> = None => Name,
    }
    /// The thresholds of verdicts.
    verdicts: Verdicts {
        /// The length of time over which a running job is judged.
        window: Duration = 5 * MINUTE => Time,
        /// How long a job may make no progress before it can be stalled.
        stall_after: Duration = 5 * MINUTE => Time,
        /// How long a job's devices may be unused before it is idle.
        idle_after: Duration = 10 * MINUTE => Time,
        /// The busy fraction below which a device is unused.
        idle_below: f64 = 0.01 => SmallFraction,
        /// The efficiency from which a job is computing.
        computing_from: f64 = 0.7 => Fraction,
        /// The fraction of its power limit from which a device with work in flight is running a kernel.
        high_power: f64 = 0.35 => Fraction,
        /// Whether no job runs a long kernel that the driver shows as a collective that spins.
        spin_is_hang: bool = false => Switch,
        /// The fraction of a core from which a process is computing.
        active_cpu: f64 = 0.05 => SmallFraction,
    }
    /// The reading of jobs' stacks.
    stacks: Stacks {
        /// Whether stacks are read, on request and when a job is held up.
        enabled: bool = true => Switch,
    }
    /// The settings of Slurm's hooks. Each hook reads the file again.
    slurm: Slurm {
        /// Whether a task that chooses no level gets the shim.
        inject: bool = true => Switch,
        /// The level of CUDA and HIP in such a task: "states" or "full".
        cuda_hip_level: &'static str = "states" => Level,
        /// Whether the Epilog writes reports.
        reports: bool = true => Switch,
        /// The directory of the reports. `%u` stands for the owner's name.
        report_dir: PathBuf = "/var/log/gputally".into() => Directory,
        /// The directory in which the hooks leave notes for the daemon, if set.
        spool_dir: Option<PathBuf> = None => OptionalPath,
    }
    /// Where Kubernetes tells of the node's pods.
    kubernetes: Kubernetes {
        /// The kubelet's directory of pods' logs, whose entries give their names.
        pod_logs: PathBuf = "/var/log/pods".into() => Directory,
        /// The socket of the kubelet's pod-resources API.
        kubelet_socket: PathBuf = "/var/lib/kubelet/pod-resources/kubelet.sock".into() => Directory,
        /// The directory of the service account with which to make Events and read DRA devices, if set.
        service_account: Option<PathBuf> = None => OptionalPath,
    }
    /// `/metrics` for Prometheus.
    metrics: Metrics {
        /// Where to listen, if anywhere.
        listen: Option<SocketAddr> = None => Address,
        /// The file with the token that a scraper must send.
        token_file: Option<PathBuf> = None => OptionalPath,
        /// Whether jobs have series even without a token.
        public_jobs: bool = false => Switch,
    }
    /// gRPC for other hosts. All the files are PEM.
    tcp: Tcp {
        /// Where to listen, if anywhere.
        listen: Option<SocketAddr> = None => Address,
        /// The node's certificate.
        certificate: Option<PathBuf> = None => OptionalPath,
        /// The certificate's private key, unless that is in the same file.
        key: Option<PathBuf> = None => OptionalPath,
        /// The certificate of the authority that signs clients'.
        authority: Option<PathBuf> = None => OptionalPath,
        /// The authority's revocation lists.
        revoked: Option<PathBuf> = None => OptionalPath,
        /// The certificates of the clients that may change things.
        operators: Option<PathBuf> = None => OptionalPath,
    }
    /// The history on disk.
    history: History {
        /// Whether a history is kept.
        enabled: bool = true => Switch,
        /// The age at which finished jobs and events are deleted.
        keep_for: Duration = 30 * DAY => Retention,
        /// The size, in bytes, beyond which the oldest are deleted.
        max_size: u64 = 256_000_000 => Size,
        /// How often running jobs are saved.
        checkpoint_every: Duration = Duration::from_secs(30) => Time,
    }
}

/// How AMD's GPUs are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmdBackend {
    /// The kernel's files.
    Sysfs,
    /// The ROCm SMI library, in a build with the `rocm-smi` feature.
    RocmSmi,
}

/// What the numbers in `SLURM_JOB_GPUS` and `SLURM_STEP_GPUS` follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlurmGpuOrder {
    /// The operator has not said.
    Unknown,
    /// PCI addresses, as with `AutoDetect=nvml`.
    Pci,
    /// The device files' minor numbers, as with `File=/dev/nvidia[0-3]`.
    Minor,
    /// The GPUs with these names, in this order.
    Listed(Vec<String>),
}

impl Jobs {
    /// The UID of `flux_user`, which is `flux` by default. `None` if there is no such user.
    pub fn flux_uid(&self) -> Option<u32> {
        let name = self.flux_user.as_deref().unwrap_or("flux");
        name.parse().ok().or_else(|| Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw()))
    }
}

impl Verdicts {
    /// The thresholds that the model applies. The collector applies the rest.
    pub(crate) fn thresholds(&self) -> Thresholds {
        let Self { stall_after, idle_after, idle_below, computing_from, .. } = *self;
        Thresholds { stall_after, idle_after, idle_below, computing_from }
    }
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
