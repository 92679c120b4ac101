//! A real cluster of one node with made-up GPUs, and the chart in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::devices::fake_nvml::{FakeNvml, mig_uuid};
use crate::support::*;

pub const NAMESPACE: &str = "--namespace=gputally";

/// No other test's daemon has these. GPU 1 is shared, 2 is in MIG mode, 3 is the DRA driver's and 4 is nobody's.
pub fn gpu(number: usize) -> String {
    format!("GPU-6b38730{number}-0000-4000-8000-0123456789ab")
}

pub struct Cluster {
    plugins: Option<Running>,
    process: Running,
    pub nvml: FakeNvml,
    directory: tempfile::TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        let directory = scratch();
        make_images(directory.path());
        let mut script = Command::new(repo("tests/kubernetes/cluster.sh"));
        let process = Running::start(script.arg("start").arg(directory.path()));
        let mut cluster = Self { plugins: None, process, nvml: FakeNvml::with_cards(5), directory };
        assert_eq!(cluster.process.read_line(), "ready");

        for card in 0..5 {
            let lines = format!("uuid {}|minor 4{card}|utilization 0|xids", gpu(card));
            cluster
                .nvml
                .set(&Vec::from_iter(lines.split('|').map(|line| format!("{card}.{line}"))).join("\n"));
        }
        cluster.nvml.divide(2, &[('a', 1, 0), ('b', 2, 0)]);
        let shares = Vec::from_iter((0..12).map(|share| format!("{}::{share}", gpu(1)))).join(",");
        let mut plugins = cluster.command(tools("venv/bin/python"));
        plugins.arg(repo("tests/fakes/gpu_plugins.py")).args([
            format!("nvidia.com/gpu={}", gpu(0)),
            format!("nvidia.com/gpu.shared={shares}"),
            format!("nvidia.com/mig-1g={}", mig_uuid('a')),
            "example.com/mig=nvidia42/gi2".into(),
            "example.com/gpu=nvidia44".into(),
            // The address of GPU 4.
            "example.com/rdma=0000:4b:00.0".into(),
        ]);
        assert_eq!(cluster.plugins.insert(Running::start(&mut plugins)).read_line(), "ready");
        cluster
    }

    pub fn dir(&self) -> &Path {
        self.directory.path()
    }

    /// A command on the node, as root.
    pub fn command(&self, program: impl Into<PathBuf>) -> Command {
        let mut command = Command::new(repo("tests/kubernetes/cluster.sh"));
        command.arg("enter").arg(self.dir()).arg(program.into());
        command
    }

    /// `words` are split at spaces.
    pub fn try_run(&self, words: &str) -> Finished {
        let (program, arguments) = words.split_once(' ').unwrap();
        let program = if program == "gputally" { env!("CARGO_BIN_EXE_gputally") } else { program };
        finish(self.command(program).args(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.try_run(words).succeeded().stdout
    }

    /// The node's own `gputally`, which reaches the chart's daemon. Null if that fails.
    pub fn query(&self, words: &str) -> Value {
        serde_json::from_str(&self.try_run(&format!("gputally {words} --json")).stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn job_when(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(name, || Some(self.query(&format!("report {name}"))).filter(&holds))
    }

    /// Applies a file of `tests/kubernetes/workloads`.
    pub fn apply(&self, name: &str) {
        let text = fs::read_to_string(repo(&format!("tests/kubernetes/workloads/{name}.yaml"))).unwrap();
        let text = text.replace("@REPO@", repo("").to_str().unwrap()).replace("@DRA_GPU@", &gpu(3));
        fs::write(self.dir().join("workload.yaml"), text.replace("@BINARY@", env!("CARGO_BIN_EXE_gputally")))
            .unwrap();
        self.run("kubectl apply --filename workload.yaml");
    }

    /// The first line of a pod's log, once there is one.
    #[track_caller]
    pub fn account(&self, namespace: &str, pod: &str) -> Value {
        let log = || self.try_run(&format!("kubectl logs --namespace {namespace} {pod}")).stdout;
        wait_for(pod, || serde_json::from_str(log().lines().next()?).ok())
    }

    /// The message of a pod's Event, once `kubectl describe` shows it.
    #[track_caller]
    pub fn event(&self, namespace: &str, pod: &str, reason: &str) -> String {
        let description = || self.run(&format!("kubectl describe pod --namespace {namespace} {pod}"));
        wait_for(reason, || description().lines().find(|line| line.contains(reason)).map(str::to_owned))
    }

    /// Installs or upgrades the chart, with only what the fake driver and short thresholds need.
    pub fn install(&self, stall_after: u32) {
        let (library, script) = (FakeNvml::library(), self.nvml.device_file().with_file_name("script"));
        let directories = [("library", library.parent()), ("script", script.parent())];
        let values = json!({
            "config": {
                "devices": {"nvml_library": library},
                "jobs": {"survey_every": "500ms"},
                "verdicts": {"window": 3, "stall_after": stall_after, "idle_after": 3},
            },
            "extraEnv": [{"name": "FAKE_NVML", "value": script}],
            "extraVolumes": directories.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}})),
            "extraVolumeMounts": directories.map(|(name, path)| json!({"name": name, "mountPath": path})),
        });
        fs::write(self.dir().join("values.json"), values.to_string()).unwrap();
        let chart = repo("deploy/helm/gputally").display().to_string();
        self.run(&format!(
            "helm upgrade --install gputally {chart} {NAMESPACE} --create-namespace --values values.json"
        ));
    }

    /// Waits until the daemon answers and the plug-in is connected.
    pub fn await_daemon(&self) {
        self.run(&format!("kubectl rollout status daemonset/gputally {NAMESPACE} --timeout 2m"));
        wait_for("the plug-in", || (self.doctor("kubernetes")["status"] == "ok").then_some(()));
    }

    /// One of the checks of a `doctor` in the daemon's pod.
    pub fn doctor(&self, check: &str) -> Value {
        let output =
            self.try_run(&format!("kubectl exec {NAMESPACE} daemonset/gputally -- gputally doctor --json"));
        let all: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        items(&all["checks"]).iter().find(|it| it["name"] == check).cloned().unwrap_or_default()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = format!("kubectl logs {NAMESPACE} daemonset/gputally --all-containers");
            let warnings = "kubectl get events -A --field-selector type=Warning,reason!=MissingClusterDNS";
            for words in ["kubectl get pods -A", warnings, &logs, "gputally jobs --all"] {
                let Finished { stdout, stderr, .. } = self.try_run(words);
                eprintln!("{words}:\n{stdout}{stderr}");
            }
        }
        self.process.wait();
    }
}

fn make_images(directory: &Path) {
    let mut image = Command::new(repo("scripts/image.py"));
    finish(image.arg(env!("CARGO_BIN_EXE_gputally")).arg(directory.join("gputally.tar"))).succeeded();
    let include = format!("-I{}", repo("shim/include").display());
    let builds = [&[][..], &["-static", "-DSTATIC"], &["-shared", "-fPIC", "-Dmain=unused"]];
    let programs = builds.map(|flags| compile("workloads/pod.c", &[flags, &[&include]].concat()));
    let mut others = Command::new(tools("venv/bin/python"));
    others.arg("-B").arg(repo("tests/kubernetes/images.py")).arg(directory).args(programs);
    finish(others.arg(tools("containerd/usr/bin/busybox"))).succeeded();
}
