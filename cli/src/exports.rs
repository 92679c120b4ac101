//! The files into which `run` and `report` write a job.

use std::path::Path;

use anyhow::{Result, bail};
use gputally_proto::v1::Job;

use crate::output::OutputFile;
use crate::{html, print, talp};

#[derive(Clone, Copy)]
enum Format {
    Json,
    Html,
    Talp,
}

pub struct Exports(Vec<(&'static str, Format, OutputFile)>);

impl Exports {
    /// Fails if a file cannot be written, and writes none yet.
    pub fn check(json: Option<&Path>, html: Option<&Path>, talp: Option<&Path>) -> Result<Self> {
        let wanted =
            [("--json", Format::Json, json), ("--html", Format::Html, html), ("--talp", Format::Talp, talp)];
        let mut files = Vec::<(_, _, OutputFile)>::new();
        for (flag, format, path) in wanted {
            let Some(file) = path.map(OutputFile::check).transpose()? else { continue };
            if let Some((other, ..)) = files.iter().find(|(.., earlier)| earlier.would_overwrite(&file)) {
                bail!("{other} and {flag} name the same file; give each its own");
            }
            files.push((flag, format, file));
        }
        Ok(Self(files))
    }

    /// Writes every file that it can, and returns the errors.
    pub fn write(self, job: &Job) -> Vec<anyhow::Error> {
        let write = |(_, format, file): (_, _, OutputFile)| match format {
            Format::Json => file.write(&print::json(&without_timelines(job))?),
            Format::Html => file.write(&html::page(job)),
            Format::Talp => talp::write(job, file),
        };
        self.0.into_iter().map(write).filter_map(Result::err).collect()
    }
}

/// The job without its timelines, which the HTML page needs but other formats have only on request.
pub fn without_timelines(job: &Job) -> Job {
    let mut job = Job { timeline: Vec::new(), ..job.clone() };
    job.processes.iter_mut().for_each(|process| process.timeline.clear());
    job
}
