//! The chart's options, and the daemon's own pod.

use std::process::Command;

use libtest_mimic::Trial;

use super::HELM;
use super::cluster::{Cluster, NAMESPACE, gpu};
use crate::devices::fake_nvml::GPU_IS_LOST;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![case!(options_add_objects_and_mistakes_are_named, HELM)]
}

fn options_add_objects_and_mistakes_are_named() {
    let home = scratch();
    let render = |values: &str| {
        let mut helm = Command::new("unshare");
        helm.args(["--map-root-user", "--net"]).arg(tools("kubernetes/bin/helm")).env("HOME", home.path());
        finish(helm.args(["template", "--set", values]).arg(repo("deploy/helm/gputally")))
    };
    let plain = render("nri.enabled=true").succeeded().stdout;
    assert!(plain.contains(&format!("localhost/gputally:{}", env!("CARGO_PKG_VERSION"))));
    for (option, text) in [
        ("serviceMonitor.enabled=true", "kind: ServiceMonitor"),
        ("prometheusRule.enabled=true,prometheusRule.labels.release=a", "- alert: GputallyJobStalled"),
        ("dashboard.enabled=true", "gputally_device_utilization"),
        ("nvidia.mig=true", "- SYS_ADMIN"),
        ("nvidia.libraryDir=/nvidia", "privileged: true"),
        ("config.verdicts.stall_after=10m", r#"stall_after = "10m""#),
    ] {
        assert!(render(option).succeeded().stdout.contains(text) && !plain.contains(text), "{option}");
    }
    assert!(
        plain.contains("/var/run/nri")
            && !render("nri.enabled=false").succeeded().stdout.contains("/var/run/nri")
    );
    assert!(render("nri.container=all").stderr.contains("'container' not allowed"));
}

pub fn the_daemons_pod_knows_its_node_and_its_gpus_health(cluster: &Cluster) {
    for check in ["configuration", "daemon", "sockets", "cgroups", "driver", "injection"] {
        let finding = cluster.doctor(check);
        assert_eq!(finding["status"], "ok", "{finding:#}");
    }
    // The test's whole node is in a PID namespace.
    let finding = cluster.doctor("permissions");
    assert!(finding["detail"].as_str().unwrap().starts_with("the daemon has a pid namespace"), "{finding:#}");

    let health =
        || cluster.try_run(&format!("kubectl exec {NAMESPACE} daemonset/gputally -- gputally health"));
    assert_eq!(health().succeeded().stdout, "5 GPUs are healthy\n");
    cluster.nvml.set(&format!("4.utilization {GPU_IS_LOST}"));
    let found = wait_for("the fault", || Some(health()).filter(|it| it.status.code() == Some(1)));
    assert!(found.stdout.starts_with(&format!("{}… is lost", &gpu(4)[..12])), "{found:?}");
    assert_eq!(cluster.try_run("gputally health --runtime-dir /run/none").status.code(), Some(2));
}
