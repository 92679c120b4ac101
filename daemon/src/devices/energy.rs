//! A device's total energy, which only grows, from a driver's counter that may jump or reset.

use std::time::{Duration, Instant};

use super::driver::{MAX_WATTS, SILENCE_TIMEOUT};
use super::readings::{ReadError, ReadingStatus, Result};

/// A counter moves in steps, so a reading can hold energy from this long before the last one.
const COUNTER_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct EnergyTotal {
    joules: f64,
    /// Whether part of the total is integrated from power.
    pub estimated: bool,
    counter: Option<CounterSample>,
    /// The sample before the counter jumped, kept until the counter has grown from its new value.
    before_jump: Option<CounterSample>,
    power: Option<(f64, Instant)>,
}

/// A reading of the counter, and the total at that time.
#[derive(Clone, Copy)]
struct CounterSample {
    counter: f64,
    sum: f64,
    at: Instant,
}

impl CounterSample {
    /// The new total, if a device could have used enough energy to bring the counter to `counter`.
    fn sum_at(self, counter: f64, at: Instant) -> Option<f64> {
        let max_joules = MAX_WATTS * (at.saturating_duration_since(self.at) + COUNTER_LAG).as_secs_f64();
        let used = counter - self.counter;
        (0.0..=max_joules).contains(&used).then_some(self.sum + used)
    }
}

impl EnergyTotal {
    /// Takes one round's readings, and gives the joules since the first round.
    pub fn read(&mut self, counter: Result<f64>, watts: &Result<f64>, at: Instant) -> Result<f64> {
        let earlier = self.power.take();
        match counter {
            Ok(counter) => self.follow(counter, at),
            // A counter that has worked before will include this gap when it comes back.
            Err(fault) if fault.status != ReadingStatus::Unsupported => return Err(fault),
            Err(fault) if self.counter.is_some() => return Err(ReadError::stale(fault.reason)),
            Err(_) => {
                let watts = watts.clone()?;
                if let Some((before, then)) = earlier.filter(|(_, then)| at - *then <= SILENCE_TIMEOUT) {
                    self.joules += f64::midpoint(before, watts) * (at - then).as_secs_f64();
                }
                (self.power, self.estimated) = (Some((watts, at)), true);
            }
        }
        Ok(self.joules)
    }

    /// A jump adds no energy: it is a glitch if the counter comes back, and a reset if it goes on from there.
    fn follow(&mut self, counter: f64, at: Instant) {
        let reached = |sample: Option<CounterSample>| sample?.sum_at(counter, at);
        if let Some(sum) = reached(self.before_jump).or(reached(self.counter)) {
            self.before_jump.take_if(|_| self.counter.is_some_and(|last| last.counter != counter));
            self.joules = sum.max(self.joules);
        } else {
            self.before_jump = self.before_jump.or(self.counter);
        }
        self.counter = Some(CounterSample { counter, sum: self.joules, at });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sums after readings of the counter a second apart.
    fn sums<const N: usize>(counters: [f64; N]) -> [f64; N] {
        let (mut meter, mut at) = (EnergyTotal::default(), Instant::now());
        counters.map(|counter| {
            at += Duration::from_secs(1);
            meter.read(Ok(counter), &Ok(1.0), at).unwrap()
        })
    }

    #[test]
    fn a_dip_charges_nothing_and_its_rebound_only_what_was_used() {
        assert_eq!(sums([22e6, 200.0, 22_000_500.0]), [0.0, 0.0, 500.0]);
        assert_eq!(sums([22e6, 200.0, 200.0, 100.0, 22_000_500.0]), [0.0, 0.0, 0.0, 0.0, 500.0]);
        assert_eq!(sums([5000.0, 0.0, 5100.0, 5200.0]), [0.0, 0.0, 100.0, 200.0]);
    }

    #[test]
    fn a_spike_is_passed_over() {
        assert_eq!(sums([100.0, 200.0, 9e12, 400.0]), [0.0, 100.0, 100.0, 300.0]);
    }

    #[test]
    fn after_a_reset_the_sum_goes_on() {
        assert_eq!(sums([900.0, 1000.0, 200.0, 700.0, 1200.0]), [0.0, 100.0, 100.0, 600.0, 1100.0]);
    }

    #[test]
    fn without_a_counter_power_is_integrated_but_never_across_a_gap() {
        let (mut meter, start) = (EnergyTotal::default(), Instant::now());
        let mut read = |second, watts| {
            meter.read(Err(ReadError::unsupported("none")), &watts, start + Duration::from_secs(second)).ok()
        };
        assert_eq!([read(0, Ok(100.0)), read(2, Ok(200.0))], [Some(0.0), Some(300.0)]);
        assert_eq!([read(600, Ok(200.0)), read(601, Err(ReadError::stale("asleep")))], [Some(300.0), None]);
        assert_eq!([read(602, Ok(50.0)), read(603, Ok(50.0))], [Some(300.0), Some(350.0)]);
        assert!(meter.estimated);
    }
}
