//! The report as a web page, in a real Chromium.

use std::fs;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use crate::cuda::script::{NEWEST, play};
use crate::lifetimes::{reach, steps};
use crate::support::*;

const CHROMIUM: Need = Need::Program("chromium");
const PLAYWRIGHT: Need = Need::Tool("venv/bin/playwright");
const HOSTILE: &str = "<script>alert(1)</script><img src=x>\"'&lt;\u{1b}[2J\u{202e}";
const SPELLED: &str = r#"<script>alert(1)</script><img src=x>"'&lt;\u{1b}[2J\u{202e}"#;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_runs_page_draws_what_each_rank_did, CHROMIUM, PLAYWRIGHT, Mpi::Open.need()),
        case!(device_figures_are_shown_and_names_stay_text, CHROMIUM, PLAYWRIGHT, NEWEST.need()),
        case!(a_daemons_job_has_a_page_and_a_timeline_for_each_process, CHROMIUM, PLAYWRIGHT),
        case!(a_page_that_cannot_be_written_is_refused_first),
    ]
}

/// A figure as it is shown, and half of its last digit.
fn parse(shown: &str) -> (f64, f64) {
    let (digits, unit) = shown.split_at(shown.find([' ', '%']).unwrap_or(shown.len()));
    let size = match unit.trim() {
        "" | "s" | "B" | "J" => 1.0,
        "%" => 1e-2,
        "ms" => 1e-3,
        "µs" => 1e-6,
        "KiB" => 1024.0,
        "MiB" => 1024.0 * 1024.0,
        other => panic!("no unit {other}"),
    };
    let places = digits.split_once('.').map_or(0, |(_, places)| places.len().try_into().unwrap());
    let slack = if digits.starts_with('<') { 1.0 } else { 0.500_001 / 10f64.powi(places) };
    (digits.replace([',', '<'], "").parse::<f64>().unwrap() * size, slack * size)
}

/// Opens the page, checks what must hold for any, and gives its light look.
fn browse(page: &Path, job: &Value) -> Value {
    let mut python = Command::new(tools("venv/bin/python"));
    let seen =
        finish(python.arg(repo("tests/workloads/browse.py")).arg(page)).succeeded().accounts().remove(0);
    assert_eq!(seen["complaints"], serde_json::json!([]));
    assert!(
        items(&seen["requests"]).iter().all(|url| *url == format!("file://{}", page.display())),
        "{}",
        seen["requests"]
    );
    assert_ne!(seen["light"]["background"], seen["dark"]["background"]);
    for look in ["light", "dark", "phone"] {
        assert!(
            number(&seen[look]["leastContrast"]) >= 4.5 && seen[look]["overflow"] == 0,
            "{look}: {:#}",
            seen[look]
        );
    }
    let look = seen["light"].clone();
    assert!(!items(&look["tags"]).iter().any(|tag| tag == "script" || tag == "img"), "{}", look["tags"]);
    let kind = job["verdict"]["kind"].as_str().unwrap().trim_start_matches("VERDICT_KIND_").replace('_', " ");
    assert!(look["headings"][0] == kind && look["headings"][1] == "Efficiency", "{}", look["headings"]);
    for figure in items(&look["figures"]) {
        let (place, shown) = (figure[0].as_str().unwrap(), figure[1].as_str().unwrap());
        match job.pointer(place) {
            None => assert_eq!(shown, "–", "{place}"),
            Some(value) => assert_near(place, parse(shown).0, number(value), parse(shown).1),
        }
    }
    // The tree has `outsideMpi` only where it differs from `mpiParallel`.
    for field in job["efficiency"].as_object().unwrap().keys().filter(|field| *field != "outsideMpi") {
        assert!(shows(&look, &format!("/efficiency/{field}")), "{field}");
    }
    look
}

fn shows(look: &Value, place: &str) -> bool {
    items(&look["figures"]).iter().any(|figure| figure[0] == place)
}

/// Gives the job's JSON and the page's look.
fn run(workload: &Command) -> (Value, Value) {
    let (directory, mut command) = (scratch(), gputally());
    let [json, page] = ["r.json", "r.html"].map(|name| directory.path().join(name));
    command.args(["run", "--json"]).arg(&json).arg("--html").arg(&page).arg("--");
    command.arg(workload.get_program()).args(workload.get_args());
    finish(command.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))))).succeeded();
    let job = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    let look = browse(&page, &job);
    (job, look)
}

/// The area up to the top of a lane's layer, of the lane's whole.
fn area(look: &Value, lane: &str, layer: &str) -> f64 {
    let layers =
        &items(&look["lanes"]).iter().find(|it| it[0] == lane).unwrap_or_else(|| panic!("{look:#}"))[1];
    let outline = items(layers).iter().find(|it| it[0] == layer).unwrap_or_else(|| panic!("{layers}"))[1]
        .as_str()
        .unwrap();
    let numbers = outline.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    let numbers: Vec<f64> = numbers.filter_map(|digits| digits.parse().ok()).collect();
    let points: Vec<_> = numbers.chunks(2).collect();
    points.windows(2).map(|pair| (pair[1][0] - pair[0][0]) * (100.0 - pair[0][1])).sum::<f64>() / 1e4
}

