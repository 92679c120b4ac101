//! Parses the paths of cgroups, and `/proc/PID/cgroup`.

/// Each line's controllers and path. A path may hold colons. A last line that was cut short is left out.
pub(super) fn all_lines(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    text.split_inclusive('\n').filter_map(|line| {
        let (controllers, path) = line.strip_suffix('\n')?.split_once(':')?.1.split_once(':')?;
        Some((controllers, parts(path)))
    })
}

/// The lines whose cgroup is inside the daemon's cgroup namespace.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    all_lines(text).filter(|(_, path)| !path.iter().any(|&directory| directory == ".." || directory == "."))
}

/// Whether a `/proc/PID/cgroup` has a path at or below `cgroup`.
pub(crate) fn is_within(text: &str, cgroup: &str) -> bool {
    lines(text).any(|(_, path)| path.starts_with(&parts(cgroup)))
}

pub(crate) fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|directory| !directory.is_empty()).collect()
}

pub(crate) fn joined(path: &[&str]) -> String {
    format!("/{}", path.join("/"))
}
