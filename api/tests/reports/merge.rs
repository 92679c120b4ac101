//! What a merged report has.

use std::collections::BTreeSet;

use gputally_api::merge::{Origin, merge};
use serde_json::{Value, from_value, json};

use crate::filled::{choose_host_form, scalars, uniform};

/// The paths that a merged report does not have, on purpose. No report has the last three.
const NOT_MERGED: [&str; 5] = [
    "/timeline/",
    "/verdict/since",
    "/regions/efficiency/gpuAllocationUse",
    "/nodes/efficiency/mpiBalanceBetweenNodes",
    "/nodes/efficiency/mpiBalanceWithinNodes",
];
/// The paths that come from judging the merged evidence, and that only some verdicts have.
const JUDGED: [&str; 4] = ["/verdict/advice", "/verdict/loss", "/verdict/culprits/", "/verdict/diagnosis/"];
/// The paths that exclude others of their message, so that no report has them all. The round trip tests each.
const ALTERNATIVES: [&str; 6] = [
    "/verdict/evidence/firstDeath/exit/",
    "/verdict/evidence/processes/blockedOn",
    "/verdict/evidence/processes/exit/",
    "/verdict/evidence/processes/hasTimers",
    "/verdict/evidence/processes/problem",
    "/verdict/evidence/processes/spin",
];

/// Merges two nodes' reports of one job. A third node does not answer.
fn merged(parts: [Value; 2]) -> Value {
    let answers = ["n1", "n2"].into_iter().zip(parts).map(|(node, mut part)| {
        (part["hostname"], part["state"]) = (json!(node), json!("JOB_STATE_ENDED"));
        if part["id"].is_null() {
            part["id"] = json!("slurm:7");
        }
        (node.to_owned(), Ok(from_value(part).unwrap()))
    });
    let silent = ("n3".to_owned(), Err("no answer".to_owned()));
    json!(merge(answers.chain([silent]).collect(), Origin::Daemons).unwrap())
}

fn full_part(is_certain: bool) -> Value {
    let mut part = uniform("Job");
    choose_host_form(&mut part, is_certain);
    // A device has efficiencies only if most of its time is complete.
    scalars(&mut part, "", &mut |path, value| {
        if path.ends_with("/complete/seconds") {
            *value = json!(2.5);
        }
    });
    part["nodes"] = json!([]);
    // The row that sums the rest has no name, place or spread, and kernels that are all untimed have no seconds.
    for table in ["calls", "callSites", "kernels"] {
        let (mut row, other) = (part[table][0].clone(), part[table][0].clone());
        (row["other"], row["count"]) = (false.into(), 1000.into());
        part[table] = json!([row, other]);
    }
    part
}

/// The paths of the scalars that are neither absent nor their type's default.
fn set_paths(mut report: Value) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    scalars(&mut report, "", &mut |path, value| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if !["", "0", "0.0", "false", "null"].contains(&text.as_str()) && !text.ends_with("_UNSPECIFIED") {
            paths.insert(path.to_owned());
        }
    });
    paths
}

#[test]
fn no_field_vanishes() {
    let merges = [true, false].map(|is_certain| merged([full_part(is_certain), full_part(is_certain)]));
    let found: BTreeSet<_> = merges.into_iter().flat_map(set_paths).collect();
    let mut expected = set_paths(uniform("Job"));
    assert!(expected.contains("/regions/devices/copySplit/pinnedBytes"));
    let excused = || NOT_MERGED.iter().chain(&JUDGED).chain(&ALTERNATIVES);
    expected.retain(|path| !path.ends_with("/symbol") || path.starts_with("/kernels"));
    expected.retain(|path| !excused().any(|start| path.starts_with(start)));
    assert_eq!(expected.difference(&found).collect::<Vec<_>>(), [""; 0], "absent from the merge");
}

