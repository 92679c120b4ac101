//! Which pods get the shim, and that none is ever kept from starting.

use serde_json::json;

use super::cluster::{Cluster, NAMESPACE};
use crate::support::*;

pub fn gpu_pods_get_the_shim_unless_they_opt_out(cluster: &Cluster) {
    cluster.apply("restricted");
    for (pod, has_shim) in [
        ("gpu", true),
        ("no-gpu", false),
        ("opts-in", true),
        ("opts-out", false),
        ("mistyped", false),
        ("in-the-way", false),
    ] {
        assert_eq!(
            cluster.account("restricted", pod),
            json!({"shim": has_shim, "own": true, "api": false}),
            "{pod}"
        );
    }
    assert_eq!(cluster.account("restricted", "static")["shim"], false);
    let log = cluster.run(&format!("kubectl logs {NAMESPACE} daemonset/gputally --container nri-plugin"));
    assert!(log.contains("main of restricted/mistyped gets no shim: its gputally/level"), "{log}");

    let job = cluster.job_when("restricted/gpu", |job| job["regions"][0]["name"] == "main");
    assert_eq!(job["uid"], 1000);
    let job = cluster.job_when("restricted/opts-in", |job| job["labels"]["container"] == "main");
    assert_eq!(job["processes"][0]["level"], "LEVEL_STATES");
    assert!(cluster.event("restricted", "crashes", "JobFailed").contains("SIGSEGV"));
    cluster.run("kubectl delete pods --all --namespace restricted");
}

pub fn pods_start_whatever_becomes_of_the_daemon(cluster: &Cluster) {
    let token =
        || cluster.run(&format!("kubectl get secret gputally {NAMESPACE} --output jsonpath={{.data.token}}"));
    let (first_token, held_since) = (token(), cluster.query("report default/whole")["startTime"].take());
    cluster.apply("restarting");
    let restarts = || {
        let counts = cluster
            .run("kubectl get pod restarting --output jsonpath={.status.containerStatuses[*].restartCount}");
        counts.split(' ').map(|count| count.parse().unwrap_or(0)).min().unwrap_or(0)
    };
    let mut number = 0;
    let mut starts_with_shim = || {
        let before: u32 = restarts();
        number += 1;
        let options = "--image localhost/libc:1 --annotations gputally/level=full";
        cluster.run(&format!("kubectl run new-{number} {options}"));
        let account = cluster.account("default", &format!("new-{number}"));
        wait_for("a restart", || (restarts() > before).then_some(()));
        account["shim"] == true
    };
    // The node's processes are the test's own.
    let signal = |name: &str| {
        let script = format!(
            "for it in /proc/[0-9]*; do [ \"$(readlink $it/exe)\" != /usr/bin/gputally ] || kill -{name} ${{it#/proc/}}; done"
        );
        finish(cluster.command("sh").args(["-c", &script]));
    };

    signal("STOP");
    assert!(!starts_with_shim());
    signal("CONT");
    wait_for("the plug-in to reconnect", || starts_with_shim().then_some(()));
    signal("KILL");
    starts_with_shim();
    cluster.install(4);
    starts_with_shim();
    cluster.await_daemon();
    assert_eq!(token(), first_token);
    let resumed = cluster.job_when("default/whole", |job| !job.is_null());
    assert_eq!(resumed["startTime"].as_str().unwrap()[..19], held_since.as_str().unwrap()[..19]);
    assert_eq!(cluster.query("report restricted/crashes")["verdict"]["kind"], "VERDICT_KIND_FAILED");

    cluster.run("kubectl delete pod restarting");
    cluster.run("find /var/lib/gputally-shim -mindepth 1 -delete");
    cluster.apply("restarting");
    assert!(starts_with_shim());
    cluster.run(&format!("helm uninstall gputally {NAMESPACE}"));
    cluster.run(&format!("kubectl wait --for delete pods --all {NAMESPACE} --timeout 2m"));
    assert!(!starts_with_shim());
    let failures = cluster.run("kubectl get events --field-selector reason=Failed --no-headers");
    assert_eq!(failures, "");
}
