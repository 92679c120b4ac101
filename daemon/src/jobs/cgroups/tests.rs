//! Controllers' files and mounts that the end-to-end tests' cgroups do not have, in ordinary folders.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use super::{Cgroups, Hierarchy, lines};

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
fn a_folder_that_anyone_may_write_to_has_no_keeper() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("open/below")).unwrap();
    let hierarchy = Hierarchy::new(&[], root.path().into(), "/");
    for (mode, has_keeper) in [(0o755, true), (0o777, false)] {
        for folder in ["", "open/below", "open"] {
            let mode = if folder == "open" { mode } else { 0o755 };
            fs::set_permissions(root.path().join(folder), fs::Permissions::from_mode(mode)).unwrap();
        }
        assert_eq!(hierarchy.keeper(&["open", "below"]).is_some(), has_keeper);
    }
}

#[test]
fn a_path_keeps_its_colons_and_a_doubtful_line_is_left_out() {
    let read: Vec<_> = lines("2:pids:/a:b/c\n1:cpu:/../d\n0::/slurm/uid_1/job_12").collect();
    assert_eq!(read, [("pids", vec!["a:b", "c"])]);
}
