//! A real Prometheus and `promtool`, with the rules and the dashboard that are shipped.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use libtest_mimic::Trial;

use super::{Exporter, request};
use crate::cuda::script::{NEWEST, play};
use crate::devices::fake_nvml::{FakeNvml, GPU_IS_LOST, NVML, uuid};
use crate::support::{Mpi, Need, Running, Value, case, finish, items, repo, scratch, tools, wait_for};

pub const PROMETHEUS: &str = "prometheus/usr/bin/prometheus";
const PROMTOOL: &str = "prometheus/usr/bin/promtool";
const RULES: &str = "deploy/prometheus/gputally.rules.yml";
const COMMAND: &str = "a\"} 1\nup 0 \\n \u{1b}[2J \u{202e} é {{";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_rules_pass_their_unit_tests, Need::Tool(PROMTOOL)),
        case!(
            prometheus_scrapes_all_that_rules_and_panels_ask_for,
            Need::Tool(PROMETHEUS),
            Mpi::Open.need(),
            NVML,
            NEWEST.need()
        ),
    ]
}

fn the_rules_pass_their_unit_tests() {
    let tests = repo("deploy/prometheus/gputally.rules.test.yml");
    finish(Command::new(tools(PROMTOOL)).args(["check", "rules"]).arg(repo(RULES))).succeeded();
    finish(Command::new(tools(PROMTOOL)).args(["test", "rules"]).arg(&tests)).succeeded();
    let tests = fs::read_to_string(tests).unwrap();
    for rule in fs::read_to_string(repo(RULES)).unwrap().split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(tests.contains(&format!("- alertname: {name}\n")), "no test has {name} fire");
    }
}

pub struct Prometheus {
    _process: Running,
    address: String,
    _directory: tempfile::TempDir,
}

impl Prometheus {
    /// With the shipped rules, but for the five minutes for which an alert must hold before it fires.
    pub fn scraping(targets: &[&str]) -> Self {
        let directory = scratch();
        let rules = fs::read_to_string(repo(RULES)).unwrap().replace("for: 5m", "for: 2s");
        fs::write(directory.path().join("rules.yml"), rules).unwrap();
        let config = format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [rules.yml]\n\
             scrape_configs: [{{job_name: gputally, static_configs: [{{targets: {targets:?}}}]}}]"
        );
        fs::write(directory.path().join("prometheus.yml"), config).unwrap();
        let mut command = Command::new(tools(PROMETHEUS));
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
        ]);
        let log = directory.path().join("log");
        let process =
            Running::start(command.current_dir(directory.path()).stderr(File::create(&log).unwrap()));
        let address = wait_for("Prometheus", || {
            let log = fs::read_to_string(&log).ok().filter(|log| log.contains("Server is ready"))?;
            Some(
                log.split_once("\"Listening on\"")?
                    .1
                    .split_once("address=")?
                    .1
                    .split_whitespace()
                    .next()?
                    .to_owned(),
            )
        });
        Self { _process: process, address, _directory: directory }
    }

    fn query(&self, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (status, body) =
            request(&self.address, &format!("GET /api/v1/query?query={encoded}"), "").unwrap();
        assert_eq!(status, 200, "{query}: {body}");
        items(&serde_json::from_str::<Value>(&body).unwrap()["data"]["result"]).to_vec()
    }

    /// Waits until the query gives a series, and gives the labels of the first.
    #[track_caller]
    pub fn finds(&self, query: &str) -> Value {
        wait_for(query, || Some(self.query(query).first()?["metric"].clone()))
    }
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("gputally_") || word.starts_with("process_")).collect()
}

