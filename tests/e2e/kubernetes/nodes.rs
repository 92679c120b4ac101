//! One group on two nodes. Each is a daemon with cgroups of its own, and the files that a kubelet and the plug-in leave.

use std::fs;
use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::devices::fake_nvml::{FakeNvml, NVML};
use crate::jobs::node::{Layout, Node, V2};
use crate::metrics::prometheus::{PROMETHEUS, Prometheus};
use crate::nodes::{OPENSSL, Site, address};
use crate::support::*;

/// Both ranks get one network namespace that has only loopback, and each goes into its own pod's cgroup.
const LAUNCH: &str = r#"
    PATH=$PATH:/usr/sbin; ip link set lo up
    for RANK in 0 1; do
        RANK=$RANK sh -c 'echo $$ >"$0/cgroup.procs"; exec "$PYTHON" "$PROGRAM" skip' "$1" & shift
    done
    wait"#;

pub fn cases() -> Vec<Trial> {
    let [torch, prometheus] = ["torch/bin/python", PROMETHEUS].map(Need::Tool);
    vec![case!(
        a_deadlock_across_nodes_is_one_report_and_one_alert,
        Need::Root,
        V2,
        NVML,
        OPENSSL,
        torch,
        prometheus
    )]
}

fn a_deadlock_across_nodes_is_one_report_and_one_alert() {
    let (site, logs) = (Site::new(), scratch());
    let uid = |rank: usize| format!("{:08x}-0000-4000-8000-00000000000{rank}", std::process::id());
    let nodes = [0, 1].map(|rank| {
        let directory = logs.path().join(rank.to_string());
        fs::create_dir_all(directory.join(format!("ml_train-{rank}_{}", uid(rank)))).unwrap();
        let config = format!(
            "[verdicts]\nstall_after = 2\n[metrics]\nlisten = 0\npublic_jobs = true\n\
             [kubernetes]\npod_logs = {directory:?}\nkubelet_socket = '/nonexistent'\n{}",
            site.config()
        );
        let node = Node::with(Layout::V2, FakeNvml::with_cards(0), &config);
        fs::create_dir(node.daemon.dir().join("pods")).unwrap();
        let note = node.daemon.dir().join(format!("pods/{}.json", uid(rank)));
        fs::write(note, r#"{"name": "train", "uid": "job/1"}"#).unwrap();
        node
    });
    let mut launch = Command::new("unshare");
    launch.args(["--net", "sh", "-ec", LAUNCH, "sh"]).stderr(Stdio::null());
    launch.args([0, 1].map(|rank| nodes[rank].tree.make(&format!("kubepods/pod{}", uid(rank))).remove(0)));
    launch.env("PYTHON", tools("torch/bin/python")).env("PROGRAM", repo("tests/corpus/programs/ddp.py"));
    launch.envs([
        ("WORLD_SIZE", "2"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", "29500"),
        ("GLOO_SOCKET_IFNAME", "lo"),
    ]);
    let _ranks = Running::start(&mut launch);

    let list = nodes.each_ref().map(|node| address(&node.daemon)).join(",");
    let report = |name: &str| finish(site.report("reader").args([name, "--json", "--nodes", &list]));
    let job = wait_for("the stall", || {
        let job: Value = serde_json::from_str(&report("ml/train").stdout).ok()?;
        (job["verdict"]["kind"] == "VERDICT_KIND_STALLED").then_some(job)
    });
    assert_eq!(job["verdict"]["diagnosis"]["kind"], "DIAGNOSIS_KIND_DEADLOCK");
    for (rank, part) in items(&job["nodes"]).iter().enumerate() {
        assert_eq!([&part["name"], &part["verdict"]], [&format!("train-{rank}"), "VERDICT_KIND_WAITING"]);
    }
    assert!(report("ml/train-1").succeeded().stdout.contains(&format!("k8s:{}", uid(1))));
    assert!(report("other/train").stderr.contains("no node has a pod or a group other/train"));

    let logs = nodes.each_ref().map(|node| node.daemon.log());
    let targets = logs.each_ref().map(|log| log.split_once("http://").unwrap().1.split_once('/').unwrap().0);
    let alert =
        Prometheus::scraping(&targets).finds("ALERTS{alertname='GputallyJobStalled', alertstate='firing'}");
    assert_eq!([&alert["namespace"], &alert["group"]], ["ml", "train"]);
    assert!(alert["instance"].is_null());
}
