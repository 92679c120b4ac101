//! The table of jobs.

use gputally_api::fields::{Efficiency, Shown, job};
use gputally_proto::v1::{Job, JobState};

use super::table::Column::{Figure, Rest, Text};
use super::table::Table;
use super::text::number;
use super::{allocation, verdict};

pub fn jobs(jobs: &[Job], with_ended: bool) -> String {
    if jobs.is_empty() {
        return if with_ended { "No jobs.\n" } else { "No running jobs; --all lists ended ones too.\n" }
            .to_owned();
    }
    let mut jobs: Vec<_> = jobs.iter().collect();
    jobs.sort_by_key(|job| job.start_time.map(|time| (time.seconds, time.nanos)));
    let mut table = Table::new("", [Text("Job"), Figure("UID"), Text("State"), Text("Verdict")]);
    for job in &jobs {
        table.row([job.id.clone(), number(job.uid), state(job).to_owned(), verdict::kind(job).to_owned()]);
        verdict::idle_devices(job).into_iter().for_each(|ids| table.note(format!("idle: {ids}")));
    }
    let jobs = jobs.iter().copied();
    table
        .fields(&[job::ELAPSED, job::PROCESSES], jobs.clone())
        .column(Figure(job::GPUS_USED.short_title), jobs.clone().map(allocation::used_of_held))
        .fields(&[Efficiency::HOST, Efficiency::GPU].map(|field| field.shown(Shown::Always)), jobs.clone())
        .column(Rest("Command"), jobs.map(|job| job.command.clone()))
        .to_string()
}

pub fn state(job: &Job) -> &'static str {
    match job.state() {
        JobState::Unspecified => "unknown",
        JobState::Running => "running",
        JobState::Ended => "ended",
    }
}
