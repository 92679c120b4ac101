//! The pieces of a verdict's sentence.

use std::time::Duration;

use super::evidence::{Coverage, DeviceUse};

pub(super) const MEASURE: &str = "check that it uses a runtime that gputally measures, and start it with `gputally run` or after `gputally env`";
/// The end of [`MEASURE`], which does not apply to a job that was started so.
pub const HOW_TO_START: &str = ", and start it with `gputally run` or after `gputally env`";

/// The devices that a sentence names.
const NAMED_DEVICES: usize = 2;
/// The ranges of ranks that a sentence names.
const NAMED_RANGES: usize = 6;

pub(super) fn time(length: Duration) -> String {
    match length.as_secs() {
        _ if length.as_millis() < 100 => format!("{} ms", length.as_millis()),
        0..10 => format!("{:.1} s", length.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

pub(super) fn percent(share: f64) -> String {
    let decimals = usize::from((0.0005..0.0095).contains(&share));
    format!("{:.decimals$}%", share.max(0.0) * 100.0)
}

pub(super) fn count(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// "a", "a and b", "a, b and 3 more".
fn list(mut items: Vec<String>, total: usize) -> String {
    items.extend(total.checked_sub(items.len()).filter(|&more| more > 0).map(|more| format!("{more} more")));
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

pub(super) fn devices(all: &[&DeviceUse]) -> String {
    list(all.iter().take(NAMED_DEVICES).map(|device| device.id.to_string()).collect(), all.len())
}

/// Sorted numbers as ranges: "0-4,6-7". Past a few ranges, the rest are counted.
pub(super) fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|one, next| next.abs_diff(*one) <= 1).take(NAMED_RANGES);
    let (mut parts, mut named) = (Vec::new(), 0);
    for run in runs {
        let (first, last) = (run[0], run[run.len() - 1]);
        parts.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
        named += run.len();
    }
    list(vec![parts.join(",")], 1 + numbers.len() - named)
}

/// Why the evidence may not cover the whole job.
pub(super) fn out_of_sight(reach: &Coverage) -> String {
    match (reach.total_nodes, reach.total_ranks) {
        _ if reach.silent_nodes > 0 => {
            format!("{} did not answer", count(reach.silent_nodes as usize, "node"))
        }
        (_, Some(total)) if reach.ranks < total => {
            format!("this covers only {} of its {total} ranks", reach.ranks)
        }
        (Some(total), _) => format!("this covers only {} of its {total} nodes", reach.nodes),
        _ => "nothing says whether it has ranks on other nodes".into(),
    }
}

/// Processes in words: "rank 3", "ranks 0-4,6-7" or "process 4711".
pub fn names(ranks: &[u32], pids: &[u32]) -> String {
    let parts = [(ranks, "rank", "ranks"), (pids, "process", "processes")].into_iter();
    let parts = parts.filter(|(numbers, ..)| !numbers.is_empty()).map(|(numbers, one, many)| {
        format!("{} {}", if numbers.len() == 1 { one } else { many }, ranges(numbers))
    });
    parts.collect::<Vec<_>>().join(" and ")
}