fn a_runs_page_draws_what_each_rank_did() {
    let include = format!("-I{}", repo("shim/include").display());
    let (job, look) = run(&Mpi::Open.launch(2, Mpi::Open.compile("workloads/region_ranks.c", &[&include])));
    assert!(
        shows(&look, "/processes/1/host/mpiSeconds") && shows(&look, "/regions/4/elapsedSeconds"),
        "{look:#}"
    );
    for (rank, process) in items(&job["processes"]).iter().enumerate() {
        let [useful, whole] = ["work", "talk"].map(|layer| area(&look, &format!("Rank {rank}"), layer));
        let expected = number(&process["host"]["usefulSeconds"]) / number(&process["elapsedSeconds"]);
        assert_near("the useful part of the lane", useful / whole, expected, 0.04);
    }
}

fn device_figures_are_shown_and_names_stay_text() {
    let mut workload = play("init");
    workload.arg(format!("begin {HOSTILE}"));
    let script = "enter cudaLaunchKernel; kernel 0 @0 @600 k; exit cudaLaunchKernel
        copy 0 @600 @900 HTOD 3145728 PINNED DEVICE 1; @1000 flush";
    workload.args(crate::scripted::lines(script));
    let mut late = Command::new("sh");
    late.args(["-c", r#"sleep 1; exec "$@""#, "sh"]).arg(workload.get_program()).args(workload.get_args());
    let (job, look) = run(late.env("GPUTALLY_CUPTI", NEWEST.fake_cupti()));
    let gpu = job["devices"][0]["deviceId"].as_str().unwrap();
    for place in ["kernelSeconds", "hostToDeviceBytes", "copySplit/pinnedBytes"] {
        assert!(shows(&look, &format!("/devices/0/{place}")), "{place}");
    }
    assert_near("kernels, of all work", area(&look, gpu, "work") / area(&look, gpu, "copy"), 2.0 / 3.0, 0.03);
    assert_near(
        "kernels, of the time that was measured",
        area(&look, gpu, "work") / area(&look, gpu, "idle"),
        0.6 / number(&job["elapsedSeconds"]),
        0.04,
    );
    assert!(look["text"].as_str().unwrap().contains(SPELLED), "{}", look["text"]);
}

fn a_daemons_job_has_a_page_and_a_timeline_for_each_process() {
    let daemon = Daemon::start();
    let mut process =
        Running::start(&mut steps(&daemon, "nap wait init recv child barrier wait exit wait finalize"));
    reach(&mut process, "nap");
    let (pid, user) = (process.pid().to_string(), rustix::process::geteuid().as_raw().to_string());
    daemon.query(&["register", "test:1", "--user", &user, "--pid", &pid, "--command", HOSTILE]);
    let report = || daemon.query(&["report", "test:1", "--timeline"]);
    for _ in 0..4 {
        let slices = items(&report()["timeline"]).len();
        wait_for("another slice", || (items(&report()["timeline"]).len() > slices + 1).then_some(()));
        process.send_line("");
    }
    process.wait();
    daemon.query(&["end", "test:1"]);

    let job = report();
    assert_eq!(items(&job["processes"]).len(), 2);
    for process in items(&job["processes"]) {
        for field in ["mpiSeconds", "usefulSeconds"] {
            let sum = items(&process["timeline"]).iter().map(|slice| number(&slice[field])).sum();
            assert_near(field, sum, number(&process["host"][field]), 0.005);
        }
    }
    let (first, child) = (items(&job["processes"][0]["timeline"]), items(&job["processes"][1]["timeline"]));
    assert!(
        first.iter().any(|slice| number(&slice["mpiSeconds"]) > 0.9 * number(&slice["seconds"])),
        "{job:#}"
    );
    assert!(number(&child[0]["slice"]) > number(&first[0]["slice"]), "{job:#}");

    let page = daemon.dir().join("page.html");
    let plain = daemon.query(&["report", "test:1", "--html", page.to_str().unwrap()]);
    assert!(items(&plain["timeline"]).is_empty());
    assert!(browse(&page, &plain)["text"].as_str().unwrap().contains(SPELLED));
}

fn a_page_that_cannot_be_written_is_refused_first() {
    let directory = scratch();
    for (flags, words) in
        [("--html no/page", "no/page"), ("--json a --html ./a", "--json and --html name the same file")]
    {
        let finished = finish(
            gputally().current_dir(&directory).arg("run").args(flags.split(' ')).args(["--", "echo", "ran"]),
        );
        assert!(
            finished.status.code() == Some(125)
                && finished.stdout.is_empty()
                && finished.stderr.contains(words),
            "{finished:?}"
        );
    }
}
