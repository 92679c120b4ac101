//! The `rocm-smi` back end, through the real ROCm SMI library on made-up sysfs trees.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::fake_sysfs::{FakeSysfs, in_card, uuid};
use super::{OK, READINGS, STALE, assert_readings, backend_in, device_in, device_when, processes};
use crate::support::*;

const CONFIG: &str = "devices.amd_backend = 'rocm-smi'";
const TOTAL: Option<f64> = Some(68_702_699_520.0);

pub fn cases() -> Vec<Trial> {
    if !cfg!(feature = "rocm-smi") {
        return vec![case!(a_build_without_it_says_so)];
    }
    let unshare = Need::Program("unshare");
    vec![
        case!(both_back_ends_agree, Need::Root, unshare),
        case!(the_readings_are_the_librarys, Need::Root, unshare),
        case!(a_sleeping_gpu_is_left_alone_and_a_new_one_is_found, Need::Root, unshare),
        case!(a_library_that_cannot_start_is_named, Need::Root, unshare),
    ]
}

/// Adds what the library needs beyond the kernel's back end.
fn complete(tree: &FakeSysfs, card: usize) {
    for (file, value) in [
        ("vbios_version", "113-FAKE"),
        ("hwmon/hwmon4/in0_label", "vddgfx"),
        ("hwmon/hwmon4/temp1_label", "edge"),
    ] {
        tree.write(&in_card(card, file), value);
    }
    let node = format!("class/kfd/kfd/topology/nodes/{}", card + 1);
    std::fs::create_dir_all(tree.path(&format!("{node}/io_links"))).unwrap();
    let file = format!("{node}/properties");
    let more = "hive_id 0\narray_count 8\nsimd_arrays_per_engine 1\ncu_per_simd_array 14";
    tree.write(&file, &(std::fs::read_to_string(tree.path(&file)).unwrap() + more));
}

fn tree(cards: usize) -> FakeSysfs {
    let tree = FakeSysfs::with_cards(cards);
    std::fs::create_dir_all(tree.path("class/kfd/kfd/topology/nodes/0/io_links")).unwrap();
    (0..cards).for_each(|card| complete(&tree, card));
    tree
}

/// The library reads `/sys` and nothing else, so its tree is mounted there, for this daemon alone.
fn daemon(library: &FakeSysfs, kernel: &FakeSysfs) -> Daemon {
    let script = r#"mount --bind "$0" /sys && mount -t tmpfs none /dev/shm && exec "$@""#;
    Daemon::configured_with(CONFIG, |command| {
        let mut outer = Command::new("unshare");
        outer.args(["-m", "sh", "-c", script]).arg(library.path(""));
        outer.arg(command.get_program()).args(command.get_args()).arg("--sysfs").arg(kernel.path(""));
        let runtime_dir = Path::new(command.get_args().last().unwrap());
        outer.stderr(std::fs::File::create(runtime_dir.join("log")).unwrap());
        *command = outer;
    })
}

fn a_build_without_it_says_so() {
    let directory = scratch();
    let file = directory.path().join("node.toml");
    std::fs::write(&file, CONFIG).unwrap();
    let finished = finish(gputally().args(["daemon", "--check", "--config"]).arg(file));
    assert_eq!(finished.status.code(), Some(1));
    assert!(
        ["line 1: ", "--features rocm-smi"].iter().all(|words| finished.stderr.contains(words)),
        "{finished:?}"
    );
}

fn both_back_ends_agree() {
    let tree = tree(4);
    tree.hold(5_000_001, 0, 4096);
    tree.remove(&in_card(1, "hwmon/hwmon4/power1_average"));
    tree.write(&in_card(1, "hwmon/hwmon4/temp1_input"), "4294967295");
    for (old, new, value) in [
        ("power1_average", "power1_input", "550000000"),
        ("temp1_input", "temp2_input", "71000"),
        ("temp1_label", "temp2_label", "junction"),
    ] {
        tree.remove(&in_card(2, &format!("hwmon/hwmon4/{old}")));
        tree.write(&in_card(2, &format!("hwmon/hwmon4/{new}")), value);
    }
    tree.write(&in_card(3, "mem_info_vram_used"), "");
    let daemons = [tree.daemon(), daemon(&tree, &tree)];

    for card in 0..4 {
        let [ours, theirs] = daemons.each_ref().map(|daemon| device_in(daemon, &uuid(card), OK, ""));
        for fact in ["pciAddress", "name", "index", "minorNumber"] {
            assert_eq!(ours[fact], theirs[fact], "{ours:#}\n{theirs:#}");
        }
        for name in READINGS {
            let [one, other] =
                [&ours, &theirs].map(|device| [&device[name]["status"], &device[name]["value"]]);
            assert_eq!(one, other, "{name} of {theirs:#}");
        }
        assert_eq!(processes(&ours), processes(&theirs));
    }
}

/// Agreement would prove nothing if the library went unasked, so here it has a tree of its own.
fn the_readings_are_the_librarys() {
    let (library, kernel) = (tree(3), tree(3));
    for (file, value) in [
        ("gpu_busy_percent", "77"),
        ("mem_info_vram_used", "7000"),
        ("mem_info_vram_total", "8000"),
        ("hwmon/hwmon4/power1_average", "77500000"),
        ("hwmon/hwmon4/temp1_input", "77250"),
    ] {
        library.write(&in_card(0, file), value);
    }
    library.write(&in_card(2, "unique_id"), &uuid(9)[4..]);
    let daemon = daemon(&library, &kernel);
    device_in(&daemon, &uuid(2), STALE, &uuid(9));
    let [first, second] = [0, 1].map(|card| device_in(&daemon, &uuid(card), OK, ""));
    assert_readings(&first, [0.77, 7000.0, 8000.0, 77.5, 77.25].map(Some));
    assert_readings(&second, [Some(0.13), Some(1512.0), TOTAL, Some(201.5), Some(51.0)]);
}

fn a_sleeping_gpu_is_left_alone_and_a_new_one_is_found() {
    let tree = tree(1);
    let daemon = daemon(&tree, &tree);
    device_in(&daemon, &uuid(0), OK, "");
    tree.write(&in_card(0, "power/runtime_status"), "suspended");
    device_in(&daemon, &uuid(0), STALE, "suspended");
    // A read of this would leave the card without new memory figures.
    tree.block(&in_card(0, "gpu_busy_percent"));
    tree.write(&in_card(0, "mem_info_vram_used"), "99");
    device_when(&daemon, &uuid(0), |device| device["memoryUsedBytes"]["value"] == 99.0);

    tree.add_card(1);
    complete(&tree, 1);
    device_in(&daemon, &uuid(1), OK, "");
}

fn a_library_that_cannot_start_is_named() {
    let (library, kernel) = (tree(0), tree(1));
    std::fs::remove_dir(library.path("class/drm")).unwrap();
    let daemon = daemon(&library, &kernel);
    let reason = backend_in(&daemon, "VENDOR_AMD", "BACKEND_STATE_FAILED");
    assert!(reason.contains("rsmi_init"), "{reason}");
}
