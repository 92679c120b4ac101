//! Gathers the evidence for a job's verdict, and raises an event when that changes. The rules are the model's.

mod auxiliary;
mod blocked;
mod deaths;
mod devices;
mod figures;
mod gpus;
mod group;
mod hosts;
mod input;
mod member;
mod progress;
mod sampled;
mod stacks;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::Nanos;
use gputally_model::report::{self, Event, EventKind, JobVerdict};
use gputally_model::stacks::Stacks;
use gputally_model::verdict::watch::{Debouncer, IdleTracker, Moment, Series, Step};
use gputally_model::verdict::{
    DeathCause, Evidence, Kind, Presence, ProcessEvidence, StallEvidence, Thresholds, Verdict, looks_hung,
};
use serde::{Deserialize, Serialize};

use self::deaths::{Deaths, Posted};
use self::hosts::HostSampler;
pub(super) use self::input::{Figures, Subject, stack_targets};
use self::input::{MAX_TICK, MIN_TICK, Tick, is_member, is_on_cpu};
use self::progress::Progress;
use self::sampled::SampledDevices;
use self::stacks::StackWatch;
use crate::collector::context::PollContext;
use crate::os::monotonic;
use crate::segments::Segment;
use crate::settings::Verdicts;

/// After a longer time between two ticks, beyond a crowded node's pause between polls, the daemon was away.
const ABSENCE: Duration = Duration::from_secs(3);
/// A running job is judged from this age on.
const MIN_AGE: Duration = Duration::from_secs(1);
/// A launcher that ends a job kills all its ranks within this time of each other.
const KILLING_TIME: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub(super) struct VerdictTracker {
    first_seen: Option<Nanos>,
    /// The last tick, and since when there has been no break. Neither outlasts the daemon.
    #[serde(skip)]
    watch: Option<(Nanos, Nanos)>,
    progress: Progress,
    /// One for each of the job's devices.
    idleness: Vec<IdleTracker>,
    sampler: HostSampler,
    #[serde(default)]
    untraced: SampledDevices,
    /// The time that the account of CPU use covers, and the time on a CPU and in a run queue.
    #[serde(default)]
    cpu: Option<[Series; 2]>,
    #[serde(default)]
    deaths: Deaths,
    /// The processes that have ended since the last tick.
    #[serde(skip)]
    ends: Vec<(report::Process, Posted)>,
    /// The latest evidence without progress from before any rank was killed, with the last progress before it.
    #[serde(default)]
    last_stall: Option<(Nanos, Evidence)>,
    /// When the job was first seen to go on after that.
    #[serde(skip)]
    resumed: Option<Nanos>,
    /// The latest verdict that rested on the group's other pods too.
    #[serde(skip)]
    joint: Option<Verdict>,
    /// The stacks are stored with the report.
    #[serde(skip)]
    stacks: StackWatch,
    #[serde(rename = "announcer")]
    debouncer: Debouncer,
    #[serde(rename = "judgement")]
    pub verdict: Arc<JobVerdict>,
}

impl VerdictTracker {
    pub fn new(wall: SystemTime) -> Self {
        let thresholds = Verdicts::default().thresholds();
        Self {
            first_seen: None,
            watch: None,
            progress: Progress::default(),
            idleness: Vec::new(),
            sampler: HostSampler::new(monotonic()),
            untraced: SampledDevices::default(),
            cpu: None,
            deaths: Deaths::default(),
            ends: Vec::new(),
            last_stall: None,
            resumed: None,
            joint: None,
            stacks: StackWatch::default(),
            debouncer: Debouncer::new(wall),
            verdict: unknown("it has only just started", "ask again in a moment", wall, thresholds),
        }
    }

    /// The `UNKNOWN` verdict that a job shows while only unmeasured processes run.
    pub fn while_unmeasured(&self, since: SystemTime) -> Arc<JobVerdict> {
        let advice = "see what the report lists under \"Not seen\"";
        unknown("none of its running processes is measured", advice, since, self.verdict.thresholds)
    }

    /// Restores the parts that are stored with the report.
    pub fn restore(&mut self, view: &report::Job) {
        self.stacks.restore(view.stacks.clone(), &view.verdict.verdict);
    }

