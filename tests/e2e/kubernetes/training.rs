//! An unmodified Indexed Job of two PyTorch pods, of which one has a data loader that is stuck on a lock.

use std::fs;
use std::process::Stdio;

use super::cluster::{Cluster, NAMESPACE};
use crate::metrics::prometheus::PROMETHEUS;
use crate::support::*;

pub fn a_hang_of_two_pods_is_one_stall(cluster: &Cluster) {
    cluster.apply("training");
    let is_stalled = |job: &Value| job["verdict"]["kind"] == "VERDICT_KIND_STALLED";
    let job = cluster.job_when("default/train", |job| is_stalled(job) && items(&job["nodes"]).len() == 2);
    assert_eq!(
        [&job["id"], &job["labels"]["group"], &job["labels"]["container"]],
        ["default/train", "train", "trainer"]
    );
    assert_eq!(job["verdict"]["diagnosis"]["culpritRanks"], serde_json::json!([1]), "{job:#}");
    assert!(items(&job["processes"]).iter().any(|it| it["rank"] == 1 && it["level"].is_string()), "{job:#}");
    let source = fs::read_to_string(repo("tests/corpus/programs/ddp.py")).unwrap();
    let place = format!("ddp.py:{}", 1 + source.lines().position(|line| line.ends_with("# @lock")).unwrap());
    wait_for("the stack", || {
        let text = cluster.run("gputally report default/train --all-nodes");
        (text.contains("STALLED") && text.contains("> Samples.__getitem__ at") && text.contains(&place))
            .then_some(())
    });

    fs::create_dir(cluster.dir().join("reports")).unwrap();
    for part in items(&job["nodes"]) {
        let pod = part["name"].as_str().unwrap();
        let event = cluster.event("default", pod, "JobStalled");
        assert!(event.contains("rank 1") && event.contains(&place), "{event}");
        let own = cluster.job_when(&format!("default/{pod}"), is_stalled);
        assert_eq!(own["hostname"], "node-1");
        fs::write(cluster.dir().join(format!("reports/{pod}.json")), own.to_string()).unwrap();
    }
    assert!(is_stalled(&cluster.query("report --merge reports")));
    // A pod with the same labels in another namespace is no part of it.
    let namesake = cluster.job_when("other/train", |job| job["labels"]["group"] == "train");
    assert_eq!([&namesake["labels"]["pod"], &namesake["labels"]["namespace"]], ["namesake", "other"]);

    prometheus_fires_one_alert(cluster);
    let spec = cluster.run("kubectl get job train --output jsonpath={.spec.template.spec}");
    cluster.run("kubectl delete job train --cascade=foreground");
    let ended = cluster.job_when("default/train", |job| job["state"] == "JOB_STATE_ENDED");
    assert_eq!(ended["verdict"]["diagnosis"]["culpritRanks"], serde_json::json!([1]), "{ended:#}");
    for part in items(&ended["nodes"]) {
        assert_eq!(part["verdict"], "VERDICT_KIND_STALLED", "{ended:#}");
    }
    a_pod_whose_peers_are_unseen_is_told_that_it_waits(cluster, &spec);
}

/// Pods of no group are judged apart, as those on different nodes are.
fn a_pod_whose_peers_are_unseen_is_told_that_it_waits(cluster: &Cluster, spec: &str) {
    for rank in 0..2 {
        let spec =
            spec.replace("/run/train", "/run/apart").replace("$JOB_COMPLETION_INDEX", &rank.to_string());
        let pod = format!(
            r#"{{"apiVersion": "v1", "kind": "Pod", "metadata": {{"name": "apart-{rank}"}}, "spec": {spec}}}"#
        );
        fs::write(cluster.dir().join("pod.json"), pod).unwrap();
        cluster.run("kubectl apply --filename pod.json");
    }
    let event = cluster.event("default", "apart-0", "JobWaiting");
    assert!(event.contains("WAITING") && event.contains("rank 0"), "{event}");
    cluster.run("kubectl delete pods apart-0 apart-1");
}

fn prometheus_fires_one_alert(cluster: &Cluster) {
    let template = "go-template={{.data.token|base64decode}}";
    let token = cluster.run(&format!("kubectl get secret gputally {NAMESPACE} --output {template}"));
    let rules = fs::read_to_string(repo("deploy/prometheus/gputally.rules.yml")).unwrap();
    fs::write(cluster.dir().join("rules.yml"), rules.replace("for: 5m", "for: 2s")).unwrap();
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [rules.yml]\nscrape_configs: \
         [{{job_name: gputally, authorization: {{credentials: '{token}'}}, static_configs: [{{targets: ['127.0.0.1:9411']}}]}}]"
    );
    fs::write(cluster.dir().join("prometheus.yml"), config).unwrap();
    let mut command = cluster.command(tools(PROMETHEUS));
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let _prometheus = Running::start(command.stderr(Stdio::null()));

    let finds = |query: &str| {
        let url = format!("http://127.0.0.1:9090/api/v1/query?query={query}");
        wait_for(query, || {
            let answer: Value =
                serde_json::from_str(&cluster.try_run(&format!("busybox wget -qO- {url}")).stdout).ok()?;
            Some(items(&answer["data"]["result"]).to_vec()).filter(|all| !all.is_empty())
        })
    };
    let alerts = finds("ALERTS{alertname='GputallyJobStalled',alertstate='firing'}");
    assert_eq!(alerts.len(), 1, "{alerts:?}");
    assert_eq!([&alerts[0]["metric"]["namespace"], &alerts[0]["metric"]["group"]], ["default", "train"]);
    assert_eq!(
        finds("gputally_job_device_held{namespace='default',container='trainer',pod=~'train-.*'}").len(),
        2
    );
    assert!(cluster.try_run("busybox wget -qO- http://127.0.0.1:9411/metrics").stderr.contains("401"));
}
