//! What a pod may see of others, and what a daemon sees from inside a cgroup namespace.

use super::cluster::{Cluster, gpu};
use crate::devices::fake_nvml::FakeNvml;
use crate::support::*;

/// The pod has mounted the API's socket itself, which injection never does.
pub fn root_in_a_pod_sees_only_its_own_job(cluster: &Cluster) {
    cluster.apply("curious");
    let own = cluster.job_when("default/curious", |job| job["id"].is_string())["id"].take();
    let other = cluster.query("report default/whole")["id"].as_str().unwrap().to_owned();
    cluster.run("kubectl wait --for condition=Ready pod/curious --timeout 2m");
    let inside = |words: &str| cluster.try_run(&format!("kubectl exec curious -- /gputally {words}"));

    let jobs: Value = serde_json::from_str(&inside("jobs --all --json").succeeded().stdout).unwrap();
    assert_eq!(Vec::from_iter(items(&jobs["jobs"]).iter().map(|job| &job["id"])), [&own]);
    for words in ["gpus --long", "gpus --json", "ps --all --json", "events --json"] {
        let text = inside(words).succeeded().stdout;
        assert!(!text.contains(&other) && !text.contains("default/whole"), "{words}: {text}");
    }
    for words in ["report default/whole".into(), format!("report {other}"), format!("stacks {other}")] {
        assert!(inside(&words).stderr.contains("that this container may see"), "{words}");
    }
    assert!(inside(&format!("end {other}")).stderr.contains("may not register and end jobs"));
    assert_eq!(cluster.query("report default/whole")["state"], "JOB_STATE_RUNNING");
    cluster.run("kubectl delete pod curious");
}

/// containerd gives a pod a cgroup namespace only on cgroup v2, so these daemons are started by hand.
pub fn a_daemon_in_a_cgroup_namespace_finds_pods(cluster: &Cluster) {
    const SCRIPT: &str = r#"
        for top in /sys/fs/cgroup/*; do
            case $top in */cpuset) continue ;; esac
            mkdir -p $top/a/b && echo $$ >$top/a/b/cgroup.procs
        done
        exec unshare --mount --cgroup sh -c 'umount $0 && exec "$@"' "$@""#;
    let v1 = "freezer cpuset cpuacct memory devices pids systemd".split(' ');
    let v1 = Vec::from_iter(v1.map(|name| format!("/sys/fs/cgroup/{name}"))).join(" ");
    for (version, hidden) in [("v1", "/sys/fs/cgroup/unified"), ("v2", &v1)] {
        let directory = format!("--runtime-dir=/run/{version}");
        let mut command = cluster.command("sh");
        command.args(["-ec", SCRIPT, "sh", hidden, env!("CARGO_BIN_EXE_gputally"), "daemon", &directory]);
        command.arg("--nvml-library").arg(FakeNvml::library()).stderr(std::process::Stdio::null());
        let _daemon = Running::start(cluster.nvml.script(&mut command));
        let is_whole =
            |job: &Value| job["regions"][0]["name"] == "main" && job["devices"][0]["deviceId"] == *gpu(0);
        cluster.job_when(&format!("default/whole {directory}"), is_whole);
        let found = cluster.query(&format!("doctor {directory}"));
        let check = items(&found["checks"]).iter().find(|check| check["name"] == "cgroups").unwrap();
        assert_eq!([&check["status"], &check["detail"]], ["ok", &format!("{version} is mounted")]);
    }
}