    /// The stacks for the report.
    pub fn stacks(&self) -> Option<&Arc<Stacks>> {
        self.stacks.kept.as_ref()
    }

    /// Whether the job's processes are being killed, one by one.
    fn is_dying(&self, tick: &Tick) -> bool {
        self.deaths.latest.is_some_and(|death| tick.now.since(death) < KILLING_TIME)
    }

    pub fn cancel(&mut self) {
        self.deaths.cancel();
    }

    /// Takes note of a process's end.
    pub fn note_end(&mut self, view: &report::Process, segment: Option<&Segment>) {
        if is_member(view) {
            let posted = segment.map(|segment| Posted::read(segment, view)).unwrap_or_default();
            self.ends.push((report::Process { regions: Vec::new(), ..view.clone() }, posted));
        }
    }

    /// Judges the job if that is due, and for the last time if it has ended.
    pub fn update(&mut self, job: &Subject, poll: &PollContext) {
        let (now, settings, ended) = (poll.clock.now(), &poll.settings.verdicts, job.view.ended.is_some());
        let age = now.since(*self.first_seen.get_or_insert(now));
        if !job.usage.devices.is_empty() && !ended && !job.view.is_suspended {
            self.sampler.update(job, age, poll);
        }
        let period = (settings.stall_after.min(settings.idle_after) / 20).clamp(MIN_TICK, MAX_TICK);
        let watch =
            self.watch.filter(|&(last, _)| now.since(last) <= ABSENCE + poll.period.saturating_sub(MAX_TICK));
        let (last, watched_since) = watch.unwrap_or((now, now));
        let is_news = ended || self.idleness.len() < job.usage.devices.len() || !self.ends.is_empty();
        if watch.is_some() && now.since(last) < period && !is_news {
            return;
        }
        self.watch = Some((now, watched_since));
        let tick = Tick { poll, settings, now, elapsed: now.since(last), room: job.room.into() };
        for (index, (used, sums)) in job.usage.devices.iter().zip(&job.view.sums.devices).enumerate() {
            let sample = figures::idle_sample(job, used, sums, &tick);
            match self.idleness.get_mut(index) {
                // The job has gone, and its end is only being confirmed.
                Some(_) if job.running.is_empty() && job.lifecycle.until().is_some() => {}
                Some(idleness) => idleness.update(now, tick.elapsed, sample, &settings.thresholds()),
                None => self.idleness.push(IdleTracker::new(now, sample)),
            }
        }
        let evidence = self.evidence(job, &tick);
        // A rank is measured only from the return of `MPI_Init`, which can take a second.
        let is_fresh = job.view.timeline.span().is_some_and(|span| now.since(span.start) < MIN_AGE);
        if ended || age >= MIN_AGE && (!is_fresh || self.debouncer.has_changed()) {
            let hold = if ended { Duration::ZERO } else { (settings.window / 10).min(age / 4) };
            let returned = (Some(watched_since) > self.first_seen && !ended).then_some(watched_since);
            self.give(evidence, job, &tick, Moment { now, wall: poll.clock.wall(now), hold, returned });
        } else {
            Arc::make_mut(&mut self.verdict).thresholds = settings.thresholds();
        }
        if !self.is_dying(&tick) && !self.deaths.is_cancelled() {
            let found = (&self.verdict.evidence, &self.verdict.verdict);
            self.stacks.update(job, found, self.progress.latest, self.progress.has_stale_stacks(), &tick);
        }
        if ended {
            self.stacks.stop();
            (self.progress, self.watch, self.last_stall) = (Progress::default(), None, None);
            let series =
                self.idleness.iter_mut().map(|it| &mut it.series).chain(self.cpu.iter_mut().flatten());
            series.chain([&mut self.sampler.series]).for_each(Series::release);
            self.untraced.release();
        }
    }

