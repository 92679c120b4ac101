//! GPUs that pods hold and never open.

use super::cluster::{Cluster, gpu};
use crate::devices::fake_nvml::mig_uuid;
use crate::support::*;

pub fn pods_that_never_open_their_gpus_hold_them(cluster: &Cluster) {
    cluster.apply("holders");
    for (pod, device) in [
        ("whole", gpu(0)),
        ("share", gpu(1)),
        ("mig", mig_uuid('a')),
        ("gke-mig", mig_uuid('b')),
        ("claim", gpu(3)),
    ] {
        let job = cluster.job_when(&format!("default/{pod}"), |job| job["devices"][0]["deviceId"] == *device);
        assert_eq!(items(&job["devices"]).len(), 1, "{job:#}");
        assert_eq!(job["allocation"]["evidence"], "ALLOCATION_EVIDENCE_KUBELET");
        assert_eq!(
            job["labels"],
            serde_json::json!({"namespace": "default", "pod": pod, "container": "main"})
        );
    }
    let is_idle = |job: &Value| job["verdict"]["kind"] == "VERDICT_KIND_IDLE" && job["command"] == "program";
    cluster.job_when("default/whole", is_idle);
    assert!(
        cluster.event("default", "whole", "JobIdle").contains(&format!("IDLE: {} has been under", gpu(0)))
    );
    for table in ["jobs", "gpus", "ps"] {
        assert!(cluster.run(&format!("gputally {table}")).contains("default/whole"), "{table}");
    }

    cluster.account("default", "network-card");
    assert_eq!(cluster.run("gputally pick").trim(), gpu(4));
    assert!(cluster.try_run("gputally pick -n 2").stderr.contains("2 wanted, 1 free, 5 held by a job"));
    cluster.apply("initializing");
    cluster.job_when("default/initializing", |job| job["devices"][0]["deviceId"] == *gpu(4));
    assert!(cluster.try_run("gputally pick").stderr.contains("0 free"));
    cluster.run("kubectl delete pods share mig gke-mig claim network-card initializing");
    wait_for("the GPUs to be free", || cluster.try_run("gputally pick -n 3").status.success().then_some(()));
}
