//! The jobs that run from a scheduler's prolog to its epilog, of which the daemon may hear late.

use std::time::Duration;

use super::table::{JobNumber, JobTable};
use crate::collector::context::PollContext;
use crate::commands::{CommandError, HookRun, JobCommand, Outcome};
use crate::jobs::{Cgroups, RegisterRequest};

/// A hook that is heard of later than this ran while no daemon was watching.
const MAX_DELAY: Duration = Duration::from_secs(2);

impl JobTable {
    pub fn execute(&mut self, command: JobCommand, cgroups: &Cgroups, poll: &PollContext) -> Outcome {
        match command {
            JobCommand::Register(request) => self.register(*request, cgroups, poll),
            JobCommand::End(id) => self.close(&id, poll),
            JobCommand::Hooks(run) => self.follow_hooks(*run, cgroups, poll),
        }
    }

    /// Starts or ends a job as its hooks say. Doing so twice changes nothing.
    fn follow_hooks(&mut self, run: HookRun, cgroups: &Cgroups, poll: &PollContext) -> Outcome {
        let steady = |stamp| poll.clock.steady().steady_time(stamp);
        let (id, started, ended) = (run.job.id.clone(), run.started.map(steady), run.ended.map(steady));
        let number = match (self.running_as(&id), started) {
            (Some(number), started)
                if started.is_none() || self.jobs[&number].lifecycle.prolog_at == started =>
            {
                number
            }
            // An earlier run is told of again while its report is owed, and must not end the job's next run.
            (Some(number), started) if self.jobs[&number].lifecycle.prolog_at > started => {
                return Err(CommandError::NoSuchJob(id));
            }
            (running, Some(started)) => {
                let number = self.begin(run.job, cgroups, poll)?;
                let missed = ended.unwrap_or(poll.clock.wall(poll.clock.now())).duration_since(started).ok();
                let missed = missed.filter(|&it| it > MAX_DELAY || running.is_none() && ended.is_some());
                self.jobs.entry(number).and_modify(|job| job.set_prolog(started, missed.unwrap_or_default()));
                number
            }
            (_, None) => return Err(CommandError::NoSuchJob(id)),
        };
        let job = self.jobs.get_mut(&number).ok_or(CommandError::NoSuchJob(id))?;
        if let Some(ended) = ended {
            let now = poll.clock.now();
            job.lifecycle.close(now.before(poll.clock.wall(now).duration_since(ended).unwrap_or_default()));
        }
        Ok(job.id.clone())
    }

    fn running_as(&self, id: &str) -> Option<JobNumber> {
        let mut running = self.jobs.iter().filter(|(_, job)| job.ended().is_none());
        let found =
            running.rfind(|(_, job)| job.id.as_str() == id || job.lifecycle.alias.as_deref() == Some(id));
        found.map(|(&number, _)| number)
    }

    /// A list of devices that is not valid must not cost the job its report.
    fn begin(
        &mut self,
        job: RegisterRequest,
        cgroups: &Cgroups,
        poll: &PollContext,
    ) -> Result<JobNumber, CommandError> {
        match self.register(job.clone(), cgroups, poll) {
            Err(CommandError::Invalid(why)) if job.devices.is_some() => {
                self.register(RegisterRequest { devices: None, ..job.clone() }, cgroups, poll)?;
                tracing::warn!("{} is registered without its devices: {why}", job.id);
            }
            outcome => _ = outcome?,
        }
        self.running_as(&job.id).ok_or(CommandError::NoSuchJob(job.id))
    }
}
