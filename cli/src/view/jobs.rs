//! The table of jobs.

use gputally_proto::v1::{Job, JobState};

use super::table::Column::{Figure, Rest, Text};
use super::table::Table;
use super::text::{number, or_absent, percent, seconds};
use super::verdict;

pub fn jobs(jobs: &[Job], with_ended: bool) -> String {
    if jobs.is_empty() {
        return if with_ended { "No jobs.\n" } else { "No running jobs; --all lists ended ones too.\n" }
            .to_owned();
    }
    let mut table = Table::new(
        "",
        [
            Text("JOB"),
            Figure("UID"),
            Text("STATE"),
            Text("VERDICT"),
            Figure("ELAPSED"),
            Figure("PROCS"),
            Figure("GPUS"),
            Figure("HOST EFF"),
            Figure("GPU EFF"),
            Rest("COMMAND"),
        ],
    );
    let mut jobs: Vec<_> = jobs.iter().collect();
    jobs.sort_by_key(|job| job.start_time.map(|time| (time.seconds, time.nanos)));
    for job in jobs {
        let efficiency = job.efficiency.unwrap_or_default();
        table.row([
            job.id.clone(),
            number(job.uid),
            state(job).to_owned(),
            verdict::kind(job).to_owned(),
            seconds(job.elapsed_seconds),
            number(job.process_count),
            super::allocation::count(job),
            or_absent(efficiency.parallel, percent),
            or_absent(efficiency.gpu_parallel, percent),
            job.command.clone(),
        ]);
        verdict::idle_devices(job).into_iter().for_each(|ids| table.note(format!("idle: {ids}")));
    }
    table.to_string()
}

pub fn state(job: &Job) -> &'static str {
    match job.state() {
        JobState::Unspecified => "unknown",
        JobState::Running => "running",
        JobState::Ended => "ended",
    }
}
