//! The activity of a device's multiprocessors and memory, from NVML's GPM, which Hopper and later have.
//!
//! GPM does not take the counters that a profiler needs.

use std::time::{Duration, Instant};

use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::{Device, GpmSample};

use crate::devices::driver::SILENCE_TIMEOUT;
use crate::devices::readings::{ReadError, ReadingStatus, Result};

/// GPM renews its counters every 100 ms, so two samples must be further apart.
const MIN_INTERVAL: Duration = Duration::from_millis(150);

/// After this many failures in a row, NVML is loaded again.
const MAX_FAILURES: u32 = 8;

/// At this utilisation or above, GPM must show some activity.
const BUSY: f64 = 0.5;

const METRICS: [GpmMetricId; 5] = [
    GpmMetricId::GraphicsUtil,
    GpmMetricId::SmUtil,
    GpmMetricId::SmOccupancy,
    GpmMetricId::AnyTensorUtil,
    GpmMetricId::DramBwUtil,
];

/// Fractions, in the order of [`METRICS`].
pub type Activity = [Result<f64>; METRICS.len()];

/// One device's GPM sampling. Each metric is the difference of two samples.
#[derive(Default)]
pub struct Sampler {
    supported: Option<bool>,
    previous: Option<(GpmSample<'static>, Instant)>,
    /// How many rounds have failed since the last that worked, if one ever did.
    failures: Option<u32>,
}

impl Sampler {
    /// The activity of a card, or of one of its GPU instances, since the last call.
    pub fn read(
        &mut self,
        card: &Device<'static>,
        instance: Option<u32>,
        utilization: Option<f64>,
    ) -> Result<Activity> {
        let activity = self.sample(card, instance, utilization).map_err(|fault| self.fail(fault))?;
        let activity =
            activity.ok_or_else(|| ReadError::stale("it takes two samples, and there is only one yet"))?;
        self.failures = Some(0);
        Ok(activity)
    }

    /// Sampling that has worked before is not unsupported, whatever the driver says after a program's fault.
    fn fail(&mut self, fault: ReadError) -> ReadError {
        self.previous = None;
        let Some(failures) = self.failures.filter(|_| fault.status != ReadingStatus::Lost) else {
            return fault;
        };
        self.failures = Some(failures.saturating_add(1));
        ReadError::stale(format!("{}; sampling is being set up again", fault.reason))
    }

    /// Whether sampling worked once, and only loading NVML again may bring it back.
    pub fn is_stuck(&self) -> bool {
        self.failures >= Some(MAX_FAILURES)
    }

    fn sample(
        &mut self,
        card: &Device<'static>,
        instance: Option<u32>,
        utilization: Option<f64>,
    ) -> Result<Option<Activity>> {
        if self.supported.is_none() {
            self.supported = Some(super::error::optional(card.gpm_support())?.unwrap_or(false));
        }
        if self.supported == Some(false) {
            return Err(ReadError::unsupported("it needs GPM, which this GPU or its driver lacks"));
        }
        let sample = instance.map_or_else(|| card.gpm_sample(), |id| card.gpm_mig_sample(id))?;
        let earlier = self.previous.take();
        let (sample, now) = self.previous.insert((sample, Instant::now()));
        let Some((earlier, _)) =
            earlier.filter(|(_, then)| (MIN_INTERVAL..=SILENCE_TIMEOUT).contains(&(*now - *then)))
        else {
            return Ok(None);
        };
        let mut metrics = gpm_metrics_get(card.nvml(), &earlier, sample, &METRICS)?.into_iter();
        let activity = METRICS.map(|_| fraction(metrics.next().ok_or_else(invalid_value)??.value));
        match &activity {
            [Err(fault), rest @ ..] if rest.iter().all(Result::is_err) => Err(fault.clone()),
            _ if utilization >= Some(BUSY) && activity.iter().flatten().all(|&share| share == 0.0) => {
                Err(ReadError::stale("GPM shows no activity on a busy GPU"))
            }
            _ => Ok(Some(activity)),
        }
    }
}

/// The counters are not read at one instant, so a percentage can be a little over 100.
fn fraction(percent: f64) -> Result<f64> {
    if (0.0..=110.0).contains(&percent) { Ok((percent / 100.0).min(1.0)) } else { Err(invalid_value()) }
}

fn invalid_value() -> ReadError {
    ReadError::stale("GPM gave no possible value")
}
