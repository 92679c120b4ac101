//! Seeded random communication programs, against a simulator that says whether each ends or deadlocks.

mod script;
mod simulator;

use std::collections::BTreeMap;
use std::time::Duration;

use libtest_mimic::Trial;

use self::script::{RANKS, Script};
use super::batch::{BatchJob, Workplace};
use super::{Seen, claims_a_hang, diagnosis_kind, kind, launch, says, text, verdict_events};
use crate::support::Mpi::{Mpich, Open};
use crate::support::{Daemon, Mpi, Value, case, items, wait_for};

const CONFIG: &str = "verdicts = { window = 2, stall_after = \"500ms\" }";
const PAUSE: Duration = Duration::from_millis(1500);
/// The programs that run under one daemon at once.
const BATCH: usize = 3;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(verdicts_agree_with_the_simulator(Open), Open.need()),
        case!(verdicts_agree_with_the_simulator(Mpich), Mpich.need()),
    ]
}

fn verdicts_agree_with_the_simulator(mpi: Mpi) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (first, count) = (setting("VERDICTS_SEED", 1), setting("VERDICTS_COUNT", 6));
    let (daemon, seeds) = (Daemon::configured(CONFIG), (first..first + count).collect::<Vec<_>>());
    for batch in seeds.chunks(BATCH) {
        let mut programs: Vec<_> = batch.iter().map(|&seed| Program::start(&daemon, mpi, seed)).collect();
        wait_for("the programs' verdicts", || {
            std::thread::sleep(Duration::from_millis(100));
            programs.retain_mut(|program| !program.is_settled(&daemon));
            programs.is_empty().then_some(())
        });
    }
    println!("{count} random programs from seed {first} on got the simulator's verdicts");
}

struct Program {
    job: BatchJob,
    script: Script,
    /// The call in which each rank that never ends stays.
    stuck: BTreeMap<usize, String>,
    seen: Seen,
}

/// Gives a script that ends for an odd seed, and one that deadlocks for an even seed.
fn choose(seed: u64) -> (Script, simulator::Stops) {
    let (mut random, deadlocks) = (fastrand::Rng::with_seed(seed), seed.is_multiple_of(2));
    loop {
        let mut script = Script::generate(&mut random);
        if deadlocks {
            script.mutate(&mut random);
        }
        let stops = simulator::simulate(&script);
        if let Some(stops) = stops.filter(|stops| stops.iter().any(Option::is_some) == deadlocks) {
            return (script, stops);
        }
    }
}

impl Program {
    fn start(daemon: &Daemon, mpi: Mpi, seed: u64) -> Self {
        let ((script, stops), place) = (choose(seed), Workplace::new(PAUSE));
        std::fs::write(place.path().join("script"), script.text()).unwrap();
        let ranks = launch(mpi, RANKS.try_into().unwrap(), "interpreter.c script");
        let job = BatchJob::register(daemon, &format!("seed:{seed}"), place, r#"exec "$@""#, &ranks);
        let call = |rank: usize| {
            Some(format!("MPI_{}", script.steps[rank][stops[rank]?].call).replace("Poll", "Test"))
        };
        let stuck = (0..RANKS).filter_map(|rank| Some((rank, call(rank)?))).collect();
        Self { job, script, stuck, seen: Seen::default() }
    }

    /// Whether the program has ended, or has been given its deadlock. Fails on a wrong verdict.
    fn is_settled(&mut self, daemon: &Daemon) -> bool {
        let (status, verdict) = (self.job.status(), self.job.report(daemon)["verdict"].take());
        self.seen.add(&verdict);
        if self.stuck.is_empty() {
            assert!(!claims_a_hang(&verdict), "a program that ends was said to hang: {verdict:#}");
            let Some(status) = status else { return false };
            let events = verdict_events(daemon, &self.job.id);
            assert!(status.success() && !events.contains(&"STALLED".into()), "{status}, {events:?}");
            return true;
        }
        assert_eq!(status, None, "the simulator says that the program never ends");
        let finished = self.job.place.accounts("finished").len();
        assert!(finished + self.stuck.len() <= RANKS, "the simulator says that more ranks stay");
        let is_proven =
            kind(&verdict) == "STALLED" && ["DEADLOCK", "PEER_GONE"].contains(&diagnosis_kind(&verdict));
        // No count shows whether an open or buffered send is still on its way to a wildcard receive.
        let is_unprovable = says(&verdict, "WAITING", &["from any rank"]);
        (is_proven || is_unprovable)
            && finished + self.stuck.len() == RANKS
            && (0..RANKS).all(|rank| call_of(&verdict, rank) == self.stuck.get(&rank).map(String::as_str))
    }
}

/// The call in which the diagnosis has a rank, unless that is `MPI_Finalize`.
fn call_of(verdict: &Value, rank: usize) -> Option<&str> {
    let mut groups = items(&verdict["diagnosis"]["groups"]).iter();
    let group = groups.find(|group| items(&group["ranks"]).contains(&rank.into()))?;
    Some(text(&group["call"])).filter(|call| !["", "MPI_Finalize"].contains(call))
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}, whose ranks stay in {:?}:\n{}", self.job.id, self.stuck, self.script.text());
        }
    }
}
