//! Two daemons that share a job, against a third that sees all of it.

use std::net::TcpListener;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{OPENSSL, Site, address};
use crate::cuda::script::{NEWEST, play, unseen};
use crate::support::*;
use crate::verdicts::merged::SpreadJob;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(split_ranks_merge_to_one_daemons_figures, OPENSSL, Mpi::Open.need()),
        case!(split_devices_merge_to_one_daemons_figures_and_verdict, OPENSSL, NEWEST.need()),
        case!(a_hang_is_a_stall_only_if_every_node_answers, OPENSSL, Mpi::Open.need()),
        case!(a_bad_file_is_named_and_the_rest_are_merged),
    ]
}

/// The daemons start stopped, so that none finds another node's processes through `/proc`.
struct Cluster {
    site: Site,
    nodes: [Daemon; 2],
    whole: Daemon,
}

impl Cluster {
    fn stopped(config: &str) -> Self {
        let site = Site::new();
        let [one, other, whole] =
            [(); 3].map(|()| Daemon::configured(&format!("{config}\n{}", site.config())));
        for daemon in [&one, &other, &whole] {
            address(daemon);
            daemon.pause();
        }
        Self { site, nodes: [one, other], whole }
    }

    fn resume(&self) {
        self.nodes.iter().chain([&self.whole]).for_each(|daemon| daemon.process.signal(Signal::CONT));
    }

    fn sockets(&self, node: usize) -> String {
        [&self.nodes[node], &self.whole]
            .map(|daemon| format!("{}/shim.sock", daemon.dir().display()))
            .join(":")
    }

    fn start(&self, node: usize, mut command: Command) -> Running {
        Running::start(self.whole.inject(&mut command).env("GPUTALLY_SOCKETS", self.sockets(node)))
    }

    fn job(&self) -> String {
        format!("run:{}", self.whole.process.pid())
    }

    fn ask(&self, more: &str, flags: &[&str]) -> String {
        let nodes = format!("{},{more}", self.nodes.each_ref().map(address).join(","));
        finish(self.site.report("reader").args([&self.job(), "--nodes", &nodes]).args(flags))
            .succeeded()
            .stdout
    }

    fn merged(&self, more: &str) -> Value {
        serde_json::from_str(&self.ask(more, &["--json"])).unwrap()
    }

    /// Lets the daemons read a job of two processes that has ended. Gives the merged report and the whole one.
    fn reports(&self) -> (Value, Value) {
        self.resume();
        let ended = |daemon: &Daemon, count: &str| {
            wait_for("the job", || {
                let answer = finish(daemon.client().args(["report", &self.job(), "--json"]));
                let job = serde_json::from_str::<Value>(&answer.stdout).ok()?;
                (job["state"] == "JOB_STATE_ENDED" && job["processCount"] == count).then_some(job)
            })
        };
        let dir = scratch();
        for (name, daemon) in ["n1.json", "n2.json"].into_iter().zip(&self.nodes) {
            std::fs::write(dir.path().join(name), ended(daemon, "1").to_string()).unwrap();
        }
        let (merged, whole) = (self.merged(""), ended(&self.whole, "2"));
        let from_files = finish(gputally().args(["report", "--json", "--merge"]).arg(dir.path())).succeeded();
        let mut text = from_files.stdout;
        for (name, daemon) in ["n1", "n2"].into_iter().zip(&self.nodes) {
            text = text.replace(name, &address(daemon));
        }
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), merged);
        (merged, whole)
    }
}

/// Every figure in `whole` is in `merged` too. Each daemon measures the clock's rate for itself.
#[track_caller]
fn assert_same(path: &str, merged: &Value, whole: &Value) {
    match whole {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| assert_same(&format!("{path}.{name}"), &merged[name], it))
        }
        Value::Number(_) => assert_near(path, merged.as_f64().unwrap_or(f64::NAN), number(whole), 0.002),
        _ => assert_eq!(merged, whole, "{path}"),
    }
}

fn split_ranks_merge_to_one_daemons_figures() {
    let cluster = Cluster::stopped("");
    let program =
        Mpi::Open.compile("workloads/region_ranks.c", &[&format!("-I{}", repo("shim/include").display())]);
    let script = "shift \"$OMPI_COMM_WORLD_RANK\"; GPUTALLY_SOCKETS=$1 exec \"$0\"";
    let mut launch = Mpi::Open.launch(2, "sh");
    launch.args(["-c", script]).arg(program).args([cluster.sockets(0), cluster.sockets(1)]);
    finish(cluster.whole.inject(&mut launch)).succeeded();
    let (merged, whole) = cluster.reports();

    for field in [
        "host",
        "mpi",
        "efficiency",
        "totals",
        "localRanks",
        "totalRanks",
        "processCount",
        "regionCount",
        "unseen",
    ] {
        assert_same(field, &merged[field], &whole[field]);
    }
    for region in items(&whole["regions"]) {
        let own = items(&merged["regions"]).iter().find(|own| own["name"] == region["name"]).unwrap();
        for field in ["host", "efficiency", "entries", "elapsedSeconds", "localRanks"] {
            assert_same(field, &own[field], &region[field]);
        }
    }
    assert_eq!(merged["verdict"]["kind"], whole["verdict"]["kind"]);
    // With one rank on each node, all imbalance is between them.
    let efficiency = &merged["efficiency"];
    assert_same("between", &efficiency["mpiBalanceBetweenNodes"], &efficiency["mpiLoadBalance"]);
    assert_near("within", number(&efficiency["mpiBalanceWithinNodes"]), 1.0, 1e-6);
    let text = cluster.ask("", &[]);
    assert!(text.contains("Between nodes") && text.contains("OWN VERDICT"), "{text}");
}

