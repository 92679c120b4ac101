//! Gathers the evidence for a job's verdict, and tells of its changes.

mod announce;
mod cards;
mod figures;
mod hosts;
mod idle;
mod input;
mod look;
mod member;
mod others;
mod pause;
mod pulse;
mod series;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::{self, Event, EventKind, JobVerdict, ProcessEnd};
use gputally_model::verdict::{Coverage, Evidence, Kind, StallEvidence, Verdict};
use gputally_model::{Nanos, ProcessNumber};
use serde::{Deserialize, Serialize};

use self::announce::{Announcer, Occasion, Step};
use self::hosts::Sampler;
use self::idle::Idleness;
pub(super) use self::input::{Figures, Subject};
use self::input::{LONGEST_TICK, SHORTEST_TICK, Tick, counts};
use self::pause::Progress;
use crate::collector::context::PollContext;

use crate::os::monotonic;
use crate::settings::Verdicts;

/// After a longer time between two ticks, the daemon was away.
const ABSENCE: Duration = Duration::from_secs(3);
/// A running job is judged from this age on.
const YOUNGEST: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Judge {
    first_seen: Option<Nanos>,
    /// The last tick, and since when there has been no break. Neither outlasts the daemon.
    #[serde(skip)]
    watch: Option<(Nanos, Nanos)>,
    progress: Progress,
    /// One for each of the job's devices.
    idleness: Vec<Idleness>,
    sampler: Sampler,
    /// The evidence of a stall that nothing but the job's death has ended, with the last progress before it.
    stall: Option<(Nanos, StallEvidence, Coverage)>,
    /// When a process was last cut short.
    #[serde(skip)]
    last_death: Nanos,
    announcer: Announcer,
    pub judgement: Arc<JobVerdict>,
}

impl Judge {
    pub fn new(wall: SystemTime) -> Self {
        let now = monotonic();
        let evidence = Evidence { missing: Some("it has only just started".into()), ..Evidence::default() };
        let thresholds = Verdicts::default().thresholds();
        let verdict =
            Verdict { advice: "ask again in a moment".into(), ..Verdict::of(&evidence, &thresholds) };
        Self {
            first_seen: None,
            watch: None,
            progress: Progress::default(),
            idleness: Vec::new(),
            sampler: Sampler::new(now),
            stall: None,
            last_death: Nanos(0),
            announcer: Announcer::new(wall),
            judgement: Arc::new(JobVerdict { verdict, since: wall, evidence, thresholds }),
        }
    }

    /// A process that ends of its own accord has made progress. One that is killed has not, nor has a rank
    /// that exits without `MPI_Finalize`, as from a signal's handler or on a peer's death.
    pub fn note_end(&mut self, serial: ProcessNumber, view: &report::Process, now: Nanos) {
        let was_killed = matches!(view.ended, Some((_, ProcessEnd::Killed | ProcessEnd::Outlived)));
        let gave_up = view.totals.startup.is_some() && view.totals.shutdown.is_none();
        let was_cut_short = (was_killed || gave_up && self.stall.is_some()) && self.progress.knows(serial);
        if was_cut_short {
            self.last_death = now;
        } else if counts(view) {
            self.progress.latest = now;
        }
    }

