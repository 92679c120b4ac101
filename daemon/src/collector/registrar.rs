//! Carries operators' orders about jobs from the server to the collector.

use std::sync::Arc;

use gputally_model::report::JobId;
use tokio::sync::{mpsc, oneshot};

use super::Round;
use super::roster::Roster;
use crate::jobs::{Cgroups, Enrolment, Survey, waited_cpu};
use crate::segments::Registry;
use crate::spool::Note;

/// The orders that wait at once. A caller beyond them waits its turn.
const QUEUE: usize = 256;

pub(crate) enum Petition {
    Register(Box<Enrolment>),
    ProcessEnd(String),
    Note(Box<Note>),
}

/// Why an order was not carried out. Each holds a sentence for the caller.
#[derive(Debug)]
pub(crate) enum Declined {
    Invalid(String),
    NoSuchJob(String),
    NotNow(String),
}

type Outcome = Result<JobId, Declined>;
type Letter = (Petition, oneshot::Sender<Outcome>);

/// The server's end.
#[derive(Clone)]
pub(crate) struct Registrar {
    letters: mpsc::Sender<Letter>,
    registry: Arc<Registry>,
}

impl std::fmt::Debug for Registrar {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Registrar")
    }
}

impl Registrar {
    /// Answers once a snapshot shows the outcome.
    pub async fn ask(&self, petition: Petition) -> Outcome {
        let (reply, answer) = oneshot::channel();
        let _ = self.letters.send((petition, reply)).await;
        self.registry.bell.ring();
        answer.await.unwrap_or_else(|_| Err(Declined::NotNow("the daemon is stopping".into())))
    }
}

/// The collector's dealings with schedulers: their orders, and the survey of their cgroups.
pub(super) struct Office {
    /// Only the node's daemon looks at any.
    pub cgroups: Option<Arc<Cgroups>>,
    survey: Survey,
    letters: mpsc::Receiver<Letter>,
    replies: Vec<(oneshot::Sender<Outcome>, Outcome)>,
}

impl Office {
    pub fn open(
        registry: &Arc<Registry>,
        for_node: bool,
        jobs: &crate::settings::Jobs,
    ) -> std::io::Result<(Self, Registrar)> {
        // A run's CPU time counts from here.
        waited_cpu();
        let cgroups = for_node.then(|| Arc::new(Cgroups::mounted().with_flux_user(jobs)));
        let survey = Survey::start(cgroups.clone().unwrap_or_default(), jobs.survey_every)?;
        let (sender, letters) = mpsc::channel(QUEUE);
        let registrar = Registrar { letters: sender, registry: Arc::clone(registry) };
        Ok((Self { cgroups, survey, letters, replies: Vec::new() }, registrar))
    }

    pub fn has_orders(&self) -> bool {
        !self.letters.is_empty()
    }

    /// Call this before each update of the roster.
    pub fn work(&mut self, roster: &mut Roster, round: &Round) {
        while let Some(cgroups) = &self.cgroups
            && let Ok((petition, reply)) = self.letters.try_recv()
        {
            let outcome = match petition {
                Petition::Register(order) => roster.register(*order, cgroups, round),
                Petition::ProcessEnd(id) => roster.close(&id, round),
                Petition::Note(note) => roster.take_note(&note, cgroups, round),
            };
            self.replies.push((reply, outcome));
        }
        roster.follow(&self.survey, self.cgroups.is_some(), round);
    }

    /// Call this once the snapshot is published.
    pub fn reply(&mut self) {
        self.replies.drain(..).for_each(|(reply, outcome)| _ = reply.send(outcome));
    }
}
