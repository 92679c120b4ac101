//! Jobs on a real Slurm.

use std::fs;
use std::os::unix::fs::MetadataExt;

use libtest_mimic::Trial;

use super::cluster::Cluster;
use super::{NOBODY, PRELOAD, misses_the_daemon, report};
use crate::devices::fake_nvml::{NVML, uuid};
use crate::jobs::node::V1;
use crate::jobs::{devices, has_ended};
use crate::support::{Mpi, Need, Running, Value, assert_near, case, finish, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    let (slurm, mpi) = (Need::File("/usr/sbin/slurmd"), Mpi::Open.need());
    vec![
        case!(every_job_has_its_report_however_it_ends, Need::Root, slurm, V1, NVML, mpi),
        case!(jobs_run_without_the_daemon_which_then_catches_up, Need::Root, slurm, V1, NVML, mpi),
    ]
}

/// Runs the program that `with_program` copies, on two ranks. Open MPI stays on shared memory.
const MPI_STEP: &str =
    "OMPI_MCA_btl=self,vader OMPI_MCA_orte_tmpdir_base=/dev/shm srun --mpi=pmix -n2 ./imbalance";

fn with_program() -> Cluster {
    let cluster = Cluster::start();
    fs::copy(Mpi::Open.compile("workloads/imbalance.c", &[]), cluster.work().join("imbalance")).unwrap();
    cluster
}

fn ranks_have_ended(job: &Value) -> bool {
    job["localRanks"] == 2 && items(&job["processes"]).iter().all(|process| process["endTime"].is_string())
}

fn every_job_has_its_report_however_it_ends() {
    let mut cluster = with_program();
    cluster.start_daemon();
    // Slurm looks at time limits every 30 s, so this job comes first.
    let overdue = cluster.submit("-n2 --gres=gpu:1 --time=10", &format!("{MPI_STEP}\nsleep 600"));
    cluster.job_when(&overdue, ranks_have_ended);
    cluster
        .as_root(&format!(
            "scontrol update JobId={overdue} TimeLimit=1 && scontrol update JobId={overdue} EndTime=now+1"
        ))
        .succeeded();

    let script = format!("{MPI_STEP}\n{MPI_STEP}\nsrun -n1 printenv LD_PRELOAD GPUTALLY_CUDA_HIP_LEVEL");
    let plain = cluster.submit("-n2 --gres=gpu:2", &script);
    assert_eq!(cluster.outcome(&plain), "COMPLETED");
    check_a_whole_job(&cluster, &plain);

    // The user's library needs another, which only their LD_LIBRARY_PATH leads to.
    let own = "echo | cc -shared -xc - -o libneeded.so && \
        echo | cc -shared -xc - -o own.so -Wl,--no-as-needed -L. -lneeded && chmod a+rx *.so";
    cluster.as_root(own).succeeded();
    let step = "LD_LIBRARY_PATH=$PWD LD_PRELOAD=$PWD/own.so srun -n1 printenv LD_PRELOAD";
    let preload = finish(&mut cluster.user(step)).succeeded().stdout;
    assert_eq!(preload, format!("{PRELOAD}:{}/own.so\n", cluster.work().display()));

    // This library refers to a variable of the task's program, and so loads into no other.
    let tied = "echo 'extern int world; int *tied = &world;' | cc -shared -fPIC -xc - -o tied.so && \
        echo 'int world; int main(void) { return 7; }' | cc -rdynamic -xc - -o app && chmod a+rx tied.so app";
    cluster.as_root(tied).succeeded();
    let step = finish(&mut cluster.user("sh -c 'srun -n1 --export=ALL,LD_PRELOAD=$PWD/tied.so ./app'"));
    assert_eq!(step.status.code(), Some(7), "{step:?}");

    let cancelled = cluster.submit("-n2", &format!("{MPI_STEP}\nsleep 600"));
    let unwilling =
        cluster.submit("-n2 --export=ALL,GPUTALLY_LEVEL=off", &format!("{MPI_STEP}\nsrun -n1 env"));
    cluster.job_when(&cancelled, ranks_have_ended);
    cluster.as_root(&format!("scancel {cancelled}")).succeeded();
    assert_eq!(cluster.outcome(&unwilling), "COMPLETED");
    assert!(!cluster.output(&unwilling, "out").contains("libgputally"));
    assert!(items(&report(&cluster.report_file(&unwilling))["processes"]).is_empty());

    for (job, outcome) in [(cancelled, "CANCELLED"), (overdue, "TIMEOUT")] {
        assert_eq!(cluster.outcome(&job), outcome);
        let job = report(&cluster.report_file(&job));
        assert!(
            has_ended(&job) && ranks_have_ended(&job) && number(&job["efficiency"]["mpiParallel"]) < 1.0,
            "{job:#}"
        );
    }
    cluster.wait_until_idle();
}

