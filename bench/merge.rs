//! What it takes to merge the files of a job with many nodes.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use serde_json::json;

use crate::support::{Mpi, Value, gputally, measure, repo, scratch};
use crate::table::{Table, percentile, row};

const NODES: u64 = 1000;
const RANKS_A_NODE: u64 = 8;

pub fn reports(table: &mut Table) {
    let program =
        Mpi::Open.compile("workloads/region_ranks.c", &[&format!("-I{}", repo("shim/include").display())]);
    let (real, _) = measure(&Mpi::Open.launch(RANKS_A_NODE.try_into().unwrap(), program));
    let directory = scratch();
    for node in 0..NODES {
        let mut report = real.clone();
        shift_ranks(&mut report, node * RANKS_A_NODE);
        report["id"] = json!("slurm:1");
        report["hostname"] = json!(format!("n{node}"));
        report["totalRanks"] = json!(NODES * RANKS_A_NODE);
        fs::write(directory.path().join(format!("n{node}.json")), format!("{report:#}")).unwrap();
    }
    let text = directory.path().join("text");
    let (seconds, mib): (_, Vec<_>) = (0..5).map(|_| merge(directory.path(), &text)).unzip();
    let text = fs::read_to_string(text).unwrap();
    assert!(text.contains("ranks") && !text.contains("leave out"), "{text}");
    table.add(
        row("Merging the files of 1,000 nodes of 8 ranks", percentile(seconds, 50), "s").at_most(1.0, ""),
    );
    table.add(row("  its peak of memory", percentile(mib, 50), "MiB").at_most(100.0, ""));
    table.add(row("  its lines of text", text.lines().count() as f64, "").at_most(40.0, "one screen"));
}

fn shift_ranks(value: &mut Value, by: u64) {
    if let Some(rank) = value.get("rank").and_then(Value::as_u64) {
        value["rank"] = json!(rank + by);
    }
    match value {
        Value::Array(all) => all.iter_mut().for_each(|it| shift_ranks(it, by)),
        Value::Object(all) => all.values_mut().for_each(|it| shift_ranks(it, by)),
        _ => {}
    }
}

/// The seconds and the MiB that one merge takes.
fn merge(directory: &Path, text: &Path) -> (f64, f64) {
    let (mut command, began) = (gputally(), Instant::now());
    command.args(["report", "--merge"]).arg(directory).stdout(File::create(text).unwrap());
    let pid = command.spawn().map(|child| child.id().cast_signed()).unwrap();
    // SAFETY: zeros are a valid `rusage`, and the call writes only through its two pointers.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        assert_eq!(libc::wait4(pid, &raw mut status, 0, &raw mut usage), pid);
        (status, usage)
    };
    assert_eq!(status, 0);
    (began.elapsed().as_secs_f64(), usage.ru_maxrss as f64 / 1024.0)
}
