//! The checks of what the kernel allows: permissions, cgroups and the clock.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use gputally_abi::clock::{CLOCK_SOURCE, SOUND_SOURCE};
use gputally_daemon::kernel_keeps_exit_statuses;
use gputally_proto::v1::Surroundings;
use rustix::fs::Access;
use rustix::io::Errno;

use super::finding::Finding;

/// Without these a user's programs find no GPU.
const DEVICE_FILES: [&str; 2] = ["/dev/nvidiactl", "/dev/kfd"];
const PTRACE_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";

fn is_private(seen: &Surroundings, namespace: &str) -> bool {
    seen.private_namespaces.iter().any(|kind| kind == namespace)
}

pub fn permissions(own: &Surroundings, daemon: Option<&Surroundings>) -> Finding {
    let mut parts = Vec::new();
    for file in DEVICE_FILES {
        match rustix::fs::access(file, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => parts.push(Finding::ok(format!("you may open {file}"))),
            Err(Errno::NOENT) => {}
            Err(_) => parts.push(Finding::warning(
                format!("you may not open {file}"),
                "join the group that owns it, or run this in a job that was given a GPU",
            )),
        }
    }
    parts.extend(std::fs::read_to_string(PTRACE_SCOPE).ok().and_then(|scope| ptrace_scope(scope.trim())));
    parts.extend(gputally_daemon::check_socket_counters().err().map(|error| {
        Finding::warning(
            format!(
                "the kernel does not list TCP sockets ({error}), so all of the node's traffic counts as a job's work"
            ),
            "load the module tcp_diag, and allow AF_NETLINK sockets",
        )
    }));
    parts.extend(process_facts());
    let stacks_problem = daemon.unwrap_or(own).running_stacks_problem.as_str();
    parts.extend((!stacks_problem.is_empty()).then(|| {
        if !cfg!(target_arch = "x86_64") {
            return Finding::warning(stacks_problem, "read a thread's native frames with gdb or eu-stack");
        }
        Finding::warning(
            format!("{stacks_problem}, so a spinning rank's stack has only its Python frames"),
            "set kernel.perf_event_paranoid to 2 or less, and let the daemon call perf_event_open",
        )
    }));
    let Some(daemon) = daemon else {
        parts.push(Finding::skipped("no daemon has told of its capabilities"));
        return Finding::of_all(parts);
    };
    parts.push(match daemon.missing_capabilities.join(" and ").as_str() {
        "" => Finding::ok(format!("the daemon, as user {}, can read every user's processes", daemon.uid)),
        missing => Finding::failed(
            format!(
                "the daemon lacks {missing}, so it cannot tell that another user's job is stalled, \
                 or find that job again after a restart"
            ),
            "run it from gputally.service, or give it AmbientCapabilities=CAP_SYS_PTRACE CAP_DAC_READ_SEARCH",
        ),
    });
    for (namespace, effect) in [
        ("pid", "it misses the processes outside, and the driver's PIDs are not its own"),
        ("user", "its capabilities do not reach the host's users"),
    ] {
        if is_private(daemon, namespace) {
            let detail = format!("the daemon has a {namespace} namespace of its own, so {effect}");
            parts.push(Finding::warning(
                detail,
                "run it on the host, or in a container with the host's namespaces",
            ));
        }
    }
    Finding::of_all(parts)
}

/// Yama guards `/proc/PID/syscall` as it does `ptrace`. Scope 1 admits `gputally run`, as the job's ancestor.
fn ptrace_scope(scope: &str) -> Option<Finding> {
    let (blind, cure) = match scope {
        "2" => ("`gputally run` without CAP_SYS_PTRACE", "use the node's daemon, or set it to 1"),
        "3" => ("gputally", "set it to 2 or less, and reboot"),
        _ => return None,
    };
    let detail = format!(
        "kernel.yama.ptrace_scope is {scope}, so {blind} cannot see what a sleeping thread waits for, \
         reads no stacks, and a deadlock on a lock is not called STALLED"
    );
    Some(Finding::warning(detail, cure))
}

/// What this kernel does not tell of processes. Only another kernel would cure that, so none of it is a warning.
fn process_facts() -> impl Iterator<Item = Finding> {
    let mut quick = Command::new("/proc/self/exe");
    let keeps_statuses = kernel_keeps_exit_statuses(quick.arg("--version").stdout(Stdio::null()));
    let lacks = [
        (
            keeps_statuses.is_ok_and(|keeps| !keeps),
            "the kernel keeps no exit status of a reaped process (Linux 6.15 does), so most are unknown",
        ),
        (
            !std::path::Path::new("/proc/self/schedstat").exists(),
            "the kernel keeps no run-queue times (CONFIG_SCHED_INFO), so processes' CPU use is unknown",
        ),
    ];
    lacks.into_iter().filter(|lack| lack.0).map(|(_, detail)| Finding::ok(detail))
}

pub fn cgroups(seen: &Surroundings) -> Finding {
    let mounted = match (seen.cgroup_v1, seen.cgroup_v2) {
        (true, true) => "v1 and v2 are mounted",
        (true, false) => "v1 is mounted",
        (false, true) => "v2 is mounted",
        (false, false) => {
            return Finding::failed(
                "none is mounted, so schedulers' and containers' jobs are not recognised",
                "mount them at /sys/fs/cgroup, or bind the host's into the container, and restart the daemon",
            );
        }
    };
    if is_private(seen, "cgroup") && !seen.sees_host_cgroups {
        let detail = format!("{mounted}, but a cgroup namespace hides the jobs outside it");
        return Finding::warning(
            detail,
            "bind the host's /sys/fs/cgroup into the daemon's container, or give that --cgroupns=host",
        );
    }
    Finding::ok(mounted)
}

pub fn clock(own: &Surroundings, daemon: Option<&Surroundings>) -> Finding {
    let file = OsStr::from_bytes(CLOCK_SOURCE.to_bytes());
    let fast_source = String::from_utf8_lossy(SOUND_SOURCE.trim_ascii());
    let effect = "so the shim pays for a slower clock in every call that it times";
    let mut parts = vec![match std::fs::read_to_string(file) {
        Ok(source) if source.trim() == fast_source => {
            Finding::ok(format!("the shim reads the cycle counter ({fast_source})"))
        }
        Ok(source) => Finding::warning(
            format!("the kernel's clock source is {}, {effect}", source.trim()),
            format!("boot with clocksource={fast_source}, unless `dmesg` calls it unstable"),
        ),
        Err(error) => Finding::warning(
            format!("cannot read {}: {error}, {effect}", file.display()),
            "mount /sys where jobs run",
        ),
    }];
    let shift = daemon.map_or(0.0, |daemon| own.clock_offset_seconds - daemon.clock_offset_seconds);
    if shift != 0.0 {
        parts.push(Finding::failed(
            format!("a time namespace puts this clock {shift} s from the daemon's, so times would be wrong"),
            "run jobs and the daemon without a shifted time namespace",
        ));
    }
    Finding::of_all(parts)
}