    fn evidence(&mut self, job: &Subject, tick: &Tick) -> Evidence {
        let (has_ended, is_any_running) = (job.view.ended.is_some(), job.members().next().is_some());
        let has_ranks = job.has_ranks();
        let ends = std::mem::take(&mut self.ends).into_iter();
        for (view, posted) in ends.filter(|(view, _)| !has_ranks || view.rank.is_some()) {
            if job.is_probe_or_exec(&view) {
                continue;
            }
            // Where one rank has failed, the others' ends are no progress.
            let was_whole = self.deaths.first(true).is_none();
            if self.deaths.note(&view, posted, job.view.was_signalled, tick.now) && was_whole {
                self.progress.note(job, tick.now);
            }
        }
        let quiet_for = self.progress.update(job, tick);
        self.untraced.update(job, &self.progress, tick);
        self.deaths.update(job, self.progress.latest, tick);
        if let Some(reading) =
            self.stacks.collect(self.progress.latest, has_ended || self.is_dying(tick), tick)
        {
            self.progress.take_stacks(job, &reading.processes);
        }
        let mut evidence = Evidence {
            time: Some(tick.poll.clock.wall(tick.now)),
            reach: figures::coverage(job),
            first_death: self.deaths.first(is_any_running && !has_ended),
            has_ended,
            presence: match is_any_running {
                _ if job.view.is_suspended && !has_ended => Presence::Suspended,
                true if !has_ended => Presence::Running,
                _ => Presence::Absent,
            },
            ..figures::evidence(job, &self.idleness, &self.untraced, tick)
        };
        [evidence.hosts.sampled, evidence.hosts.busy] = self.sampler.series.growth(has_ended).1;
        evidence.hosts.cpu = Some(figures::cpu_use(&mut self.cpu, job, tick));
        if evidence.presence != Presence::Absent {
            evidence.processes = self.progress.processes(job, quiet_for, tick);
            let draw = evidence.processes.first().and_then(|_| progress::draw(job, tick));
            evidence.pause = StallEvidence::of(quiet_for, &evidence.processes, draw);
            let uses_nccl = evidence.processes.iter().any(|it| !it.nccl.is_empty());
            evidence.pause.spin_is_hang = uses_nccl && tick.settings.spin_is_hang;
            let size = evidence.processes.iter().filter_map(|process| Some(process.mpi.as_ref()?.size)).max();
            // A singleton has no launcher to say that it is alone.
            if evidence.reach.total_ranks.is_none() && size == Some(1) {
                (evidence.reach.ranks, evidence.reach.total_ranks) = (1, size);
            }
            // NCCL counts its communicators' ranks itself.
            if job.view.totals.startup.is_none() && uses_nccl {
                evidence.reach.communicates = false;
            }
        }
        if !evidence.processes.is_empty() || !is_any_running {
            evidence.processes.extend(self.deaths.ranks(is_any_running));
        }
        self.keep_last_stall(&mut evidence, job, tick);
        evidence
    }

    /// Ranks are killed one by one, and the final report is to tell of all that waited before that began.
    fn keep_last_stall(&mut self, evidence: &mut Evidence, job: &Subject, tick: &Tick) {
        let is_dying = self.is_dying(tick);
        let has_resumed =
            |(before, _): &(Nanos, _)| self.progress.latest.since(*before) > tick.sample_period() / 2;
        self.resumed =
            self.last_stall.as_ref().filter(|it| has_resumed(it)).and(self.resumed.or(Some(tick.now)));
        let was_hung = || {
            self.last_stall.as_ref().is_some_and(|(_, kept)| looks_hung(kept, &tick.settings.thresholds()))
        };
        let has_timed_out = self.may_have_timed_out() && was_hung();
        // On gloo any use of the CPU is progress, and a rank that is told to end uses some. A watchdog that aborts
        // an NCCL communicator makes the waits behind it return.
        let may_be_ending = |resumed: Nanos| {
            let is_ending = is_dying || self.deaths.is_cancelled();
            let is_recent = !evidence.has_ended && tick.now.since(resumed) < 2 * KILLING_TIME;
            match job.listed.values().any(|process| is_on_cpu(process)) {
                true => is_ending || is_recent,
                false => has_timed_out || is_recent && !is_ending && was_hung(),
            }
        };
        if self.resumed.is_some_and(|resumed| !may_be_ending(resumed)) {
            self.last_stall = None;
        }
        let is_running = evidence.presence == Presence::Running;
        // The other ranks' watchdogs may take longer.
        let is_timing_out = has_timed_out
            && self.deaths.latest.is_some_and(|death| tick.now.since(death) < tick.settings.stall_after);
        let is_being_ended = is_dying || is_running && (is_timing_out || self.deaths.is_cancelled());
        match &self.last_stall {
            Some((_, kept)) if evidence.has_ended || is_being_ended => {
                let Evidence { time, reach, pause, processes, presence, .. } = kept.clone();
                // The kept processes would pass for survivors, which make a failure of any death.
                let is_all_killed = !is_running && !evidence.has_ended;
                evidence.first_death.take_if(|death| is_all_killed && death.cause == DeathCause::Unclear);
                *evidence = Evidence { time, reach, pause, processes, presence, ..std::mem::take(evidence) };
            }
            // A process stirs when it or its peer is killed, which must not take the place of a lasting wait.
            Some((_, kept)) if evidence.steady_for() < kept.steady_for().min(KILLING_TIME) => {}
            _ if is_running && !evidence.processes.is_empty() => {
                self.last_stall = Some((self.progress.latest, evidence.clone()));
            }
            _ => {}
        }
    }

