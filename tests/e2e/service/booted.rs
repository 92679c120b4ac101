//! The installed `.deb` under a real systemd.

use libtest_mimic::Trial;

use super::system::System;
use super::{DPKG, PACKAGES, RPM};
use crate::devices::fake_nvml::{FakeNvml, NVML};
use crate::lifetimes::reach;
use crate::support::*;

const SHIM: &str = "/usr/lib/gputally/libgputally.so";
const CONFIG: &str = "/etc/gputally/gputally.toml";

pub fn cases() -> Vec<Trial> {
    let tree = Need::Tool("systemd/.recipe");
    vec![case!(the_package_serves_from_installation_to_purge, Need::Root, tree, DPKG, RPM, NVML)]
}

fn the_package_serves_from_installation_to_purge() {
    let system = System::boot();
    system.give(&PACKAGES.deb, "gputally.deb");
    // A tree that is made for containers may forbid packages to start services.
    system.sh("rm -f /usr/sbin/policy-rc.d; dpkg --install /srv/gputally.deb");
    assert_eq!(system.show("ActiveState"), "active", "{}", system.journal(""));
    assert_eq!(system.sh("systemctl is-enabled gputally.socket gputally.service"), "enabled\nenabled");
    system.sh("systemd-analyze verify --man=no --recursive-errors=no gputally.service gputally.socket");
    system.sh("systemd-analyze security --threshold=28 gputally.service");

    only_the_daemon_has_capabilities(&system);
    a_reload_is_as_good_as_its_file(&system);
    another_users_job_is_followed_through_everything(&system);

    system.sh("dpkg --remove gputally");
    assert_eq!(system.sh("ls /run/gputally"), "lock\nshim.sock.d\nstartup.lock");
    system.sh(&format!("test -f {CONFIG} -a -f /var/lib/gputally/history.db"));
    system.sh("dpkg --purge gputally; test ! -e /etc/gputally -a ! -e /var/lib/gputally");
    assert_eq!(system.sh("find /etc/systemd -name 'gputally*'"), "");
}

fn only_the_daemon_has_capabilities(system: &System) {
    // The poller must open a device file to start, as it must for a real driver.
    system.give(&FakeNvml::library(), "nvml.so");
    system.sh(&format!(
        r#"mknod -m 666 /dev/nvidiactl c 1 3
        printf 'init ok\ncards a\na.handle ok\na.uuid GPU-a\na.name T4\na.utilization 37\n' >/srv/script
        mkdir /etc/systemd/system/gputally.service.d
        printf '[Service]\nEnvironment=FAKE_NVML=/srv/script FAKE_NVML_STARTS=/dev/nvidiactl\n' \
            >/etc/systemd/system/gputally.service.d/fake.conf
        echo 'devices.nvml_library = "/srv/nvml.so"' >{CONFIG}
        systemctl daemon-reload; systemctl restart gputally"#
    ));
    wait_for("the card", || {
        (system.query("gpus")["devices"][0]["utilization"]["value"] == 0.37).then_some(())
    });

    let daemon = system.show("MainPID");
    let status = |pid: &str, key: &str| system.sh(&format!("grep ^{key}: /proc/{pid}/status | cut -f2"));
    assert_eq!(status(&daemon, "Uid"), system.sh("id -u gputally"));
    assert_eq!(status(&daemon, "CapEff"), format!("{:016x}", 1 << 19 | 1 << 2));
    let poller = system.sh("grep -lx gputally-poll /proc/[0-9]*/comm | cut -d/ -f3");
    assert_eq!(status(&poller, "CapPrm"), "0".repeat(16));
    assert!(system.sh(&format!("ls -l /proc/{poller}/fd")).contains("/dev/nvidiactl"));
    system.sh("rm -r /etc/systemd/system/gputally.service.d/fake.conf /srv/nvml.so; systemctl daemon-reload");
}

fn a_reload_is_as_good_as_its_file(system: &System) {
    let daemon = system.show("MainPID");
    let logged = |priority: &str, words: &str| {
        let only = format!("--priority={priority}..{priority}");
        wait_for(words, || system.journal(&only).contains(words).then_some(()));
    };
    assert!(
        !system.try_sh(&format!("echo 'stall = 1' >{CONFIG}; systemctl reload gputally")).status.success()
    );
    logged("err", "line 1: there is no key stall");
    system.sh(&format!("echo 'verdicts.window = 7' >{CONFIG}; systemctl reload gputally"));
    logged("info", "changed verdicts.window");
    logged("warning", "a restart is needed for devices.nvml_library");
    wait_for("the status", || system.show("StatusText").contains("devices.nvml_library").then_some(()));
    assert_eq!(system.show("MainPID"), daemon);
}

