//! NVIDIA's own libraries. gdb reads their debug information, since the wheels lack the profiler's headers.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use crate::cuda::script::{NEWEST, play};
use crate::support::{Daemon, Need, Running, case, compile, finish, items, repo, tools, wait_for};

/// A release, by the newest version of the interface that it shares with the shim.
#[derive(Clone, Copy, PartialEq)]
enum Nccl {
    V4,
    V5,
}

pub fn cases() -> Vec<Trial> {
    let gdb = Need::Program("gdb");
    let [v4, v5] = [Nccl::V4, Nccl::V5].map(|release| Need::Tool(release.file()));
    vec![
        case!(our_declarations_match_the_debug_information(Nccl::V4), gdb, v4),
        case!(our_declarations_match_the_debug_information(Nccl::V5), gdb, v5),
        case!(the_library_loads_the_plugin_and_tells_it_of_operations(Nccl::V4), gdb, v4, NEWEST.need()),
        case!(the_library_loads_the_plugin_and_tells_it_of_operations(Nccl::V5), gdb, v5, NEWEST.need()),
    ]
}

impl Nccl {
    fn file(self) -> &'static str {
        match self {
            Self::V4 => "nccl-2.27/nvidia/nccl/lib/libnccl.so.2",
            Self::V5 => "nccl-2.32/nvidia/nccl/lib/libnccl.so.2",
        }
    }

    /// The values of C++ expressions, in which `offsetof` works.
    fn evaluate(self, expressions: &[&str]) -> Vec<u64> {
        let mut gdb = Command::new("gdb");
        gdb.args(["-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex", "set language c++"]);
        for expression in expressions {
            let offset =
                expression.strip_prefix("offsetof(").and_then(|it| it.strip_suffix(')')?.split_once(", "));
            let expression =
                offset.map_or(expression.to_string(), |(of, field)| format!("&(({of} *)0)->{field}"));
            gdb.arg("-ex").arg(format!("printf \"%lu\\n\", (unsigned long)({expression})"));
        }
        let answer = finish(gdb.arg(tools(self.file())));
        let values: Vec<_> = answer.stdout.lines().filter_map(|line| line.parse().ok()).collect();
        assert_eq!(values.len(), expressions.len(), "{}", answer.stderr);
        values
    }

    /// `workloads/nccl_events.c`, for this release.
    fn events(self) -> PathBuf {
        let own = if self == Self::V4 { OF_VERSION_4 } else { OF_VERSION_5 };
        let definitions =
            OF_BOTH.split(';').chain(own.split(';')).map(|it| it.trim().split_once('=').unwrap());
        let (names, expressions): (Vec<_>, Vec<_>) = definitions.unzip();
        let flags =
            names.iter().zip(self.evaluate(&expressions)).map(|(name, value)| format!("-D{name}={value}"));
        let flags: Vec<_> = flags.chain([format!("-DLIBRARY={:?}", tools(self.file()))]).collect();
        let flags = flags.iter().map(String::as_str).chain(["-shared", "-fPIC", "-std=gnu17"]);
        compile("workloads/nccl_events.c", &Vec::from_iter(flags))
    }
}

const OF_BOTH: &str = "PLUGIN_INIT=&ncclProfilerPluginInit; PLUGIN_FINALIZE=&ncclProfilerPluginFinalize;
    COMM_SIZE=sizeof(ncclComm); COMM_ID=offsetof(ncclComm, commHash); COMM_NAME=offsetof(ncclComm, config.commName);
    COMM_NODES=offsetof(ncclComm, nNodes); COMM_RANKS=offsetof(ncclComm, nRanks); COMM_RANK=offsetof(ncclComm, rank);
    ALL_REDUCE=ncclFuncAllReduce; BROADCAST=ncclFuncBroadcast; RECEIVE=ncclFuncRecv;
    FLOAT32=ncclFloat32; BFLOAT16=ncclBfloat16";
const OF_VERSION_4: &str = "MASK=&ncclProfilerEventMask; START_GROUP=&ncclProfilerStartGroupEvent;
    STOP_GROUP=&ncclProfilerStopGroupEvent; START_TASKS=&ncclProfilerStartTaskEvents; STOP_TASKS=&ncclProfilerStopTaskEvents;
    PLAN_SIZE=sizeof(ncclKernelPlan); PLAN_COMM=offsetof(ncclKernelPlan, comm);
    PLAN_IS_CAPTURED=offsetof(ncclKernelPlan, persistent); PLAN_TASKS=offsetof(ncclKernelPlan, collTaskQueue.head);
    PLAN_MESSAGES=offsetof(ncclKernelPlan, p2pTaskQueue.head); MESSAGE_SIZE=sizeof(ncclTaskP2p);
    MESSAGE_MASK=offsetof(ncclTaskP2p, eActivationMask); TASK_SIZE=sizeof(ncclTaskColl);
    TASK_MASK=offsetof(ncclTaskColl, eActivationMask); TASK_OPERATION=offsetof(ncclTaskColl, func);
    TASK_COUNT=offsetof(ncclTaskColl, count); TASK_ELEMENT=offsetof(ncclTaskColl, datatype);
    TASK_ROOT=offsetof(ncclTaskColl, root)";
