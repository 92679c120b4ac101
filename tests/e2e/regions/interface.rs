//! What each function of `gputally.h` does.

use std::process::Command;

use libtest_mimic::Trial;

use super::{assert_drops, assert_regions, marks, region, serial_mpi};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(regions_nest_overlap_recurse_and_cross_threads),
        case!(a_thread_with_a_smaller_total_counts_in_a_region),
        case!(racing_threads_lose_no_entry_and_leave_nothing_open),
        case!(misuse_is_counted_and_harms_no_other_region),
        case!(long_names_are_shortened_and_stay_apart),
        case!(a_forked_child_starts_outside_every_region),
        case!(an_observers_later_calls_are_in_no_metric),
        case!(a_rank_reads_the_totals_that_its_report_gives),
        case!(an_older_programs_smaller_totals_are_not_overrun),
    ]
}

fn run(steps: &str) -> (Value, Vec<Value>) {
    let (job, finished) = measure(Command::new(marks("cc", &[&serial_mpi()])).args(steps.split(' ')));
    (job, finished.accounts())
}

fn regions_nest_overlap_recurse_and_cross_threads() {
    let (job, accounts) = run("+all +a mpi +b +a mpi -a mpi -a mpi nap -b @+c mpi @-c -all totals mpi");
    assert_regions(&job, &[("all", 1, 5), ("a", 2, 3), ("b", 1, 3), ("c", 1, 1)]);
    assert_drops(&job, [0, 0]);
    let (all, own) = (region(&job, "all"), number(&accounts[0]["ownMpiSeconds"]));
    assert_near("MPI time", number(&all["host"]["mpiSeconds"]), own, 0.1 * own);
    assert!(number(&all["host"]["usefulSeconds"]) > 0.049, "{all:#}");
}

fn a_thread_with_a_smaller_total_counts_in_a_region() {
    let (job, accounts) = run("mpi mpi mpi mpi @mpi totals +a @mpi -a nap +a @mpi -a totals");
    let own = number(&accounts[1]["ownMpiSeconds"]) - number(&accounts[0]["ownMpiSeconds"]);
    assert_near("MPI time", number(&region(&job, "a")["host"]["mpiSeconds"]), own, 0.5 * own);
}

fn racing_threads_lose_no_entry_and_leave_nothing_open() {
    let (job, _) = run("race mpi");
    let names: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    let mut expected: Vec<_> = names.iter().map(|name| (name.as_str(), 4000, 0)).collect();
    expected.push(("race", 200_000, 0));
    assert_regions(&job, &expected);
    assert_drops(&job, [0, 0]);
    let inside = number(&region(&job, "race")["elapsedSeconds"]);
    assert!(inside > 0.0 && inside < number(&job["elapsedSeconds"]), "{job:#}");
}

fn misuse_is_counted_and_harms_no_other_region() {
    let many: String = (0..300).map(|number| format!(" +{number} -{number}")).collect();
    let (job, _) = run(&format!("-never +kept + - -kept -kept{many} +kept mpi -kept mpi"));
    assert_eq!(items(&job["regions"]).len(), 256);
    assert_eq!(region(&job, "kept")["host"]["mpiCalls"], "1");
    assert_drops(&job, [1 + 45, 2]);
}

fn long_names_are_shortened_and_stay_apart() {
    let (fits, long) = ("x".repeat(128), format!("x{}", "é".repeat(5000)));
    let (job, _) = run(&format!("+{fits} +{long}a +{long}b mpi -{long}a mpi -{long}b -{fits}"));
    let [whole, first, second] = items(&job["regions"]) else { panic!("{job:#}") };
    assert_eq!(whole["name"], fits);
    for (region, calls) in [(first, "1"), (second, "2")] {
        assert!(region["name"].as_str().unwrap().starts_with(&format!("{}...#", &long[..113])), "{region:#}");
        assert_eq!(region["host"]["mpiCalls"], calls);
    }
    assert!(job["unseen"].to_string().contains("shortened"), "{job:#}");
}

fn a_forked_child_starts_outside_every_region() {
    let (job, _) = run("+parent fork mpi +child mpi -child -parent exit mpi -parent");
    assert_regions(&job, &[("parent", 1, 1), ("child", 1, 1)]);
    assert_drops(&job, [0, 1]);
}

fn an_observers_later_calls_are_in_no_metric() {
    let (job, _) = run("+all @observer @mpi observer mpi +own -own -all");
    assert_regions(&job, &[("all", 1, 3), ("own", 1, 0)]);
    assert_eq!(job["host"]["mpiCalls"], "3");
}

fn a_rank_reads_the_totals_that_its_report_gives() {
    let (job, accounts) = run("mpi nap init mpi nap totals mpi finalize mpi totals");
    let [midway, last] = &accounts[..] else { panic!("{accounts:?}") };
    assert_eq!([&midway["mpiCalls"], &last["mpiCalls"], &last["lanes"]], [1, 2, 1]);
    assert!(number(&midway["mpiSeconds"]) > 0.049 && number(&midway["usefulSeconds"]) > 0.049, "{midway}");
    for name in ["usefulSeconds", "mpiSeconds"] {
        assert_near(name, number(&last[name]), number(&job["host"][name]), 0.002);
    }
    let parts = number(&last["usefulSeconds"]) + number(&last["mpiSeconds"]);
    assert_near("the parts", parts, number(&last["elapsedSeconds"]), 1e-6);
}

fn an_older_programs_smaller_totals_are_not_overrun() {
    assert_eq!(run("small").1, [serde_json::json!({"size": 16, "beyond": -1})]);
}
