//! The jobs that run from Slurm's Prolog to its Epilog, of which the daemon may hear late.

use std::time::{Duration, SystemTime};

use gputally_model::report::JobId;

use super::{JobNumber, Roster};
use crate::collector::Round;
use crate::collector::registrar::Declined;
use crate::jobs::{Cgroups, Enrolment};
use crate::spool::Note;

/// A note that takes longer was not being watched for.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

impl Roster {
    /// Brings a job to where its note says that it is. To take a note twice changes nothing.
    pub fn take_note(&mut self, note: &Note, cgroups: &Cgroups, round: &Round) -> Result<JobId, Declined> {
        let (id, [started, ended]) = (note.id(), note.steady_times(round.clock.steady()));
        let number = match (self.running_as(&id), started) {
            (Some(number), started) if started.is_none() || self.jobs[&number].tenure.term == started => {
                number
            }
            // A note stays in the spool while its report is owed, and must not end the job's next run.
            (Some(number), started) if self.jobs[&number].tenure.term > started => {
                return Err(Declined::NoSuchJob(id));
            }
            (running, Some(started)) => self.begin(note, started, running.is_none(), cgroups, round)?,
            (_, None) => return Err(Declined::NoSuchJob(id)),
        };
        let job = self.jobs.get_mut(&number).ok_or(Declined::NoSuchJob(id))?;
        if let Some(ended) = ended {
            let now = round.clock.now();
            job.tenure.close(now.before(round.clock.wall(now).duration_since(ended).unwrap_or_default()));
        }
        Ok(job.id.clone())
    }

    fn running_as(&self, id: &str) -> Option<JobNumber> {
        let mut running = self.jobs.iter().filter(|(_, job)| job.ended().is_none());
        let found =
            running.rfind(|(_, job)| job.id.as_str() == id || job.tenure.alias.as_deref() == Some(id));
        found.map(|(&number, _)| number)
    }

    fn begin(
        &mut self,
        note: &Note,
        started: SystemTime,
        is_new: bool,
        cgroups: &Cgroups,
        round: &Round,
    ) -> Result<JobNumber, Declined> {
        let order = |devices| Enrolment {
            id: note.id(),
            alias: note.sluid.as_ref().map(|sluid| format!("slurm:{sluid}")),
            uid: note.uid,
            command: note.name.clone(),
            devices,
            nodes: note.nodes,
            ..Enrolment::default()
        };
        match self.register(order(note.devices.clone()), cgroups, round) {
            Err(Declined::Invalid(why)) if note.devices.is_some() => {
                self.register(order(None), cgroups, round)?;
                tracing::warn!("{} is registered without its devices: {why}", note.id());
            }
            outcome => _ = outcome?,
        }
        let number = self.running_as(&note.id()).ok_or_else(|| Declined::NoSuchJob(note.id()))?;
        let [_, ended] = note.steady_times(round.clock.steady());
        let heard = ended.unwrap_or(round.clock.wall(round.clock.now()));
        let missed = heard.duration_since(started).ok();
        let missed = missed.filter(|&it| it > LONGEST_DELAY || is_new && note.ended.is_some());
        self.jobs.entry(number).and_modify(|job| job.begin_term(started, missed.unwrap_or_default()));
        Ok(number)
    }
}
