//! Controllers' files and mounts that the end-to-end tests' cgroups do not have, in ordinary directories.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{ALL, Cgroups, Hierarchy, is_within, lines};
use crate::jobs::Resolver;
use crate::os::{Pid, ProcessInfo};

fn write(root: &Path, file: &str, text: &str) {
    let path = root.join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[test]
fn memory_leaves_out_the_page_cache() {
    for (controllers, stat) in [
        (&[][..], "anon 100\nfile 9000\nshmem 20\nanon_thp 50\n"),
        (&["memory"], "cache 9000\nrss 7\nshmem 1\ntotal_cache 9000\ntotal_rss 100\ntotal_shmem 20\n"),
    ] {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "job/memory.stat", stat);
        let cgroups = Cgroups::new(vec![Hierarchy::new(controllers, root.path().into(), "/")], "");
        assert_eq!(cgroups.contents(&["/job".into()], Some("/job")).memory_bytes, Some(120));
    }
}

#[test]
fn a_containers_mount_starts_below_the_root() {
    let root = tempfile::tempdir().unwrap();
    write(root.path(), "job/cpuacct.usage", "1500\n");
    let cgroups = Cgroups::new(vec![Hierarchy::new(&["cpuacct"], root.path().into(), "/docker/node")], "");
    let cpu = |path: &str| cgroups.contents(&[path.into()], Some(path)).cpu;
    assert_eq!((cpu("/docker/node/job"), cpu("/job")), (Some(Duration::from_nanos(1500)), None));
    assert_eq!(cgroups.memberships("4:cpu,cpuacct:/a\n3:blkio:/b\n0::/c\n").count(), 1);
}

#[test]
fn a_directory_that_anyone_may_write_to_has_no_keeper() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("open/below")).unwrap();
    let hierarchy = Hierarchy::new(&[], root.path().into(), "/");
    for (mode, has_keeper) in [(0o755, true), (0o777, false)] {
        for directory in ["", "open/below", "open"] {
            let mode = if directory == "open" { mode } else { 0o755 };
            fs::set_permissions(root.path().join(directory), fs::Permissions::from_mode(mode)).unwrap();
        }
        assert_eq!(hierarchy.dir_owner(&["open", "below"]).is_some(), has_keeper);
    }
}

#[test]
fn a_path_keeps_its_colons_and_a_doubtful_line_is_left_out() {
    let read: Vec<_> = lines("2:pids:/a:b/c\n1:cpu:/../d\n0::/slurm/uid_1/job_12").collect();
    assert_eq!(read, [("pids", vec!["a:b", "c"])]);
}

#[test]
fn fuzz_cgroup_paths() {
    let container = "0123456789abcdef".repeat(4);
    #[rustfmt::skip]
    let words = [
        "\n0::/", "\n4:cpu,cpuacct:/", "\n", "/", "/", "..", ":", "-", "_", ".", "1", "42", "4294967296", "é", "\\x2d",
        "slurm/uid_1/", "system.slice/slurmstepd.scope/", "job_", "/step_", "/user/task_", "s", "kubepods/", "pod",
        "pbs_jobs.service/jobid/", "docker", "libpod-", "imp-shell-", "shell-", ".scope", ".service", ".slice", &container,
        "01234567-89ab-cdef-0123-456789abcdef",
    ];
    let root = tempfile::tempdir().unwrap();
    for directory in
        ["slurm/uid_1", "system.slice/slurmstepd.scope", "kubepods", "pbs_jobs.service/jobid", "docker"]
    {
        fs::create_dir_all(root.path().join(directory)).unwrap();
    }
    let mounts =
        [&[][..], &["cpuacct"]].map(|controllers| Hierarchy::new(controllers, root.path().into(), "/"));
    let cgroups = Arc::new(Cgroups::new(mounts.into(), ""));
    let (resolver, own) =
        (Resolver::Node(Arc::clone(&cgroups)), ProcessInfo::of(Pid(std::process::id())).unwrap());
    gputally_fuzz::explore(2000, |input| {
        let text = format!("0::/{}\n", String::from_utf8_lossy(&gputally_fuzz::text(input, &words)));
        for (_, path) in lines(&text) {
            assert!(!path.contains(&".."));
            // With every directory in place, whichever the test has not made.
            for (depth, scheduler) in (0..path.len().min(8)).flat_map(|depth| ALL.map(|it| (depth, it))) {
                if let Some(name) = (scheduler.job)(&path[..depth], path[depth]) {
                    assert!(!name.is_empty() && !name.contains('/'), "{name:?}");
                    (scheduler.owner)(&path[..depth]);
                    (scheduler.step)(path[depth], &path[depth + 1..]);
                }
            }
        }
        let process = ProcessInfo { cgroups: Some(text.as_str().into()), ..own.clone() };
        let placement = resolver.resolve(&process, |_| true).unwrap();
        assert!(placement.cgroup.is_none_or(|cgroup| is_within(&text, &cgroup)), "{text:?}");
    });
}