fn check_a_whole_job(cluster: &Cluster, id: &str) {
    let (file, output) = (cluster.report_file(id), cluster.output(id, "out"));
    let job = report(&file);
    assert_eq!(cluster.output(id, "err"), "");
    assert!(output.ends_with(&format!("}}\n{PRELOAD}\nstates\n")), "{output}");
    assert_eq!(job, cluster.job_when(id, has_ended));
    assert_eq!(fs::metadata(&file).map(|it| (it.uid(), it.mode() & 0o777)).unwrap(), (NOBODY, 0o600));

    assert_eq!((&job["id"], &job["uid"]), (&format!("slurm:{id}").into(), &NOBODY.into()));
    assert_eq!(job["command"], "imbalance");
    assert!(job["totalNodes"] == 1 && job["localRanks"] == 2 && job["totalRanks"] == 2, "{job:#}");
    assert_eq!(job["allocation"]["evidence"], "ALLOCATION_EVIDENCE_REGISTRATION");
    let held = devices(&job, "allocated");
    assert!(held == [uuid(1), uuid(2)] || held == [uuid(0), uuid(1)], "{held:?}");

    let place = |it: &Value| (it["step"].as_str().unwrap().to_owned(), number(&it["rank"]).to_string());
    let mut places: Vec<_> =
        items(&job["processes"]).iter().map(place).map(|(step, rank)| step + "." + &rank).collect();
    places.sort();
    assert_eq!(places, ["0.0", "0.1", "1.0", "1.1"]);
    let accounts: Vec<Value> = output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let waited: f64 = accounts.iter().map(|account| number(&account["mpi"])).sum();
    assert_near("the time in MPI", number(&job["host"]["mpiSeconds"]), waited, 0.1 * waited + 0.05);
    assert!(number(&job["efficiency"]["mpiLoadBalance"]) < 1.0, "{job:#}");
}

fn jobs_run_without_the_daemon_which_then_catches_up() {
    let mut cluster = with_program();
    cluster.start_daemon();
    // This allocation has no process on the node until it is given a line.
    let mut idle =
        Running::start(&mut cluster.user("salloc --quiet --gres=gpu:1 sh -c 'srun echo ran; read _'"));
    idle.read_line();
    cluster.job_when("1", |job| number(&job["elapsedSeconds"]) > 2.0 && !has_ended(job));
    cluster.stop_daemon();
    idle.send_line("end");
    assert!(idle.wait().success());

    let missed = cluster.submit("-n2 --gres=gpu:1", MPI_STEP);
    assert_eq!(cluster.outcome(&missed), "COMPLETED");
    assert_eq!(
        (cluster.output(&missed, "out").lines().count(), cluster.output(&missed, "err")),
        (2, String::new())
    );
    cluster.wait_until_idle();

    let script = format!("echo waiting\nuntil [ -e go ]; do sleep 0.1; done\n{MPI_STEP}");
    let straddling = cluster.submit("-n2 --gres=gpu:4", &script);
    wait_for("the job to start", || (!cluster.output(&straddling, "out").is_empty()).then_some(()));
    cluster.start_daemon();
    let running = cluster
        .job_when(&straddling, |job| job["allocation"]["evidence"] == "ALLOCATION_EVIDENCE_REGISTRATION");
    assert_eq!(devices(&running, "allocated").len(), 4);
    fs::write(cluster.work().join("go"), "").unwrap();
    assert!(ranks_have_ended(&report(&cluster.report_file(&straddling))));

    // That job's Epilog writes the reports that are owed.
    for id in ["1", &missed] {
        let job = report(&cluster.report_file(id));
        assert!(
            has_ended(&job) && misses_the_daemon(&job) && devices(&job, "allocated").len() == 1,
            "{job:#}"
        );
    }
    let job = report(&cluster.report_file(&missed));
    assert!(
        number(&job["elapsedSeconds"]) >= 1.0 && number(&job["devices"][0]["unknownSeconds"]) >= 1.0,
        "{job:#}"
    );
    assert!(job["devices"][0]["idleSeconds"].as_f64().unwrap_or(0.0) < 0.01, "{job:#}");
    cluster.wait_until_idle();
}
