//! A user's or a site's own plug-in wins.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;

use super::fake::{library, link};
use crate::cuda::script::NEWEST;
use crate::support::{case, compile, finish, gputally, scratch};

const OURS: &str = "gputally\n";
const THEIRS: &str = "gputally-recorder\n";
const NONE: &str = "none\n";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(another_plugin_wins_however_it_is_given("nccl")),
        case!(another_plugin_wins_however_it_is_given("rccl")),
        case!(an_nccl_that_is_linked_statically_finds_the_plugin, NEWEST.need()),
        case!(threads_are_named_unless_the_user_says_no),
    ]
}

/// What a program prints under `gputally run`.
fn found(program: &std::path::Path, variables: &[(&str, &std::ffi::OsStr)]) -> String {
    let mut command = gputally();
    command.args(["run", "--", "env"]);
    command.args(variables.iter().map(|(name, value)| format!("{name}={}", value.display())));
    finish(command.arg(program).env("FAKE_NCCL_PROXY", "0")).succeeded().stdout
}

fn another_plugin_wins_however_it_is_given(vendor: &str) {
    let program = link("workloads/nccl_plugin_name.c", &library(vendor));
    let (other, site) = (compile("gpu/nccl_recorder.c", &["-shared", "-fPIC"]), scratch());
    fs::copy(&other, site.path().join(format!("lib{vendor}-profiler.so"))).unwrap();
    let plain_network = compile("../bench/empty.c", &["-shared", "-fPIC"]);

    assert_eq!(found(&program, &[]), OURS);
    assert_eq!(found(&program, &[("FAKE_NCCL_INTERFACE", "4".as_ref())]), OURS);
    assert_eq!(found(&program, &[("NCCL_NET_PLUGIN", plain_network.as_ref())]), OURS);
    assert_eq!(found(&program, &[("NCCL_PROFILER_PLUGIN", other.as_ref())]), THEIRS);
    assert_eq!(found(&program, &[("LD_LIBRARY_PATH", site.path().as_ref())]), THEIRS);
    assert_eq!(found(&program, &[("NCCL_NET_PLUGIN", other.as_ref())]), THEIRS);
    assert_eq!(found(&program, &[("NCCL_PROFILER_PLUGIN", "none".as_ref())]), NONE);
    assert_eq!(found(&program, &[("GPUTALLY_LEVEL", "off".as_ref())]), NONE);

    // This program's search path leads NCCL to a plug-in in its own directory.
    let beside = site.path().join(format!("lib{vendor}.so"));
    let plugin = format!("-DPLUGIN=\"lib{vendor}-profiler.so\"");
    fs::copy(compile("fakes/nccl.c", &["-shared", "-fPIC", &plugin, "-Wl,-rpath,$ORIGIN"]), &beside).unwrap();
    assert_eq!(found(&link("workloads/nccl_plugin_name.c", &beside), &[]), THEIRS);

    let path = format!("-Wl,--enable-new-dtags,-rpath,/nowhere:{}", site.path().display());
    let (elsewhere, built) = (scratch(), compile("fakes/nccl.c", &["-shared", "-fPIC", &plugin, &path]));
    let library = elsewhere.path().join(format!("lib{vendor}.so"));
    fs::copy(built, &library).unwrap();
    assert_eq!(found(&link("workloads/nccl_plugin_name.c", &library), &[]), THEIRS);
}

fn an_nccl_that_is_linked_statically_finds_the_plugin() {
    let (fakes, driver) = (crate::support::repo("tests/fakes"), NEWEST.fake_driver());
    let (include, source) = (format!("-I{}", fakes.display()), fakes.join("nccl.c"));
    let flags = [
        &include,
        source.to_str().unwrap(),
        "-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN/plugins",
        driver.to_str().unwrap(),
    ];
    let (program, directory) = (compile("workloads/nccl_plugin_name.c", &flags), scratch());
    fs::copy(driver, directory.path().join("libcuda.so.1")).unwrap();
    assert_eq!(found(&program, &[("LD_LIBRARY_PATH", directory.path().as_ref())]), OURS);

    let (installed, plugins) = (directory.path().join("program"), directory.path().join("plugins"));
    fs::create_dir(&plugins).unwrap();
    fs::copy(compile("gpu/nccl_recorder.c", &["-shared", "-fPIC"]), plugins.join("libnccl-profiler.so"))
        .unwrap();
    finish(Command::new("cp").args([&program, &installed])).succeeded();
    assert_eq!(found(&installed, &[("LD_LIBRARY_PATH", directory.path().as_ref())]), THEIRS);
}

fn threads_are_named_unless_the_user_says_no() {
    let value =
        |run: &mut Command| finish(run.args(["run", "--", "printenv", "NCCL_SET_THREAD_NAME"])).stdout;
    assert_eq!(value(gputally().env_remove("NCCL_SET_THREAD_NAME")), "1\n");
    assert_eq!(value(gputally().env("NCCL_SET_THREAD_NAME", "0")), "0\n");
}
