//! The files into which `run` and `report` write a job.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Result, bail};
use gputally_proto::v1::Job;

use crate::output::OutputFile;
use crate::{html, print, talp};

type Writer = fn(&Job, OutputFile) -> Result<()>;

pub struct Exports(Vec<(&'static str, Writer, OutputFile)>);

impl Exports {
    /// Fails if a file cannot be written, and writes none yet.
    pub fn check(json: Option<&Path>, html: Option<&Path>, talp: Option<&Path>) -> Result<Self> {
        let wanted: [(_, _, Writer); 3] = [
            ("--json", json, |job, file| file.write(&print::json(&*without_timelines(job))?)),
            ("--html", html, |job, file| file.write(&html::page(job))),
            ("--talp", talp, talp::write),
        ];
        let mut files = Vec::<(_, _, OutputFile)>::new();
        for (flag, path, writer) in wanted {
            let Some(file) = path.map(OutputFile::check).transpose()? else { continue };
            if let Some((other, ..)) = files.iter().find(|(.., earlier)| earlier.would_overwrite(&file)) {
                bail!("{other} and {flag} name the same file; give each its own");
            }
            files.push((flag, writer, file));
        }
        Ok(Self(files))
    }

    /// Writes every file that it can, and returns the errors.
    pub fn write(self, job: &Job) -> Vec<anyhow::Error> {
        self.0.into_iter().filter_map(|(_, write, file)| write(job, file).err()).collect()
    }
}

/// The job without its timelines, which the HTML page needs but other formats have only on request.
pub fn without_timelines(job: &Job) -> Cow<'_, Job> {
    if job.timeline.is_empty() && job.processes.iter().all(|process| process.timeline.is_empty()) {
        return Cow::Borrowed(job);
    }
    let mut job = Job { timeline: Vec::new(), ..job.clone() };
    job.processes.iter_mut().for_each(|process| process.timeline.clear());
    Cow::Owned(job)
}