fn split_devices_merge_to_one_daemons_figures_and_verdict() {
    let cluster = Cluster::stopped("");
    let mut long = cluster.start(
        0,
        play("init; say ready; wait; @1000 kernel 0 @0 @800 k; copy 0 @800 @900 DTOH 8 DEVICE PINNED 1"),
    );
    assert_eq!(long.read_line(), "ready");
    assert!(
        cluster.start(1, play("init; @200 kernel 1 @0 @100 k")).wait().success() && long.wait().success()
    );
    let (merged, whole) = cluster.reports();
    for field in ["elapsedSeconds", "host", "efficiency"] {
        assert_same(field, &merged[field], &whole[field]);
    }
    assert_eq!(items(&merged["devices"]).len(), 2);
    for device in items(&merged["devices"]) {
        assert_same(
            "device",
            device,
            items(&whole["devices"]).iter().find(|it| it["deviceId"] == device["deviceId"]).unwrap(),
        );
    }
    for field in ["kind", "loss"] {
        assert_same(field, &merged["verdict"][field], &whole["verdict"][field]);
    }
}

fn a_hang_is_a_stall_only_if_every_node_answers() {
    let site = Site::new();
    let job = SpreadJob::start(&site.config(), &[0, 1], "messages.c receive_cycle");
    let nodes = job.daemons.iter().map(address).collect::<Vec<_>>().join(",");
    let merged = |more: &str| -> Value {
        let mut report = site.report("reader");
        report.args([SpreadJob::ID, "--json", "--timeout", "5s", "--nodes", &format!("{nodes},{more}")]);
        serde_json::from_str(&finish(&mut report).succeeded().stdout).unwrap()
    };
    let kind =
        |job: &Value| job["verdict"]["kind"].as_str().unwrap().trim_start_matches("VERDICT_KIND_").to_owned();
    let own_waits =
        |job: &Value| items(&job["nodes"]).iter().all(|node| node["verdict"] == "VERDICT_KIND_WAITING");
    let stalled =
        wait_for("a stall", || Some(merged("")).filter(|job| kind(job) == "STALLED" && own_waits(job)));
    assert!(stalled["verdict"]["reason"].as_str().unwrap().contains("MPI_Recv"), "{stalled:#}");

    // It takes connections and never speaks.
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = mute.local_addr().unwrap().to_string();
    let partial = merged(&name);
    assert_eq!((kind(&partial), unseen(&partial)[0]), ("WAITING".to_owned(), "NODE_MISSING"));
    assert_eq!(
        (&partial["nodes"][2]["name"], &partial["nodes"][2]["problem"]),
        (&name.into(), &"no answer within 5s".into())
    );
    assert_eq!(partial["localRanks"], 2);
}

fn a_bad_file_is_named_and_the_rest_are_merged() {
    let (top, program) = (scratch(), compile_serial("workloads/steps.c"));
    let dir = top.path().join("12");
    std::fs::create_dir(&dir).unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.join(name), text).unwrap();
    let [one, other] = ["n1", "n2"].map(|host| {
        let (mut job, _) = measure(Command::new(&program).args(["init", "barrier", "finalize"]));
        (job["id"], job["totalNodes"], job["fromALaterRelease"]) = ("slurm:12".into(), 5.into(), 1.into());
        job["hostname"] = host.into();
        job.to_string()
    });
    write("n1.json", &one);
    write("n1-copy.json", &one);
    write("n2.json", &other);
    write("n3\x1b[2J.json", &other[..99]);
    write("notes.txt", "");
    let report = |words: &[&str]| finish(gputally().arg("report").args(words).current_dir(top.path()));
    let job: Value =
        serde_json::from_str(&report(&["slurm:12", "--merge", ".", "--json"]).succeeded().stdout).unwrap();
    assert_eq!(job["host"]["mpiCalls"], "2");
    let text = report(&["--merge", "12"]).succeeded().stdout;
    assert!(
        text.contains(r"leave out n3\u{1b}[2J: its file is no report")
            && text.contains("2 of the job's 5 nodes"),
        "{text}"
    );

    for (run, text) in [("12.2", &other), ("12.10", &one)] {
        std::fs::create_dir(top.path().join(run)).unwrap();
        std::fs::write(top.path().join(run).join(format!("in-{run}.json")), text).unwrap();
    }
    let latest = report(&["12", "--merge", "."]).succeeded().stdout;
    assert!(latest.contains("on in-12.10 "), "{latest}");
    assert!(report(&["1", "--merge", "."]).stderr.contains("has no directory 1 "));
    assert!(report(&["12", "--nodes", "127.0.0.1"]).stderr.contains("as in slurm:12"));

    write("n4.json", &other.replace("slurm:12", "slurm:13").replace("\"hostname\":\"", "\"hostname\":\"n4."));
    for (dir, cause) in
        [("12", "n4.json has job slurm:13"), (".", "no NODE.json"), ("14", "cannot read the directory 14")]
    {
        let refused = report(&["--merge", dir]);
        assert!(refused.status.code() == Some(1) && refused.stderr.contains(cause), "{refused:?}");
    }
}
