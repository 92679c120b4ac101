//! One process's CPU time and run-queue wait, from samples that get rarer as it ages.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::process_facts::CpuUse;
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use crate::os::{CpuSample, Pid, ProcessKey};

/// The time between two samples, for each thread on the node. It is a thousand times a thread's cost.
const PER_THREAD: Duration = Duration::from_millis(25);
/// What a process costs besides its threads, as a number of threads.
const PER_PROCESS: usize = 3;
/// The time between two samples of an old process, on a node that is not crowded.
const USUAL_PERIOD: Duration = Duration::from_secs(1);
/// A young process is sampled whenever it has aged by a tenth, or has doubled its age from this many threads on.
const CROWD: f64 = 512.0;
/// The most processes of a small job, and the most jobs, for which a verdict's window decides over the cost.
const FEW_PROCESSES: usize = 8;
const FEW_JOBS: usize = 16;

/// How often a job's processes are sampled. Every job gets an equal share of the daemon's time.
pub(super) struct CpuPace {
    longest: Duration,
    share_of_age: f64,
}

impl CpuPace {
    pub fn new<'a>(
        meters: impl ExactSizeIterator<Item = &'a CpuMeter>,
        jobs: usize,
        window: Duration,
    ) -> Self {
        let is_small = meters.len() <= FEW_PROCESSES && jobs <= FEW_JOBS;
        let cost = |meter: &CpuMeter| PER_PROCESS + meter.threads();
        let threads = u32::try_from(meters.map(cost).sum::<usize>() * jobs).unwrap_or(u32::MAX);
        let longest = PER_THREAD.saturating_mul(threads).max(USUAL_PERIOD);
        Self {
            longest: if is_small { longest.min(window / 10) } else { longest },
            share_of_age: (f64::from(threads) / CROWD).clamp(0.1, 1.0),
        }
    }
}

/// What a sample needs of the process's job.
pub(super) struct CpuContext {
    /// The job's processes that have a segment, running or ended.
    pub measured: Arc<HashSet<Pid>>,
    /// The number of the job's processes that have ended.
    pub ended: u64,
}

#[derive(Serialize, Deserialize)]
struct Latest {
    sample: CpuSample,
    /// On the job's clock.
    at: Nanos,
    /// [`CpuContext::ended`] then.
    ended: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct CpuMeter {
    pub total: CpuUse,
    latest: Option<Latest>,
    /// When this daemon first and last tried to take a sample, on the job's clock.
    #[serde(skip)]
    tried: Option<(Nanos, Nanos)>,
}

impl CpuMeter {
    pub fn has_sample(&self) -> bool {
        self.latest.is_some()
    }

    /// The process's threads at the latest sample.
    pub fn threads(&self) -> usize {
        self.latest.as_ref().map_or(1, |latest| latest.sample.threads())
    }

    pub fn is_due(&self, now: Nanos, pace: &CpuPace) -> bool {
        self.tried.is_none_or(|(first, last)| {
            let age = last.since(first).max(self.total.covered);
            now.since(last) > age.mul_f64(pace.share_of_age).min(pace.longest)
        })
    }

    /// `now` is on the job's clock, so that time for which the job was suspended is not covered.
    pub fn sample(&mut self, process: ProcessKey, now: Nanos, job: &CpuContext) {
        self.tried = Some((self.tried.map_or(now, |(first, _)| first), now));
        let Some(mut sample) = CpuSample::read(process, &job.measured) else { return };
        if let Some(earlier) = &self.latest {
            let (running, queued) = sample.since(&earlier.sample, job.ended != earlier.ended);
            self.total = self.total.plus(CpuUse { covered: now.since(earlier.at), running, queued });
        }
        self.latest = Some(Latest { sample, at: now, ended: job.ended });
    }

    /// Takes no more samples. The total stays.
    pub fn stop(&mut self) {
        self.latest = None;
    }
}
