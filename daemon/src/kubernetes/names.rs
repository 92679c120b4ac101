//! Pods' and containers' names, from the names of the kubelet's log files. No log is read.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use itertools::Itertools;

use super::pods::Pod;

/// A step is named by the start of its container's ID.
const STEP_DIGITS: usize = 12;

/// The pods with their UIDs, oldest first. `directory` has a `NAMESPACE_POD_UID` for each.
pub(super) fn read(directory: &Path) -> io::Result<Vec<(String, Pod)>> {
    let links = std::fs::read_dir(directory.with_file_name("containers")).into_iter().flatten().flatten();
    let containers = links.filter_map(|link| container(link.file_name().to_str()?)).into_group_map();
    let each = std::fs::read_dir(directory)?.flatten().filter_map(|entry| {
        let [namespace, name, uid] = fields(entry.file_name().to_str()?)?;
        let containers = containers.get(&[namespace.clone(), name.clone()]).into_iter().flatten().cloned();
        let found = entry.metadata().ok()?;
        let made = found.created().or(found.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
        Some((made, uid, Pod { namespace, name, containers: containers.collect(), ..Pod::default() }))
    });
    Ok(each.sorted_by_key(|(made, ..)| *made).map(|(_, uid, pod)| (uid, pod)).collect())
}

/// No name in Kubernetes has an underscore.
fn fields(name: &str) -> Option<[String; 3]> {
    name.split('_').map(str::to_owned).collect_array()
}

/// Takes `POD_NAMESPACE_CONTAINER-ID.log` apart.
fn container(link: &str) -> Option<([String; 2], (String, String))> {
    let [pod, namespace, rest] = fields(link)?;
    let (name, id) = rest.rsplit_once('-')?;
    Some(([namespace, pod], (id.get(..STEP_DIGITS)?.to_owned(), name.to_owned())))
}
