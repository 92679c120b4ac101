//! The table of jobs.

use gputally_api::fields::{Efficiency, Shown, job, names};
use gputally_api::wire::decode_timestamp;
use gputally_proto::v1::Job;
use itertools::Itertools;

use super::table::Column::{Figure, Rest, Text};
use super::table::Table;
use super::text::words;
use super::{allocation, verdict};

pub fn jobs(jobs: &[Job], with_ended: bool) -> String {
    if jobs.is_empty() {
        return if with_ended { "No jobs.\n" } else { "No running jobs; --all lists ended ones too.\n" }
            .into();
    }
    Table::new("", jobs.iter().sorted_by_key(|job| job.start_time.map(decode_timestamp)))
        .column(Text("Job"), names::job)
        .column(Figure("UID"), |job| job.uid)
        .column(Text("State"), state)
        .column(Text("Verdict"), verdict::kind)
        .fields(&[job::ELAPSED, job::PROCESSES])
        .column(Figure(job::GPUS_USED.short_title), allocation::used_of_held)
        .fields(&[Efficiency::HOST, Efficiency::GPU].map(|field| field.shown(Shown::Always)))
        .column(Rest("Command"), |job| &job.command)
        .notes(|job| verdict::idle_devices(job).map(|ids| format!("idle: {ids}")))
        .to_string()
}

pub fn state(job: &Job) -> String {
    words(job.state().as_str_name(), "JOB_STATE_")
}
