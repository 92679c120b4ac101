//! The reports in a directory, one `NODE.json` for each node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gputally_api::merge::Answer;
use gputally_model::report::pod::Group;
use gputally_model::secrets;
use gputally_proto::v1::Job;

/// With a `job`, `dir` may also be the parent directory, which has a directory for each job.
pub fn read(dir: &Path, job: Option<&str>) -> Result<Vec<Answer>> {
    let number = job.map(|id| id.split_once(':').map_or(id, |(_, number)| number));
    let own = number.and_then(|number| latest_run(dir, number));
    let dir = own.as_deref().unwrap_or(dir);
    let entries = std::fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot read the directory {}", dir.display()))?;
    let mut answers = Vec::new();
    for entry in entries {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(node) = name.strip_suffix(".json").filter(|node| !node.starts_with('.')) {
            answers.push((node.to_owned(), report(&entry.path(), job).map_err(|error| format!("{error:#}"))));
        }
    }
    if answers.is_empty() {
        let shown = dir.display();
        match number {
            _ if own.is_some() => bail!("there is no NODE.json in {shown}"),
            Some(number) => bail!(
                "{shown} has no directory {number} and no NODE.json; the Epilog writes them when the job ends"
            ),
            None => bail!("there is no NODE.json in {shown}; give one job's directory, or name the job too"),
        }
    }
    answers.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(answers)
}

/// A requeued job's later runs are in `JOB.1` and so on. As in the daemon, its ID means the latest.
fn latest_run(dir: &Path, number: &str) -> Option<PathBuf> {
    let restarts = |name: &str| match name.strip_prefix(number)? {
        "" => Some(0),
        rest => rest.strip_prefix('.')?.parse::<u32>().ok(),
    };
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let runs = entries.filter_map(|entry| Some((restarts(entry.file_name().to_str()?)?, entry.path())));
    // A directory may let users enter it but not list it.
    runs.chain([(0, dir.join(number))]).filter(|(_, path)| path.is_dir()).max().map(|(_, path)| path)
}

fn report(path: &Path, wanted: Option<&str>) -> Result<Job> {
    if !path.metadata().context("its file cannot be read")?.is_file() {
        bail!("it is no ordinary file");
    }
    let text = std::fs::read(path).context("its file cannot be read")?;
    let mut job: Job = serde_json::from_slice(&text).context("its file is no report")?;
    // The first release saved commands with their secrets.
    job.command = secrets::mask(&job.command);
    let group = Group::of(&job.labels).map(|group| group.id());
    let ids = || job.alias.iter().chain(&group).chain([&job.id]);
    let is_named = |id: &str| ids().any(|own| own == id || own.ends_with(&format!(":{id}")));
    match wanted {
        _ if job.id.is_empty() => bail!("its file is no report: it names no job"),
        _ if !job.nodes.is_empty() => bail!("its file is a merged report already"),
        Some(id) if !is_named(id) => bail!("its file is of job {}", job.id),
        _ => Ok(job),
    }
}
