//! What a query shows while OpenCL work is in flight.

use libtest_mimic::Trial;

use super::{POCL, assert_counts, assert_times, on_pocl, only, program};
use crate::support::{Daemon, Running, Value, case, finish, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_draining_queue_advances_complete_time("in-order"), POCL),
        case!(a_draining_queue_advances_complete_time("out-of-order"), POCL),
        case!(a_running_kernel_is_unknown_and_not_idle, POCL),
        case!(two_processes_agree_on_a_device, POCL),
    ]
}

fn live(daemon: &Daemon, devices: &str, arguments: &[&str]) -> Running {
    Running::start(on_pocl(daemon.injected(program("queues")), devices).args(arguments))
}

/// A live process's device, in its job's report, once `accept` holds for the process's view of it.
fn device_when(daemon: &Daemon, pid: u32, accept: impl Fn(&Value) -> bool) -> Value {
    let process = daemon.process_when(pid, |process| items(&process["devices"]).iter().any(&accept));
    let job = daemon.query(&["report", process["jobId"].as_str().unwrap()]);
    let id = &only(&process["devices"])["deviceId"];
    items(&job["devices"]).iter().find(|device| device["deviceId"] == *id).unwrap().clone()
}

fn a_draining_queue_advances_complete_time(order: &str) {
    let daemon = Daemon::start();
    let mut running = live(&daemon, "pthread", &["gated", order]);
    assert_eq!(running.read_line(), "draining");
    let at_gate =
        device_when(&daemon, running.pid(), |own| own["kernels"] == "60" && own["commandsInFlight"] == "2");
    let (all, complete) = (number(&at_gate["kernelSeconds"]), number(&at_gate["complete"]["kernelSeconds"]));
    assert!(all > 0.0 && complete > all - 0.1 - all / 10.0, "{at_gate:#}");

    // From here on the gated kernel might be running, for all that the daemon knows.
    let unknown = number(&at_gate["unknownSeconds"]) + 0.3;
    wait_for("unknown time", || {
        (number(&device_when(&daemon, running.pid(), |_| true)["unknownSeconds"]) > unknown).then_some(())
    });
    running.send_line("");
    let account = serde_json::from_str(&running.read_line()).unwrap();
    let drained = device_when(&daemon, running.pid(), |own| own["commandsInFlight"] == "0");
    assert_counts(&drained, &account);
    assert_times(&drained, &account);
    assert!(number(&drained["unknownSeconds"]) < unknown, "{drained:#}");
}

fn a_running_kernel_is_unknown_and_not_idle() {
    let daemon = Daemon::start();
    let mut running = live(&daemon, "pthread", &["held"]);
    assert_eq!(running.read_line(), "running");
    let process = daemon.process_when(running.pid(), |process| {
        process["devices"][0]["kernels"] == "20" && process["threads"][0]["call"] == "clFinish"
    });
    // The runtime's threads have run twenty callbacks, and got no slot for it.
    assert_eq!(only(&process["threads"])["state"], "THREAD_STATE_GPU_SYNC");
    let device = device_when(&daemon, running.pid(), |own| own["commandsInFlight"] == "1");
    // The short kernels that passed it were 20 ms apart.
    assert!(number(&device["unknownSeconds"]) > 0.35, "{device:#}");
    assert_eq!(number(&device["complete"]["kernelSeconds"]), 0.0, "{device:#}");

    running.send_line("");
    let account = serde_json::from_str(&running.read_line()).unwrap();
    assert_times(&device_when(&daemon, running.pid(), |own| own["commandsInFlight"] == "0"), &account);
}

fn two_processes_agree_on_a_device() {
    let daemon = Daemon::start();
    // Each uses its last device: the second "pthread" one twice, and then the first.
    let mappings = ["pthread pthread", "basic basic pthread pthread", "basic pthread"].map(|devices| {
        let mut running = live(&daemon, devices, &["held"]);
        assert_eq!(running.read_line(), "running");
        let process = daemon.process_when(running.pid(), |process| !items(&process["devices"]).is_empty());
        let device = only(&process["devices"]);
        let id = device["deviceId"].as_str().unwrap().to_owned();
        assert!(finish(daemon.client().arg("ps")).succeeded().stdout.contains(&id));
        (device["localId"].as_u64().unwrap(), id)
    });
    assert_eq!(mappings.each_ref().map(|(local, _)| *local), [1, 3, 1]);
    assert!(mappings[0].1 == mappings[1].1 && mappings[0].1 != mappings[2].1, "{mappings:?}");
}
