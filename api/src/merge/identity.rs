//! Whether reports are parts of one job, each of them once.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::num::NonZero;

use anyhow::{Result, bail, ensure};
use gputally_proto::v1::Job;
use itertools::Itertools;

use super::part::{Origin, Part, list};
use crate::fields::epoch_seconds;
use crate::text::{seconds, shortened};

/// The kinds of ID that a node makes up for itself, and that therefore prove nothing about another node's job.
const LOCAL_KINDS: [&str; 4] = ["run:", "launch:", "session:", "sid:"];
/// The seconds that may lie between parts on different hosts, whose clocks differ. A scheduler takes minutes to
/// use an ID again, while a user can repeat a run at once.
const SCHEDULED_GAP: f64 = 60.0;
const LOCAL_GAP: f64 = 2.0;
/// The seconds by which two daemons can differ on a process's start.
const SAME_START: f64 = 0.01;
const MAX_COMMAND_WIDTH: usize = 120;

/// A report, under the name of its file or its daemon.
type Named<'a> = (String, &'a Job);

/// Leaves out a copy of a file, and the second answer of a daemon that has two names.
pub fn without_copies(parts: Vec<Part>, origin: Origin) -> Vec<Part> {
    let (mut kept, mut places) = (Vec::<Part>::new(), HashMap::new());
    for (node, job) in parts {
        let key = (job.hostname.clone(), job.start_time, job.processes.first().map(|row| row.pid));
        let place = *places.entry(key).or_insert(kept.len());
        if kept.get(place).is_none_or(|(_, earlier)| origin == Origin::Files && *earlier != job) {
            kept.push((node, job));
        }
    }
    kept
}

/// Fails unless the parts are of one job. The error names two that do not belong together, and says why.
pub fn check(parts: &[Part], origin: Origin) -> Result<()> {
    let named: Vec<_> = parts.iter().map(|(node, job)| (origin.name(node), job)).collect();
    let are_local = parts.iter().all(|(_, job)| is_local(job));
    same_id(&named)?;
    same_window(&named)?;
    same_owner(&named)?;
    overlap_in_time(&named, if are_local { LOCAL_GAP } else { SCHEDULED_GAP })?;
    no_process_twice(&named)?;
    // A scheduler's job may run other commands on each node, and each of its steps numbers its ranks anew.
    if are_local {
        same_command(&named)?;
        ranks_fit(&named)?;
    }
    nodes_fit(&named)
}

/// The same for the pods of one group, which may differ in their users, commands and times.
pub fn check_pods(parts: &[Part], origin: Origin) -> Result<()> {
    let named: Vec<_> = parts.iter().map(|(node, job)| (origin.name(node), job)).collect();
    same_window(&named)?;
    no_process_twice(&named)
}