const OF_VERSION_5: &str = "INIT_ENVIRONMENT=&ncclInitEnv; START_GROUP_CALL=&ncclProfilerStartGroupApiEvent;
    START_COLLECTIVE_CALL=&ncclProfilerStartCollApiEvent; START_MESSAGE_CALL=&ncclProfilerStartP2pApiEvent;
    INFO_SIZE=sizeof(ncclInfo); INFO_COMM=offsetof(ncclInfo, comm); INFO_COUNT=offsetof(ncclInfo, count);
    INFO_OPERATION=offsetof(ncclInfo, coll); INFO_ELEMENT=offsetof(ncclInfo, datatype); INFO_ROOT=offsetof(ncclInfo, root)";

fn our_declarations_match_the_debug_information(release: Nccl) {
    let (version, other) = if release == Nccl::V4 { (4, "V5_") } else { (5, "V4_") };
    let source = fs::read_to_string(repo("shim/src/nccl/api.rs")).unwrap();
    let constants = source.lines().filter(|line| line.starts_with("pub const") && !line.contains(other));
    let constants = constants.map(|line| line.split_once(" = ").unwrap().1.split_once("; // ").unwrap());
    let event = format!("ncclProfilerEventDescr_v{version}_t");
    let mut expected: Vec<(String, u64)> = constants
        .map(|(value, expression)| (expression.replace("Event", &event), value.parse().unwrap()))
        .collect();
    assert!(expected.len() > 8);
    let functions = ["name", "init", "startEvent", "stopEvent", "recordEventState", "finalize"].into_iter();
    expected.extend(
        functions.map(|it| format!("offsetof(ncclProfiler_v{version}_t, {it})")).zip((0..).step_by(8)),
    );
    expected.push((format!("sizeof((({event} *)0)->type)"), if version == 4 { 1 } else { 8 }));

    let values =
        release.evaluate(&Vec::from_iter(expected.iter().map(|(expression, _)| expression.as_str())));
    for ((expression, ours), theirs) in expected.iter().zip(values) {
        assert_eq!(*ours, theirs, "{expression}");
    }
}

fn the_library_loads_the_plugin_and_tells_it_of_operations(release: Nccl) {
    let daemon = Daemon::configured("verdicts.stall_after = 2");
    let script =
        format!("init; enter cudaFree; exit cudaFree; load {}; say played; wait", release.events().display());
    let mut process = Running::start(daemon.inject(&mut play(&script)).env("NCCL_DEBUG", "WARN"));
    assert_eq!(process.read_line().trim(), "played");
    let job = daemon.process_when(process.pid(), |_| true)["jobId"].as_str().unwrap().to_owned();
    let communicators = wait_for("the communicators", || {
        let mut report = daemon.query(&["report", &job]);
        let found = report.pointer_mut("/verdict/evidence/processes/0/nccl")?.take();
        (items(&found).len() == 3 && found[0]["openMessage"] == true).then_some(found)
    });

    let world = &communicators[0];
    let identity = ["id", "name", "rank", "size", "entered"].map(|field| &world[field]);
    assert_eq!(json!(identity), json!([0xfedc_ba98_7654_3210_u64.to_string(), "world", 5, 8, "3"]));
    let recent = json!([
        {"operation": "AllReduce", "count": "1000", "element": "Bfloat16"},
        {"operation": "Broadcast", "count": "1200", "root": 6},
        {"operation": "AllReduce", "count": "8589934592", "element": "Float32"},
    ]);
    let stated = |collective: &serde_json::Value| {
        let mut fields = collective.as_object().unwrap().clone();
        fields.retain(|_, value| value != "");
        fields
    };
    assert_eq!(json!(Vec::from_iter(items(&world["recent"]).iter().map(stated))), recent);
    let having = |flag: &str| {
        json!(Vec::from_iter(items(&communicators).iter().filter(|it| it[flag] == true).map(|it| &it["id"])))
    };
    assert_eq!([having("freed"), having("captured")], [json!(["1"]), json!(["2"])]);
}