#[test]
fn every_sum_is_of_both_nodes() {
    let largest = ["/startupSeconds", "/shutdownSeconds", "/bestRankOutside"];
    let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
    for is_certain in [true, false] {
        let mut part = full_part(is_certain);
        let both = merged([part.clone(), part.clone()]);
        for family in ["host", "mpi", "totals", "resources"] {
            scalars(&mut part[family], "", &mut |path, own| {
                let factor = if largest.contains(&path) { 1.0 } else { 2.0 };
                let expected = number(own).map(|own| own * factor);
                assert_eq!(both[family].pointer(path).and_then(number), expected, "{family}{path}");
            });
        }
    }
}

#[test]
fn a_thousand_years_of_calls_add_up() {
    let part = json!({"totals": {"mpi": {"seconds": 1.6e10, "calls": 1}}});
    assert_eq!(merged([part.clone(), part])["totals"]["mpi"]["seconds"], 3.2e10);
}

#[test]
fn threads_that_one_node_did_not_count_are_unknown() {
    let (counted, uncounted) = (json!({"totals": {"threads": 4}}), json!({"totals": {"mpi": {"calls": 1}}}));
    assert_eq!(merged([counted.clone(), json!({})])["totals"]["threads"], "4");
    assert_eq!(merged([counted, uncounted])["totals"]["threads"], Value::Null);
}

#[test]
fn drops_that_one_node_does_not_give_are_unknown() {
    let (given, absent) = (json!({"totals": {"dropped": {"threads": 4}}}), json!({"totals": {}}));
    assert_eq!(merged([given.clone(), json!({})])["totals"]["dropped"]["threads"], "4");
    for other in [given, absent.clone(), json!({})] {
        assert_eq!(merged([other, absent.clone()])["totals"]["dropped"], Value::Null);
    }
}

#[test]
fn a_nodes_own_ratios_come_from_its_sums() {
    let (mpi, stale) =
        (json!({"spanSeconds": 4, "outsideSeconds": 3}), json!({"mpiParallel": 0.1, "gpuParallel": 0.1}));
    let part = json!({"host": {"usefulSeconds": 3, "mpiSeconds": 1}, "mpi": mpi, "efficiency": stale});
    let own = &merged([part.clone(), part])["nodes"][0]["efficiency"];
    assert_eq!(json!([own["parallel"], own["mpiParallel"], own["gpuParallel"]]), json!([0.75, 0.75, null]));
}

#[test]
fn a_label_on_which_nodes_disagree_is_only_each_nodes() {
    let (one, other) =
        (json!({"account": "a", "pod": "p-0"}), json!({"account": "a", "pod": "p-1", "qos": "low"}));
    let job = merged([json!({"labels": one}), json!({"labels": other})]);
    assert_eq!(job["labels"], json!({"account": "a", "qos": "low"}));
    assert_eq!([&job["nodes"][0]["labels"], &job["nodes"][1]["labels"]], [&one, &other]);
}

#[test]
fn the_owner_and_alias_come_from_a_node_that_knows_them() {
    let known = json!({"id": "slurm:sA", "alias": "slurm:7", "uid": 1000, "command": "solver"});
    let job = merged([json!({"uid": 0, "command": "slurmstepd"}), known.clone()]);
    known.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(job[name], *value, "{name}"));
}

#[test]
fn uncertain_time_voids_only_the_ratios_that_need_it() {
    let certain = json!({"host": {"usefulSeconds": 3, "mpiSeconds": 1}});
    let uncertain = json!({"host": {"mpiSeconds": 1, "uncertain": {"seconds": 3, "maxUsefulSeconds": 3}}});
    let job = merged([certain.clone(), uncertain]);
    assert_eq!(json!([job["efficiency"]["outsideMpi"], job["efficiency"]["parallel"]]), json!([0.75, null]));
    assert_eq!(job["host"]["uncertain"]["maxUsefulSeconds"], 6.0);

    // The first release's reports have no bounds, so the total time is unknown too.
    let job = merged([certain, json!({"host": {"mpiSeconds": 1}})]);
    assert_eq!(job["efficiency"], json!({}));
    assert_eq!(job["host"], json!({"mpiSeconds": 2.0, "openmpSeconds": 0.0, "mpiCalls": "0"}));
}
