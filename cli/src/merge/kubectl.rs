//! Asks every node's daemon about a pod or a group, through `kubectl exec` in the DaemonSet's pods.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use gputally_proto::v1::{GetJobRequest, Job};
use tokio::process::Command;

use super::pods::{self, NodePods};
use super::srun::Task;
use crate::client::Client;
use crate::print;

/// The subcommand that runs in each pod.
pub const TASK_COMMAND: &str = "pod-reports";
const SELECTOR: &str = "--selector=app.kubernetes.io/name=gputally";
const COLUMNS: &str =
    "--output=custom-columns=:spec.hostPID,:spec.nodeName,:metadata.namespace,:metadata.name";
const AT_ONCE: usize = 32;

pub async fn ask(request: &GetJobRequest, timeout: Duration) -> Result<Vec<NodePods>> {
    let listed =
        kubectl(&["get", "pods", "--all-namespaces", "--no-headers", SELECTOR, COLUMNS], timeout).await;
    let listed = listed.context("cannot list gputally's pods")?;
    let rows = daemon_pods(&listed);
    ensure!(!rows.is_empty(), "the cluster has no pod of gputally's; see `kubectl config current-context`");

    let window = request.window_seconds.map(|seconds| format!("--window={seconds}"));
    let ask = async |[node, namespace, pod]: [&str; 3]| {
        let mut words =
            vec!["exec", "--namespace", namespace, pod, "--container=daemon", "--", "gputally", TASK_COMMAND];
        words.extend(window.as_deref().into_iter().chain(["--", &request.id]));
        let jobs =
            kubectl(&words, timeout).await.and_then(|text| Ok(serde_json::from_str::<Vec<Job>>(&text)?));
        (node.to_owned(), jobs.map_err(|error| format!("{error:#}")))
    };
    Ok(stream::iter(rows).map(&ask).buffered(AT_ONCE).collect().await)
}

/// Each pod's node, namespace and name. Any tenant can give a pod the label, but not the host's process IDs.
fn daemon_pods(listed: &str) -> Vec<[&str; 3]> {
    let row = |line| match Vec::from_iter(str::split_whitespace(line))[..] {
        ["true", node, namespace, pod] => Some([node, namespace, pod]),
        _ => None,
    };
    listed.lines().filter_map(row).collect()
}

async fn kubectl(arguments: &[&str], timeout: Duration) -> Result<String> {
    let output = Command::new("kubectl").args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(timeout, output).await;
    let output = output.map_err(|_| anyhow!("no answer within {}", humantime::format_duration(timeout)))?;
    let output = output.context("cannot run kubectl")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", errors.lines().next().unwrap_or("kubectl failed"));
    Ok(String::from_utf8(output.stdout)?)
}

/// Prints the reports of this node's pods.
#[tokio::main(flavor = "current_thread")]
pub async fn answer(task: Task, runtime_dir: &Path) -> Result<()> {
    let jobs = pods::on_node(&Client::connect(runtime_dir).await?, &task.request()).await?;
    print::answer(&serde_json::to_vec(&jobs)?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tenants_pod_with_the_label_is_not_asked() {
        let listed = "true     n1   gputally   gputally-x7\n<none>   n1   tenant   lookalike\n";
        assert_eq!(super::daemon_pods(listed), [["n1", "gputally", "gputally-x7"]]);
    }
}