/// The first two parts that have a value, and differ in it.
fn differing<'a, T: PartialEq>(
    parts: &'a [Named],
    value: impl Fn(&'a Job) -> Option<T>,
) -> Option<[(&'a str, T); 2]> {
    let mut known = parts.iter().filter_map(|(name, job)| Some((name.as_str(), value(job)?)));
    let first = known.next()?;
    let other = known.find(|other| other.1 != first.1)?;
    Some([first, other])
}

fn same_id(parts: &[Named]) -> Result<()> {
    let names = |job: &Job| [Some(job.id.clone()), job.alias.clone()].into_iter().flatten();
    let Some((one, first)) = parts.iter().max_by_key(|(name, job)| (job.alias.is_some(), Reverse(name)))
    else {
        return Ok(());
    };
    // `gputally run` names a job by its PID, which differs from node to node. A requeued job keeps only its number.
    let is_same = |job: &Job| {
        names(job).all(|name| names(first).any(|own| own == name))
            || [first, job].iter().all(|job| job.id.starts_with("run:"))
    };
    if let Some((other, job)) = parts.iter().find(|(_, job)| !is_same(job)) {
        bail!("{one} has job {} and {other} has job {}; merge one job at a time", first.id, job.id);
    }
    Ok(())
}

fn same_window(parts: &[Named]) -> Result<()> {
    let covered =
        |window: Option<f64>| window.map_or("the whole job".into(), |it| format!("its last {it} s"));
    if let Some([(one, first), (other, second)]) = differing(parts, |job| Some(job.window_seconds)) {
        bail!(
            "{one} covers {} and {other} covers {}; save all with the same --window, or with none",
            covered(first),
            covered(second)
        );
    }
    Ok(())
}

/// A job is root's on a node where only its scheduler's processes have been seen.
fn same_owner(parts: &[Named]) -> Result<()> {
    if let Some([(one, first), (other, second)]) = differing(parts, |job| NonZero::new(job.uid)) {
        bail!("{one} has a job of user {first} and {other} one of user {second}; merge one job at a time");
    }
    Ok(())
}

/// A part need not meet every other, since one node's work can end before another's begins.
fn overlap_in_time(parts: &[Named], allowed_gap: f64) -> Result<()> {
    let timed = parts.iter().filter_map(|(name, job)| {
        let end = epoch_seconds(job.end_time).unwrap_or(f64::INFINITY);
        Some((name, &job.hostname, epoch_seconds(job.start_time)?, end))
    });
    let mut latest = None::<(&String, &String, f64)>;
    for (name, host, start, end) in timed.sorted_by(|one, other| one.2.total_cmp(&other.2)) {
        if let Some((earlier, its_host, its_end)) = latest {
            let (allowed, other_cause) =
                if its_host == host { (0.0, "") } else { (allowed_gap, ", or their nodes' clocks disagree") };
            ensure!(
                start - its_end <= allowed,
                "{earlier} ended {} before {name} began, so they are of different runs{other_cause}; merge one run at a time",
                seconds(start - its_end)
            );
        }
        latest = latest.filter(|latest| latest.2 >= end).or(Some((name, host, end)));
    }
    Ok(())
}

/// Two reports of one node were saved at different times, or by `run` and by the node's daemon.
fn no_process_twice(parts: &[Named]) -> Result<()> {
    let mut seen = HashMap::new();
    for (name, job) in parts {
        let processes = job.processes.iter().map(|row| (Some((row.pid, row.rank)), row.start_time));
        for (process, start) in processes.chain(job.processes.is_empty().then_some((None, job.start_time))) {
            let Some(start) = epoch_seconds(start) else { continue };
            let (earlier, its_start) = *seen.entry((&job.hostname, process)).or_insert((name, start));
            // Containers can have the same host name and PIDs. A job without processes has only its start to go by.
            let same_within = if process.is_some() { SAME_START } else { 0.0 };
            ensure!(
                earlier == name || (start - its_start).abs() > same_within,
                "{earlier} and {name} both report the same processes on {}; keep only the later one",
                job.hostname
            );
        }
    }
    Ok(())
}

/// Launchers such as torchrun are told each node's number and how it reaches the others, so those may differ
/// among the parts of a set of ranks.
fn same_command(parts: &[Named]) -> Result<()> {
    let are_ranks = parts.iter().all(|(_, job)| job.local_ranks > 0 && job.total_ranks > Some(1));
    let text = |job: &Job| if are_ranks { without_node_details(&job.command) } else { job.command.clone() };
    let Some((one, first)) = parts.first() else { return Ok(()) };
    if let Some((other, job)) = parts.iter().find(|(_, job)| text(job) != text(first)) {
        let [first, second] = [first, job].map(|job| shortened(&job.command, MAX_COMMAND_WIDTH));
        bail!("{one} ran `{first}` and {other} ran `{second}`; merge one job at a time");
    }
    Ok(())
}

/// A command without its digits, and without the values of options such as `--master-addr`.
fn without_node_details(command: &str) -> String {
    let names_host = |word: &str| {
        word.starts_with('-')
            && ["addr", "address", "endpoint", "host", "ip"].iter().any(|end| word.ends_with(end))
    };
    let words = command.split([' ', '=']);
    let kept = words.clone().zip([""].into_iter().chain(words)).filter(|(_, before)| !names_host(before));
    kept.flat_map(|(word, _)| word.chars()).filter(|letter| !letter.is_ascii_digit()).collect()
}

/// A warning for runs that only their commands tie together, and whose commands are not quite the same.
pub fn command_warning(parts: &[Part]) -> Option<String> {
    let named: Vec<_> = parts.iter().map(|(node, job)| (node.clone(), job)).collect();
    let [(one, first), (other, second)] = differing(&named, |job| is_local(job).then_some(&job.command))?;
    let [first, second] = [first, second].map(|command| shortened(command, MAX_COMMAND_WIDTH));
    Some(format!(
        "{one} ran `{first}` and {other} ran `{second}`; the figures are right only if those are one job."
    ))
}

fn is_local(job: &Job) -> bool {
    LOCAL_KINDS.iter().any(|kind| job.id.starts_with(kind))
}

fn ranks_fit(parts: &[Named]) -> Result<()> {
    if let Some([(one, first), (other, second)]) = differing(parts, |job| job.host.and(job.total_ranks)) {
        bail!("the number of ranks is {first} in {one} and {second} in {other}; merge one job at a time");
    }
    let mut seen = HashMap::new();
    for (name, job) in parts {
        // A launcher that `srun` started has a rank of Slurm's, which one of the ranks that it starts has too.
        let workers = job.processes.iter().filter(|row| row.host.is_some() || row.level.is_none());
        for (rank, program) in workers.filter_map(|row| Some((row.rank?, &row.command))) {
            let earlier = *seen.entry((rank, program)).or_insert(name);
            ensure!(earlier == name, "{earlier} and {name} both have rank {rank}; merge one job at a time");
        }
    }
    // Ranks may be missing from a report's list of processes.
    let is_whole = |job: &Job| job.total_ranks.is_some_and(|total| job.local_ranks >= total);
    if let Some((whole, _)) = parts.iter().find(|(_, job)| is_whole(job))
        && let Some((other, _)) = parts.iter().find(|(name, job)| name != whole && job.local_ranks > 0)
    {
        bail!("{whole} has all of its job's ranks, and {other} has more; merge one job at a time");
    }
    Ok(())
}

fn nodes_fit(parts: &[Named]) -> Result<()> {
    let hosts = parts.iter().map(|(_, job)| &job.hostname).unique().count();
    if let Some(total) = parts.iter().filter_map(|(_, job)| job.total_nodes).max() {
        ensure!(
            hosts <= total as usize,
            "{} are of {hosts} hosts, and the job has only {total}; merge one job at a time",
            list(parts.iter().map(|(name, _)| name))
        );
    }
    Ok(())
}
