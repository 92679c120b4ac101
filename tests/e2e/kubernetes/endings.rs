//! Processes that end with an error in jobs that have not failed.

use super::cluster::Cluster;
use crate::support::*;

const FAILED: &str = "VERDICT_KIND_FAILED";

pub fn an_exec_a_deletion_and_a_retry_are_no_failures(cluster: &Cluster) {
    cluster.apply("endings");
    cluster.job_when("default/retried", |job| job["verdict"]["kind"] == FAILED);

    cluster.job_when("default/deleted", |job| items(&job["processes"]).len() == 1);
    assert!(!cluster.try_run("kubectl exec deleted -- /program crash").status.success());
    let job = cluster.job_when("default/deleted", |job| job["processes"][1]["exit"]["signal"] == 11);
    assert!(job["verdict"]["evidence"]["firstDeath"].is_null(), "{job:#}");
    cluster.run("kubectl delete pod deleted");
    let job = cluster.job_when("default/deleted", |job| job["state"] == "JOB_STATE_ENDED");
    assert_eq!(job["processes"][0]["exit"]["code"], 1, "{job:#}");
    assert_ne!(job["verdict"]["kind"], FAILED, "{job:#}");
    assert!(!cluster.run("kubectl get events --field-selector reason=JobFailed").contains("deleted"));

    let has_lost_one = |job: &Value| {
        job["runningProcessCount"] == 1 && items(&job["nodes"]).iter().any(|pod| pod["verdict"] == FAILED)
    };
    assert_ne!(cluster.job_when("default/sweep", has_lost_one)["verdict"]["kind"], FAILED);
    cluster.run("kubectl delete job sweep");

    cluster.run("kubectl wait job/retried --for condition=Complete --timeout 2m");
    let job = cluster
        .job_when("default/retried", |job| job["verdict"]["kind"].as_str().is_some_and(|it| it != FAILED));
    assert_eq!(items(&job["processes"]).len(), 1, "{job:#}");
}