fn another_users_job_is_followed_through_everything(system: &System) {
    assert!(system.sh("gputally env").lines().next().unwrap().contains(crate::slurm::PRELOAD));
    let library = compile("workloads/stub_mpi.c", &["-shared", "-fPIC", "-Wl,-soname,stub.so"]);
    system.give(&library, "stub.so");
    system.give(&compile("workloads/steps.c", &[library.to_str().unwrap(), "-Wl,-rpath,/srv"]), "steps");
    let mut job = Running::start(&mut system.command(
        r#"exec systemd-run --quiet --pipe --unit=job --uid=nobody \
            sh -c 'eval "$(gputally env)"; exec /srv/steps init barrier recv barrier finalize'"#,
    ));
    reach(&mut job, "barrier");
    let report = || system.query("report systemd:job.service");
    wait_for("the wait", || {
        (system.query("ps")["processes"][0]["threads"][0]["call"] == "MPI_Recv").then_some(())
    });
    let first = report();
    assert_eq!(first["uid"], 65534);
    let hidden =
        system.try_sh("setpriv --reuid=1 --regid=1 --clear-groups gputally report systemd:job.service");
    assert!(hidden.stderr.contains("no job"), "{hidden:?}");

    stacks_are_read_under_the_unit(system);

    let identity = |paths: &str| system.sh(&format!("cd /run/gputally; stat -c '%n %i %w' {paths}"));
    let (lasting, shim) = (identity(". startup.lock api.sock"), identity(SHIM));
    let mut waited = number(&first["host"]["mpiSeconds"]);
    for upset in [
        "systemctl restart gputally",
        "systemctl kill --signal=KILL gputally; until [ $(systemctl show -P NRestarts gputally) = 1 ]; do sleep 0.1; done",
        // The query starts it again.
        "systemctl stop gputally.service; test ! -e /run/gputally/shim.sock",
        "dpkg --install /srv/gputally.deb",
    ] {
        let daemon = system.show("MainPID");
        system.sh(upset);
        wait_for(upset, || system.try_sh("gputally jobs").status.success().then_some(()));
        let now =
            wait_for(upset, || Some(report()).filter(|now| number(&now["host"]["mpiSeconds"]) > waited));
        assert_eq!((&now["state"], &now["startTime"]), (&"JOB_STATE_RUNNING".into(), &first["startTime"]));
        assert_ne!(system.show("MainPID"), daemon);
        assert_eq!(identity(". startup.lock api.sock"), lasting, "after {upset}");
        waited = number(&now["host"]["mpiSeconds"]);
    }
    assert_ne!(identity(SHIM), shim, "the upgrade wrote into the file that jobs have mapped");
    assert_eq!(system.sh(&format!("cat {CONFIG}")), "verdicts.window = 7");

    job.send_line("");
    reach(&mut job, "finalize");
    assert!(job.wait().success());
    let last = wait_for("the end", || Some(report()).filter(|now| now["runningProcessCount"] != 1));
    assert_eq!([&last["processCount"], &last["host"]["mpiCalls"]].map(number), [1.0, 3.0], "{last:#}");

    let other = system.sh(&format!("echo >>{SHIM}; gputally env"));
    assert!(!other.contains(SHIM), "a shim of another build was used: {other}");
}

fn stacks_are_read_under_the_unit(system: &System) {
    system.give(&compile("workloads/stacks.c", &["-g"]), "spinner");
    system.sh("systemd-run --quiet --unit=spinner --uid=nobody /srv/spinner spin
        gputally register spinner:1 --user 65534 --pid $(systemctl show -P MainPID spinner)");
    for (job, function) in [("spinner:1", "innermost"), ("systemd:job.service", "MPI_Recv")] {
        wait_for(function, || {
            let stack = system.query(&format!("stacks {job}"))["stacks"][0].take();
            (stack["problem"] == "" && stack["frames"].to_string().contains(function)).then_some(())
        });
    }
    system.sh("systemctl stop spinner");
}