fn prometheus_scrapes_all_that_rules_and_panels_ask_for() {
    let fake = FakeNvml::with_cards(3);
    fake.set("version 580.1\n0.limit 70000\n0.energy 5\n0.clocks 1500 5000\n0.throttle 4\n0.ecc 1 0\n0.gpm 50 40 30 20 10");
    fake.set(&format!("0.uuid {}\n0.xids\n1.utilization 0", crate::cuda::script::card(0)));
    let exporter = Exporter::on(&fake, "verdicts = { window = 2, stall_after = 2, idle_after = 2 }");
    let (daemon, prometheus) = (&exporter.daemon, Prometheus::scraping(&[&exporter.address]));
    exporter.when("the GPUs", |all| all.keys().filter(|series| series.contains("temperature")).count() == 3);

    let mut stuck = crate::verdicts::launch(Mpi::Open, 1, "messages.c wildcards_only");
    let _stuck = Running::start(daemon.inject(&mut stuck).env("GPUTALLY_RUN", "1"));
    let (mut worker, holder) =
        (Running::start(&mut Command::new("sh")), Running::start(&mut Command::new("cat")));
    let user = rustix::process::geteuid().as_raw().to_string();
    for (id, process, device) in [("test:busy", &worker, "0"), ("test:idle", &holder, "1")] {
        let pid = process.pid().to_string();
        daemon.query(&[
            "register",
            id,
            "--user",
            &user,
            "--pid",
            &pid,
            "--devices",
            device,
            "--command",
            COMMAND,
        ]);
    }
    let mut work = play(
        "init; enter cudaLaunchKernel; kernel 0 @0 @100 k; exit cudaLaunchKernel
        copy 0 @100 @200 HTOD 4096 PINNED DEVICE 1; @200 flush; wait",
    );
    let work = daemon.inject(&mut work);
    let variables =
        work.get_envs().map(|(name, value)| format!("{}={}", name.display(), value.unwrap().display()));
    let words =
        [work.get_program()].into_iter().chain(work.get_args()).map(|word| word.display().to_string());
    let words: Vec<_> = variables.chain(words).collect();
    worker.send_line(&format!("exec env {}", shlex::try_join(words.iter().map(String::as_str)).unwrap()));
    fake.set(&format!("0.compute {}:4096\n2.utilization {GPU_IS_LOST}", worker.pid()));

    let info = prometheus.finds("gputally_job_info{job_id='test:idle'}");
    assert_eq!(info["command"], "a\"} 1\\nup 0 \\n \\u{1b}[2J \\u{202e} é {{");
    assert_eq!(prometheus.finds("ALERTS{alertname='GputallyDeviceLost'}")["device"], uuid(2));
    prometheus
        .finds(&format!("ALERTS{{alertname='GputallyIdleAllocation', job_id='test:idle', uid='{user}'}}"));
    prometheus.finds("ALERTS{alertname='GputallyJobStalled', job_id='run:1'}");
    fake.set("0.xids 31");
    let mut millijoules = 5;
    wait_for("the job's energy", || {
        millijoules += 1000;
        fake.set(&format!("0.energy {millijoules}"));
        exporter.page().contains("gputally_job_device_energy_joules_total").then_some(())
    });

    let dashboard = fs::read_to_string(repo("deploy/grafana/gputally.json")).unwrap();
    let rules = fs::read_to_string(repo(RULES)).unwrap();
    let manual = fs::read_to_string(repo("docs/prometheus.md")).unwrap();
    // Only a job of several nodes has these, and the test of the alert on a real Slurm needs each of them.
    let names = [&dashboard, &rules, &manual].into_iter().flat_map(|text| metric_names(text));
    for name in names.filter(|name| !name.starts_with("gputally_job_blocked_")) {
        prometheus.finds(&format!("count(last_over_time({name}[10m]))"));
    }
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets: Vec<_> =
        items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])).collect();
    assert!(targets.len() > 20);
    for target in targets {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        prometheus.finds(&query.replace("$instance", ".*").replace("$job_id", ".*"));
    }

    let (page, file) = (exporter.page(), daemon.dir().join("page"));
    fs::write(&file, &page).unwrap();
    let mut lint = Command::new(tools(PROMTOOL));
    assert_eq!(
        finish(lint.args(["check", "metrics"]).stdin(File::open(file).unwrap())).succeeded().stderr,
        ""
    );
    let documented = metric_names(&manual);
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(documented.contains(name), "the manual lacks {name}");
    }

    daemon.query(&["end", "test:idle"]);
    prometheus.finds("absent({job_id='test:idle'})");
}