    /// Whether a rank has ended itself in the last stall, and the job has not gone on since.
    fn may_have_timed_out(&self) -> bool {
        let Some(((_, kept), dead)) = self.last_stall.as_ref().zip(self.deaths.timed_out_rank()) else {
            return false;
        };
        let freed = |rank: &ProcessEvidence| rank.nccl.iter().filter(|it| it.is_freed).count();
        let has_aborted_nccl =
            || kept.processes.iter().any(|it| it.name == dead.name && freed(it) < freed(dead));
        self.deaths.latest.is_some_and(|death| self.progress.latest.since(death) < KILLING_TIME)
            && (self.resumed.is_none() || has_aborted_nccl())
    }

    fn give(&mut self, evidence: Evidence, job: &Subject, tick: &Tick, moment: Moment) {
        let thresholds = tick.settings.thresholds();
        let own = Verdict::of(&evidence, &thresholds);
        // The pods of a job end at different times, so a stall of several is kept from before this one's end.
        let is_ending = self.is_dying(tick) || evidence.has_ended || evidence.presence == Presence::Absent;
        let earlier = self.joint.take().filter(|it| is_ending && it.kind == Kind::Stalled);
        self.joint = earlier.or_else(|| group::joint_verdict(job, &evidence, &own, &thresholds));
        let mut verdict = self.joint.clone().unwrap_or(own);
        // A job that is over before its first verdict has no change to tell of, unless it has failed.
        let is_silent =
            job.view.ended.is_some() && !self.debouncer.has_changed() && verdict.kind != Kind::Failed;
        match self.debouncer.step(verdict.kind, moment) {
            Step::Hold => {
                verdict = Verdict { idle_devices: verdict.idle_devices, ..self.verdict.verdict.clone() }
            }
            Step::Change(from) if !is_silent => {
                let scope = if job.view.ended.is_some() { " in its final report" } else { "" };
                let kind =
                    EventKind::Verdict { from, to: verdict.kind, diagnosis: verdict.diagnosis.clone() };
                let message = format!("{}{scope}: {}", verdict.kind, verdict.reason);
                tick.poll.events.raise(Event::of_job(job.view.id, job.view.uid, kind, message));
            }
            Step::Give | Step::Change(_) => {}
        }
        let is_in_doubt = verdict.kind == Kind::Unknown && self.debouncer.told() != Kind::Unknown;
        let returned = moment.returned.filter(|_| is_in_doubt);
        let since = returned.map_or(self.debouncer.since, |at| tick.poll.clock.wall(at));
        self.verdict = Arc::new(JobVerdict { verdict, since, evidence, thresholds });
    }
}

fn unknown(reason: &str, advice: &str, since: SystemTime, thresholds: Thresholds) -> Arc<JobVerdict> {
    let evidence = Evidence { missing: Some(reason.into()), ..Evidence::default() };
    let verdict = Verdict { advice: advice.into(), ..Verdict::of(&evidence, &thresholds) };
    Arc::new(JobVerdict { verdict, since, evidence, thresholds })
}
