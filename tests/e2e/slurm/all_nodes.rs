//! `gputally report --all-nodes` and the alert on a stall, on a real Slurm of two nodes.

use std::fs;

use libtest_mimic::Trial;

use super::cluster::Cluster;
use crate::costs::row;
use crate::devices::fake_nvml::NVML;
use crate::jobs::node::V1;
use crate::metrics::logged_address;
use crate::metrics::prometheus::{PROMETHEUS, Prometheus};
use crate::stacks::own_functions;
use crate::support::{Mpi, Need, Value, case, finish, gputally, items, number, wait_for};
use crate::verdicts::diagnosis_kind;

pub fn cases() -> Vec<Trial> {
    let slurm = Need::File("/usr/sbin/slurmd");
    vec![
        case!(
            a_deadlock_across_nodes_is_named,
            Need::Root,
            slurm,
            V1,
            NVML,
            Mpi::Open.need(),
            Need::Tool(PROMETHEUS)
        ),
        case!(what_cannot_be_asked_is_refused),
    ]
}

/// Ranks 0 and 1 are on the first node, and wait in a sum. Rank 2 expects the wrong tag.
const STEP: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo \
    OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_orte_tmpdir_base=/dev/shm srun --mpi=pmix -n3 ./halo tag";

const ALERT: &str = "ALERTS{alertname='GputallyJobStalled'}";

fn a_deadlock_across_nodes_is_named() {
    let settings = "verdicts.stall_after = 2\nmetrics = { listen = '127.0.0.1:0', public_jobs = true }";
    let mut cluster = Cluster::with_nodes(2, settings);
    // A thread of its own, since it leaves the other tests' network.
    let outcome = std::thread::scope(|scope| scope.spawn(|| name_deadlock(&mut cluster)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

fn name_deadlock(cluster: &mut Cluster) {
    fs::copy(Mpi::Open.compile("corpus/programs/halo.c", &["-g"]), cluster.work().join("halo")).unwrap();
    cluster.start_daemon();
    cluster.start_daemon();
    cluster.join_network();
    let addresses =
        [0, 1].map(|node| logged_address(|| fs::read_to_string(cluster.daemon_log(node)).unwrap()));
    let prometheus = Prometheus::scraping(&addresses.each_ref().map(String::as_str));
    let job = cluster.submit("-N2 -n3", STEP);
    let own = cluster.job_when(&job, |report| !report["verdict"]["diagnosis"].is_null());
    assert_eq!(own["verdict"]["kind"], "VERDICT_KIND_WAITING", "{own:#}");

    // The variables are those of a shell inside another job.
    let command =
        format!("SLURM_JOB_ID=999 SLURM_GPUS=7 gputally report {job} --all-nodes --timeout 60 --json");
    let ask = |cluster: &Cluster| -> Value {
        serde_json::from_str(&finish(&mut cluster.user(&command)).succeeded().stdout).unwrap()
    };
    let is_placed = |report: &Value| report["verdict"]["reason"].to_string().matches("halo.c:").count() == 2;
    let merged = wait_for("the merged stall", || {
        Some(ask(cluster))
            .filter(|report| report["verdict"]["kind"] == "VERDICT_KIND_STALLED" && is_placed(report))
    });
    assert_eq!(diagnosis_kind(&merged["verdict"]), "DEADLOCK", "{merged:#}");
    assert_eq!(items(&merged["verdict"]["diagnosis"]["culpritRanks"]), [2], "{merged:#}");
    assert_eq!((items(&merged["nodes"]).len(), items(&merged["processes"]).len()), (2, 3), "{merged:#}");

    let has_stacks = |report: &Value| {
        let own = items(&report["stacks"]).iter().filter(|it| own_functions(it).contains(&"solve"));
        let mut ranks: Vec<_> = own.flat_map(|it| items(&it["ranks"])).map(number).collect();
        ranks.sort_by(f64::total_cmp);
        ranks
    };
    let merged =
        wait_for("both nodes' stacks", || Some(ask(cluster)).filter(|it| has_stacks(it) == [0.0, 1.0, 2.0]));
    assert_eq!(row(&merged["calls"], "MPI_Recv")["spread"]["processCount"], "3", "{merged:#}");

    let alert = prometheus.finds(&ALERT.replace('}', ", alertstate='firing'}"));
    assert_eq!([&alert["job_id"], &alert["uid"]], [&format!("slurm:{job}"), &super::NOBODY.to_string()]);
    for name in ["seconds", "threshold_seconds", "waiters", "seen", "expected", "awaited", "posted"] {
        prometheus.finds(&format!("gputally_job_blocked_{name}"));
    }

    let other = format!("setpriv --reuid=1 --regid=1 --clear-groups gputally report {job} --all-nodes");
    let refused = cluster.as_root(&other);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("permission denied"), "{}", refused.stderr);

    cluster.stop_daemon();
    let partial = ask(cluster);
    assert_eq!(partial["verdict"]["kind"], "VERDICT_KIND_WAITING", "{partial:#}");
    let unseen = partial["unseen"].to_string();
    assert!(unseen.contains("n2") && unseen.contains("no daemon"), "{unseen}");

    prometheus.finds(&format!("absent({ALERT}) and on () gputally_job_blocked_seconds"));

    // Asking has not ended the job.
    assert_eq!(cluster.as_root(&format!("squeue -h -j {job} -o %T; scancel {job}")).stdout, "RUNNING\n");
    assert_eq!(cluster.outcome(&job), "CANCELLED");
    assert_eq!(has_stacks(&super::report(&cluster.report_file(&job))), [0.0, 1.0]);
    let ended = finish(&mut cluster.user(&command));
    assert!(ended.stderr.contains("is cancelled") && ended.stderr.contains("--merge"), "{}", ended.stderr);
}

fn what_cannot_be_asked_is_refused() {
    for (job, cause) in
        [("run:7", "needs a Slurm job's number"), ("7 -A x", "number"), ("slurm:7", "squeue on the PATH")]
    {
        let answer = finish(gputally().args(["report", job, "--all-nodes"]).env("PATH", "/nonexistent"));
        assert!(!answer.status.success() && answer.stderr.contains(cause), "{}", answer.stderr);
    }
}
