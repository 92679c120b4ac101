//! The GPUs that Slurm's `gres.conf` lists for this node, in which its numbers count.

use std::path::Path;

use crate::hostlist::expand;
use crate::settings::SlurmGpuOrder;

/// Where Slurm's files are kept, and where slurmd keeps those that it has fetched.
const DIRECTORIES: [&str; 3] = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"];

/// The order of the GPUs of the `node`, if Slurm's file says.
pub(crate) fn slurm_gpu_order(node: &str) -> SlurmGpuOrder {
    let named = std::env::var_os("SLURM_CONF").map(|file| Path::new(&file).with_file_name("gres.conf"));
    let mut paths = named.into_iter().chain(DIRECTORIES.map(|it| Path::new(it).join("gres.conf")));
    let bytes = paths.find_map(|path| std::fs::read(path).ok()).unwrap_or_default();
    files(&String::from_utf8_lossy(&bytes), node).map_or(SlurmGpuOrder::Unknown, SlurmGpuOrder::Listed)
}

/// `None` where Slurm finds or orders the GPUs by itself, or the file is not all that counts.
fn files(text: &str, node: &str) -> Option<Vec<String>> {
    let is_node = |name: &String| name.split('.').next() == node.split('.').next();
    let (text, mut files, mut detection) = (text.replace('\r', "").replace("\\\n", " "), Vec::new(), None);
    for line in text.lines().filter_map(|line| line.split('#').next()) {
        let value = |key: &str| {
            let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
            pairs.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim_matches('"'))
        };
        if value("NodeName").is_some_and(|list| !expand(list).is_ok_and(|names| names.iter().any(is_node))) {
            continue;
        }
        if line.trim_start().to_lowercase().starts_with("include") || value("MultipleFiles").is_some() {
            return None;
        }
        // A node's own line overrides the general one.
        detection = if value("NodeName").is_some() {
            value("AutoDetect").or(detection)
        } else {
            detection.or(value("AutoDetect"))
        };
        if value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
            files.extend(expand(value("File").or(value("Files"))?).ok()?);
        }
    }
    // Whether Slurm sorts the files differs between its releases.
    let is_sorted = files.is_sorted_by_key(|file| (file.len(), file.clone()));
    let are_gpus = files.iter().all(|it| it.starts_with("/dev/nvidia") || it.starts_with("/dev/dri/renderD"));
    let is_plain = detection.is_none_or(|it| it.eq_ignore_ascii_case("off"));
    (is_plain && is_sorted && are_gpus && !files.is_empty()).then_some(files)
}

#[test]
fn only_a_plain_list_of_this_nodes_files_counts() {
    let listed =
        |text: &str| files(text, "gpu07.site").map(|files| files.join(" ").replace("/dev/nvidia", ""));
    let lines = "# Name=gpu File=/dev/nvidia0\r\nNodeName=gpu[01-06] Name=gpu File=/dev/nvidia[0-7]\r\n\
                 nodename=gpu[07-09] name=gpu \\\r\n File=/dev/nvidia[1-2,10] # not 0\r\nName=shard Count=8";
    assert_eq!(listed(lines).as_deref(), Some("1 2 10"));
    assert_eq!(
        listed("NodeName=gpu07 AutoDetect=off Name=gpu File=/dev/nvidia3\nAutoDetect=nvml").as_deref(),
        Some("3")
    );
    for rest in ["AutoDetect=nvml", "Include more.conf", "Name=gpu File=/dev/nvidia0", "Name=gpu Count=2"] {
        assert_eq!(listed(&format!("{lines}\n{rest}")), None, "{rest}");
    }
}
