//! The Helm chart on a real kubelet, API server and containerd.

mod allocations;
mod chart;
mod cluster;
mod endings;
mod injection;
mod isolation;
mod nodes;
mod training;

use libtest_mimic::Trial;

use self::cluster::Cluster;
use crate::devices::fake_nvml::NVML;
use crate::jobs::node::{V1, V2};
use crate::metrics::prometheus::PROMETHEUS;
use crate::support::{Need, case};

const HELM: Need = Need::Tool("kubernetes/bin/helm");

pub fn cases() -> Vec<Trial> {
    let [containerd, torch, prometheus] =
        ["containerd/usr/bin/containerd", "torch/bin/python", PROMETHEUS].map(Need::Tool);
    let mut cases: Vec<_> = chart::cases().into_iter().chain(nodes::cases()).collect();
    cases.push(case!(
        a_cluster_from_install_to_uninstall,
        Need::Root,
        HELM,
        V1,
        V2,
        NVML,
        containerd,
        torch,
        prometheus
    ));
    cases
}

/// A cluster is slow to start, so one serves all of these in turn.
fn a_cluster_from_install_to_uninstall() {
    let cluster = &Cluster::start();
    cluster.install(3);
    cluster.await_daemon();
    allocations::pods_that_never_open_their_gpus_hold_them(cluster);
    injection::gpu_pods_get_the_shim_unless_they_opt_out(cluster);
    endings::an_exec_a_deletion_and_a_retry_are_no_failures(cluster);
    isolation::root_in_a_pod_sees_only_its_own_job(cluster);
    isolation::a_daemon_in_a_cgroup_namespace_finds_pods(cluster);
    training::a_hang_of_two_pods_is_one_stall(cluster);
    chart::the_daemons_pod_knows_its_node_and_its_gpus_health(cluster);
    injection::pods_start_whatever_becomes_of_the_daemon(cluster);
}