    /// Judges the job if that is due, and for the last time if it has ended.
    pub fn update(&mut self, job: &Subject, poll: &PollContext) {
        let (now, settings, ended) = (poll.clock.now(), &poll.settings.verdicts, job.view.ended.is_some());
        let age = now.since(*self.first_seen.get_or_insert(now));
        if !job.usage.devices.is_empty() && !ended {
            self.sampler.update(job, age, poll);
        }
        let period = (settings.stall_after.min(settings.idle_after) / 20).clamp(SHORTEST_TICK, LONGEST_TICK);
        let watch = self.watch.filter(|&(last, _)| now.since(last) <= ABSENCE);
        let (last, watched_since) = watch.unwrap_or((now, now));
        let is_new_device = self.idleness.len() < job.usage.devices.len();
        if watch.is_some() && now.since(last) < period && !ended && !is_new_device {
            return;
        }
        self.watch = Some((now, watched_since));
        let tick = Tick { poll, settings, now, watched_since };
        for (index, (used, sums)) in job.usage.devices.iter().zip(&job.view.sums.devices).enumerate() {
            let sign = figures::sign(job, used, sums, &tick);
            match self.idleness.get_mut(index) {
                Some(idleness) => idleness.update(now, now.since(last), sign, settings),
                None => self.idleness.push(Idleness::new(now, sign)),
            }
        }
        let evidence = self.evidence(job, &tick);
        // A rank is measured only from the return of `MPI_Init`, which can take a second.
        let is_fresh = job.view.timeline.span().is_some_and(|span| now.since(span.start) < YOUNGEST);
        if ended || age >= YOUNGEST && (!is_fresh || self.announcer.has_changed()) {
            let hold = if ended { Duration::ZERO } else { (settings.window / 10).min(age / 4) };
            let returned = (Some(watched_since) > self.first_seen && !ended).then_some(watched_since);
            self.give(evidence, job, &tick, Occasion { now, wall: poll.clock.wall(now), hold, returned });
        } else {
            Arc::make_mut(&mut self.judgement).thresholds = settings.thresholds();
        }
        if ended {
            (self.progress, self.watch) = (Progress::default(), None);
            self.idleness.iter_mut().for_each(|idleness| idleness.series.release());
            self.sampler.series.release();
        }
    }

    fn evidence(&mut self, job: &Subject, tick: &Tick) -> Evidence {
        let (ended, mut reach) = (job.view.ended.is_some(), figures::reach(job));
        let mut pause = self.progress.update(job, reach.may_lack_ranks(), tick);
        let is_active = pause.active.count > 0;
        self.stall
            .take_if(|(before, ..)| is_active || self.progress.latest.since(*before) > tick.look_period());
        if ended {
            (_, pause, reach) = self.stall.clone().unwrap_or((tick.now, StallEvidence::default(), reach));
        }
        let mut evidence = Evidence { pause, reach, ..figures::evidence(job, &self.idleness, tick) };
        [evidence.hosts.sampled, evidence.hosts.busy] = self.sampler.series.growth(ended).1;
        evidence
    }

    fn give(&mut self, evidence: Evidence, job: &Subject, tick: &Tick, occasion: Occasion) {
        let thresholds = tick.settings.thresholds();
        let mut verdict = Verdict::of(&evidence, &thresholds);
        // Ranks die one by one, and the final report is to tell of all that were stalled.
        let is_dying = self.stall.is_some() && tick.now.since(self.last_death) < thresholds.stall_after;
        // Whoever merges nodes needs the last stall of each, so it is kept even where this node has only a part.
        if evidence.pause.stuck_for().min(evidence.pause.calm_for) >= thresholds.stall_after && !is_dying {
            self.stall = Some((self.progress.latest, evidence.pause.clone(), evidence.reach));
        }
        // A job that is over before its first verdict has no change to tell of.
        let is_silent = job.view.ended.is_some() && !self.announcer.has_changed();
        match self.announcer.step(verdict.kind, occasion) {
            Step::Hold => {
                verdict = Verdict { idle_devices: verdict.idle_devices, ..self.judgement.verdict.clone() }
            }
            Step::Change(from) if !is_silent => {
                let scope = if job.view.ended.is_some() { " in its final report" } else { "" };
                let kind = EventKind::Verdict { from, to: verdict.kind };
                let message = format!("{}{scope}: {}", verdict.kind, verdict.reason);
                tick.poll.events.raise(Event::of_job(job.view.id, job.view.uid, kind, message));
            }
            Step::Give | Step::Change(_) => {}
        }
        let is_doubt = verdict.kind == Kind::Unknown && self.announcer.told() != Kind::Unknown;
        let since = occasion
            .returned
            .filter(|_| is_doubt)
            .map_or(self.announcer.since, |at| tick.poll.clock.wall(at));
        self.judgement = Arc::new(JobVerdict { verdict, since, evidence, thresholds });
    }
}
