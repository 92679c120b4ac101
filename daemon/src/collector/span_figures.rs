//! The figures of a process's span that its segment does not give: the time that it spent suspended, to be
//! left out, and its use of the CPU.

use std::time::Duration;

use gputally_model::report::StateTimes;
use gputally_model::{Excluded, ExcludedLanes, Lanes, Ledger};
use serde::{Deserialize, Serialize};

use super::cpu_meter::{CpuContext, CpuMeter, CpuPace};
use crate::os::ProcessKey;
use crate::segments::HostSample;

/// A rank that has been in `MPI_Finalize` for longer is not sampled again.
const LATEST_SAMPLE: Duration = Duration::from_millis(200);

/// What a reading needs of the process's job.
pub(super) struct JobContext<'a> {
    /// The job was suspended for all the time since its last update.
    pub was_suspended: bool,
    /// `None` for a process's last reading.
    pub cpu_pace: Option<CpuPace>,
    pub cpu: &'a dyn Fn() -> CpuContext,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SpanFigures {
    is_rank: bool,
    pub cpu: CpuMeter,
    /// The latest results within the span.
    shown: Option<(Lanes, StateTimes)>,
    lanes: ExcludedLanes,
    times: Excluded<StateTimes>,
    /// Start-up and shut-down, each with its latest result.
    edges: [(Excluded<Duration>, Option<Duration>); 2],
}

impl SpanFigures {
    pub fn has_been_read(&self) -> bool {
        self.shown.is_some() || self.edges[0].1.is_some()
    }

    /// Takes a sample if one is due.
    pub fn sample_cpu(
        &mut self,
        reading: &HostSample,
        process: ProcessKey,
        job: &JobContext,
        ledger: &Ledger,
    ) {
        let Some((span, _)) = reading.measured else {
            // A process that has only loaded a runtime so far will have a span that reaches back to then.
            if reading.totals.startup.is_none() && job.cpu_pace.is_some() && !self.cpu.has_sample() {
                self.cpu.sample(process, ledger.job_time(reading.until), &(job.cpu)());
            }
            return;
        };
        let now = ledger.job_time(span.end);
        let is_due = match (&job.cpu_pace, reading.totals.shutdown) {
            (Some(pace), None) => self.cpu.is_due(now, pace),
            (_, shutdown) => self.cpu.has_sample() && shutdown.is_none_or(|time| time < LATEST_SAMPLE),
        };
        if is_due {
            // A rank's last sample also covers the start of its shut-down.
            let now = now.after(reading.totals.shutdown.unwrap_or_default());
            self.cpu.sample(process, now, &(job.cpu)());
        }
        if reading.totals.shutdown.is_some() {
            self.cpu.stop();
        }
    }

    /// Takes the suspended time out of a reading. `held` says that all the time since the last reading was such.
    pub fn exclude_suspended(&mut self, reading: &mut HostSample, held: bool) {
        // The span begins afresh when `MPI_Init` returns.
        if std::mem::replace(&mut self.is_rank, reading.is_rank) != reading.is_rank {
            *self =
                Self { is_rank: reading.is_rank, edges: std::mem::take(&mut self.edges), ..Self::default() };
        }
        let totals = &mut reading.totals;
        for ((excluded, shown), time) in
            self.edges.iter_mut().zip([&mut totals.startup, &mut totals.shutdown])
        {
            *time = time.map(|time| excluded.apply(time, shown.filter(|_| held)));
            *shown = *time;
        }
        let (held_lanes, held_times) = self.shown.take().filter(|_| held).unzip();
        if let Some((_, lanes)) = &mut reading.measured {
            (*lanes, totals.time) =
                (self.lanes.apply(*lanes, held_lanes), self.times.apply(totals.time, held_times));
            self.shown = Some((*lanes, totals.time));
        }
    }
}
