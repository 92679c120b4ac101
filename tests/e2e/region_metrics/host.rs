//! Host time in regions.

use gputally_proto::v1::WatchRequest;
use gputally_proto::v1::watch_response::Update;
use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{include, job_when, live, region, steps};
use crate::api::connect;
use crate::opencl::POCL;
use crate::support::{Daemon, Mpi, Value, assert_near, case, finish, items, measure, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(each_region_has_its_own_imbalance(Mpi::Open), Mpi::Open.need()),
        case!(each_region_has_its_own_imbalance(Mpi::Mpich), Mpi::Mpich.need()),
        case!(an_open_region_grows_and_outlasts_its_process, POCL),
        case!(only_a_watch_of_one_job_has_its_regions, POCL),
    ]
}

fn each_region_has_its_own_imbalance(mpi: Mpi) {
    let (job, finished) = measure(&mpi.launch(2, mpi.compile("workloads/region_ranks.c", &[&include()])));
    assert_eq!(job["regionCount"], 5);
    let accounts = finished.accounts();
    for (name, ranks, entries) in
        [("whole", 2, 2.0), ("skewed", 2, 4.0), ("left", 2, 2.0), ("right", 2, 2.0), ("root", 1, 1.0)]
    {
        let found = region(&job, name);
        let own: Vec<_> = accounts.iter().filter(|account| account["name"] == name).collect();
        assert_eq!((own.len(), items(&found["processes"]).len()), (ranks, ranks), "{found:#}");
        assert_eq!((number(&found["entries"]), number(&found["localRanks"])), (entries, ranks as f64));
        assert_eq!(found["open"], false);

        let all = |field: &'static str| own.iter().map(move |account| number(&account[field]));
        let mean = 1.0 - all("mpi").sum::<f64>() / all("elapsed").sum::<f64>();
        let best = all("mpi").zip(all("elapsed")).map(|(mpi, all)| 1.0 - mpi / all).fold(0.0, f64::max);
        let near = |value: &Value, expected| assert_near(name, number(value), expected, 0.03);
        near(&found["elapsedSeconds"], all("elapsed").fold(0.0, f64::max));
        near(&found["host"]["mpiSeconds"], all("mpi").sum());
        near(&found["efficiency"]["parallel"], mean);
        near(&found["efficiency"]["mpiCommunication"], best);
        near(&found["efficiency"]["mpiLoadBalance"], mean / best);
        assert_eq!(number(&found["host"]["mpiCalls"]), all("calls").sum::<f64>());
        for account in own {
            let row =
                &items(&found["processes"])[usize::try_from(account["rank"].as_u64().unwrap()).unwrap()];
            near(&row["host"]["mpiSeconds"], number(&account["mpi"]));
        }
    }
    assert!(number(&region(&job, "skewed")["efficiency"]["mpiLoadBalance"]) < 0.8);
    assert!(finished.stderr.contains("\nRegions\n") && finished.stderr.contains("\n  skewed  "));
}

fn an_open_region_grows_and_outlasts_its_process() {
    let daemon = Daemon::start();
    let mut first = live(&daemon, steps("+outer +inner -inner wait"));
    let elapsed = |job: &Value, name| region(job, name).get("elapsedSeconds").map_or(0.0, number);
    let early = job_when(&daemon, first.pid(), |job| region(job, "inner")["open"] == false);
    let later = job_when(&daemon, first.pid(), |job| elapsed(job, "outer") > elapsed(&early, "outer") + 0.5);
    assert_eq!(region(&later, "outer")["open"], true);
    assert_near("inner", elapsed(&later, "inner"), elapsed(&early, "inner"), 1e-4);

    let id = later["id"].as_str().unwrap();
    let window = daemon.query(&["report", id, "--window", "0.1"]);
    assert!(elapsed(&window, "outer") >= elapsed(&later, "outer"));
    let text = finish(daemon.client().args(["report", id])).succeeded().stdout;
    assert!(text.contains("  outer   open  "), "{text}");
    let jobs = daemon.query(&["jobs"]);
    let listed = items(&jobs["jobs"]).iter().find(|job| job["id"] == id).unwrap();
    assert!(listed["regionCount"] == 2 && items(&listed["regions"]).is_empty(), "{listed}");

    first.signal(Signal::KILL);
    first.wait();
    let killed = job_when(&daemon, first.pid(), |job| job["state"] == "JOB_STATE_ENDED");
    assert_eq!(region(&killed, "outer")["open"], false);
    assert!(elapsed(&killed, "outer") >= elapsed(&later, "outer"));
    assert!(elapsed(&killed, "outer") <= number(&killed["elapsedSeconds"]) + 1e-4);

    let second = live(&daemon, steps("+outer -outer wait"));
    let both = job_when(&daemon, second.pid(), |job| region(job, "outer")["processCount"] == "2");
    assert_eq!(region(&both, "outer")["entries"], "2");
    assert_eq!(elapsed(&both, "outer"), elapsed(&killed, "outer"));
}

#[tokio::main(flavor = "current_thread")]
async fn only_a_watch_of_one_job_has_its_regions() {
    let daemon = Daemon::start();
    let running = live(&daemon, steps("+step wait"));
    let job = job_when(&daemon, running.pid(), |job| job["regionCount"] == 1);
    let id = job["id"].as_str().unwrap();
    for (job_id, regions) in [(id, 1), ("", 0)] {
        let request = WatchRequest { job_id: job_id.to_owned(), ..Default::default() };
        let mut stream = connect(&daemon).await.watch(request).await.unwrap().into_inner();
        let Update::Snapshot(snapshot) = stream.message().await.unwrap().unwrap().update.unwrap();
        let job = snapshot.jobs.iter().find(|job| job.id == id).unwrap();
        assert_eq!((job.region_count, job.regions.len()), (1, regions));
        assert!(job.regions.iter().all(|region| region.open && region.processes.is_empty()));
    }
}
