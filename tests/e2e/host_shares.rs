//! Every output gives an MPI + OpenMP job the same shares of host time, and a tree that multiplies.

use libtest_mimic::Trial;

use crate::metrics::Exporter;
use crate::openmp::{need_clang, two_ranks};
use crate::support::*;
use crate::top::{TMUX, Terminal, job, line_with};

pub fn cases() -> Vec<Trial> {
    vec![case!(all_outputs_agree, need_clang(), Mpi::Open.need(), TMUX)]
}

fn all_outputs_agree() {
    let exporter = Exporter::start("", |_| {});
    let (daemon, ranks) = (&exporter.daemon, two_ranks("openmp_teams", "late"));
    // The shell keeps the job running once the ranks have ended, so that its figures stand still.
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"OMP_WAIT_POLICY=passive "$@" >/dev/null; echo ended; read _"#, "sh"]);
    let mut running = job(daemon, "t:hybrid", &[], shell.arg(ranks.get_program()).args(ranks.get_args()));
    assert_eq!(running.read_line(), "ended");
    let job = wait_for("the ranks' end", || {
        let job = daemon.query(&["report", "t:hybrid", "--timeline"]);
        (job["localRanks"] == 2 && job["runningProcessCount"] == 0).then_some(job)
    });

    let figure = |name: &str| number(&job["efficiency"][name]);
    assert!(number(&job["host"]["openmp"]["waitingForMpiSeconds"]) > 0.3, "{job:#}");
    assert_near("the product", figure("mpiParallel") * figure("openmpParallel"), figure("parallel"), 0.005);
    assert_near("the product", figure("outsideMpi") * figure("openmpParallel"), figure("parallel"), 1e-9);

    let series = exporter.when("the job's series", |all| all.keys().any(|name| name.contains("t:hybrid")));
    let scraped = |state: &str| {
        series[&format!("gputally_job_host_time_ratio{{job_id=\"t:hybrid\",state=\"{state}\"}}")]
    };
    assert_near("Prometheus's useful share", scraped("useful"), figure("parallel"), 1e-6);
    assert_near("Prometheus's MPI share", scraped("mpi"), 1.0 - figure("mpiParallel"), 0.005);

    let sum = |process: &Value, name: &str| {
        items(&process["timeline"]).iter().map(|it| number(&it[name])).sum::<f64>()
    };
    let over_ranks = |name| items(&job["processes"]).iter().map(|process| sum(process, name)).sum::<f64>();
    for (name, state) in [("usefulSeconds", "useful"), ("mpiSeconds", "mpi"), ("openmpSeconds", "openmp")] {
        assert_near(name, over_ranks(name) / over_ranks("seconds"), scraped(state), 0.005);
    }

    let text = finish(daemon.client().args(["report", "t:hybrid"])).succeeded().stdout;
    assert!(line_with(&text, "Host parallel").contains(&format!("{:.2}", scraped("useful"))), "{text}");

    let terminal = Terminal::start(daemon);
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let screen = terminal.press(&["gputally top t:hybrid", "Enter"]).shows(&["Host eff"]);
    assert!(screen.contains(&format!("Host eff {}", percent(scraped("useful")))), "{screen}");
    for process in items(&job["processes"]) {
        let pid = format!(" {} ", process["pid"]);
        if process["rank"] == 0 {
            terminal.press(&["a"]);
        }
        let screen = terminal.shows(&[&pid]);
        let shown: Vec<f64> = line_with(&screen, &pid)
            .split_whitespace()
            .filter_map(|word| word.strip_suffix('%')?.parse().ok())
            .collect();
        for (name, shown) in [("usefulSeconds", shown[0]), ("mpiSeconds", shown[shown.len() - 1])] {
            assert_near(name, shown / 100.0, sum(process, name) / sum(process, "seconds"), 0.01);
        }
    }
}
