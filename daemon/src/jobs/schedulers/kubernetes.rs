//! Kubernetes: a pod is a job, and its containers are the steps.

use super::scheduler::{Scheduler, container, is_hex};

pub(super) const KUBERNETES: Scheduler =
    Scheduler { source: "k8s", job, step, has_own_dev: true, ..Scheduler::PLAIN };

fn job(above: &[&str], directory: &str) -> Option<String> {
    let uid = match above {
        [.., "kubepods"] | [.., "kubepods", "burstable" | "besteffort"] => directory.strip_prefix("pod")?,
        // A runtime that is not told of the systemd driver makes one directory, `SLICE:RUNTIME:CONTAINER`.
        _ => {
            let slice = directory.split(':').next()?.strip_suffix(".slice")?;
            slice.rsplit_once("-pod").filter(|(class, _)| class.contains("kubepods"))?.1
        }
    };
    let uid = uid.replace('_', "-");
    (uid.len() <= 36 && is_hex(&uid.replace('-', ""), 32)).then_some(uid)
}

fn step(directory: &str, below: &[&str]) -> (Option<String>, Option<u32>) {
    let mut names = std::iter::once(&directory).chain(below.first());
    (names.find_map(|name| container(name.trim_end_matches(".scope").rsplit([':', '-']).next()?)), None)
}
