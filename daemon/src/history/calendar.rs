//! Tracks the age of stored jobs and events, whatever the system's clock has done.
//!
//! Within one boot, steady time gives the age. Only the system's clock tells how long the node was off between two
//! boots, and it may be wrong, so a jump ahead counts only once it has lasted. Times are in microseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::os::steady_clock::{Correction, SteadyClock, TOLERANCE, micros};

/// The uptime for which the system's clock must stay ahead before it is trusted. Longer than a weekend.
const CONFIRM_AFTER: Duration = Duration::from_secs(3 * 24 * 3600);

#[derive(Clone, Serialize, Deserialize)]
struct Boot {
    id: String,
    clock: SteadyClock,
    /// The uptime at the first reading and at the latest. A container can have its own boot ID and its
    /// host's uptime, so only the time between the two counts as having passed.
    first_seen: i64,
    last_seen: i64,
}

impl Boot {
    fn length(&self) -> i64 {
        self.last_seen.saturating_sub(self.first_seen)
    }

    /// The steady time of the latest reading.
    fn end(&self) -> i64 {
        self.clock.booted.saturating_add(self.last_seen)
    }
}

/// The calendar is stored, so later releases must be able to read it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Calendar {
    /// The boots that may have rows, oldest first.
    boots: Vec<Boot>,
    /// The latest date that is certain to have passed, as of the latest reading.
    #[serde(rename = "believed")]
    trusted_date: Option<i64>,
    /// The least by which the system's clock has been ahead of `trusted_date` while it is being confirmed.
    lead: i64,
    /// The uptime since the confirmation began.
    #[serde(rename = "served")]
    lead_uptime: i64,
}

impl Calendar {
    /// Adds the boots that have rows, each with its latest timestamp. A file of schema 1 has no calendar to list them.
    pub fn include(&mut self, mut found: Vec<(String, i64)>, this_boot: &str) {
        found.sort_by_key(|(_, latest)| *latest);
        self.trusted_date = self.trusted_date.or(found.last().map(|(_, latest)| *latest));
        found.retain(|(id, _)| id != this_boot && self.clock(id).is_none());
        let boots = found.into_iter().map(|(id, booted)| Boot {
            id,
            clock: SteadyClock { booted, correction: Correction(0) },
            first_seen: 0,
            last_seen: 0,
        });
        self.boots.splice(..0, boots);
    }

    /// The boots' IDs, oldest first.
    pub fn boots(&self) -> impl Iterator<Item = &str> {
        self.boots.iter().map(|boot| boot.id.as_str())
    }

    /// A boot's clock at its latest reading.
    pub fn clock(&self, boot: &str) -> Option<SteadyClock> {
        self.boots.iter().find(|it| it.id == boot).map(|it| it.clock)
    }

    pub fn correction(&self, boot: &str) -> Correction {
        self.clock(boot).map(|clock| clock.correction).unwrap_or_default()
    }

    /// The greatest steady time that another boot has reached.
    pub fn latest_before(&self, this_boot: &str) -> i64 {
        self.boots.iter().filter(|boot| boot.id != this_boot).map(Boot::end).fold(0, i64::max)
    }

    /// No row's stamp is corrected by more than this.
    pub fn greatest_correction(&self) -> i64 {
        self.boots.iter().map(|boot| boot.clock.correction.0).fold(0, i64::max)
    }

    /// A daemon that could not read the history at its start has its own steady time. If that differs from the stored
    /// one, the rows so far become an earlier boot, whose ID is returned.
    pub fn split(&mut self, boot: &str, clock: SteadyClock) -> Option<String> {
        let stored = self.boots.iter_mut().find(|it| it.id == boot)?;
        (stored.clock.booted.abs_diff(clock.booted) > micros(TOLERANCE).cast_unsigned()).then(|| {
            stored.id = format!("{boot}@{}", stored.clock.booted);
            stored.id.clone()
        })
    }

    pub fn advance(&mut self, boot: &str, clock: SteadyClock, uptime: Duration, keep_for: Duration) {
        let uptime = micros(uptime);
        let known = self.boots.iter().position(|it| it.id == boot).map(|index| self.boots.remove(index));
        let known = known.unwrap_or(Boot { id: boot.into(), clock, first_seen: uptime, last_seen: uptime });
        let passed = uptime.saturating_sub(known.last_seen).max(0);
        self.boots.push(Boot { clock, last_seen: uptime, ..known });

        let date = clock.booted.saturating_add(clock.correction.0).saturating_add(uptime);
        let mut trusted_date =
            self.trusted_date.map_or(date, |trusted_date| trusted_date.saturating_add(passed));
        self.lead = self.lead.min(date.saturating_sub(trusted_date));
        self.lead_uptime = self.lead_uptime.saturating_add(passed);
        if self.lead <= 0 || self.lead_uptime >= micros(CONFIRM_AFTER.min(keep_for)) {
            trusted_date = trusted_date.saturating_add(self.lead);
            (self.lead, self.lead_uptime) = (date.saturating_sub(trusted_date), 0);
        }
        self.trusted_date = Some(trusted_date);
    }

    /// Each boot's ID, and the steady time up to which its rows are surely older than `keep_for`.
    pub fn cutoffs(&self, keep_for: Duration) -> Vec<(String, i64)> {
        let (keep_for, trusted_date) = (micros(keep_for), self.trusted_date.unwrap_or(0));
        let Some((current, earlier)) = self.boots.split_last() else { return Vec::new() };
        let mut later_uptime = self.boots.iter().map(Boot::length).fold(0, i64::saturating_add);
        let mut end_date = i64::MIN;
        let cutoffs = earlier.iter().map(|boot| {
            later_uptime = later_uptime.saturating_sub(boot.length());
            // The latest date that any evidence gives, since an early one would delete too soon.
            let by_clock = boot.end().saturating_add(boot.clock.correction.0.max(0));
            end_date = by_clock.max(end_date.saturating_add(boot.length()));
            let since_end = later_uptime.max(trusted_date.saturating_sub(end_date));
            (boot.id.clone(), boot.end().saturating_add(since_end).saturating_sub(keep_for))
        });
        let mut cutoff = current.end().saturating_sub(keep_for);
        if cutoff < current.clock.booted {
            // A stamp from before its own boot is not in steady time: schema 1 took the system's clock.
            cutoff = cutoff.min(trusted_date.saturating_sub(keep_for));
        }
        cutoffs.chain([(current.id.clone(), cutoff)]).collect()
    }

    /// Forgets the earlier boots that have no rows after these [`Self::cutoffs`].
    pub fn forget(&mut self, cutoffs: &[(String, i64)]) {
        let over = self.boots.iter().zip(cutoffs).take_while(|(boot, (_, cutoff))| boot.end() <= *cutoff);
        self.boots.drain(..over.count().min(self.boots.len().saturating_sub(1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 3600 * 1_000_000;
    const KEEP_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
    /// A day in 2024.
    const TODAY: i64 = 20_000;

    /// Plays boots. Each has the system's date at its start, and for each day of its uptime the days by which
    /// the clock is then off from that. Gives the days of uptime after which a row from the start of `boot` is gone.
    fn days_kept(boot: usize, boots: &[(i64, Vec<i64>)]) -> Option<usize> {
        let (mut calendar, mut days) = (Calendar::default(), 0);
        for (index, (date, corrections)) in boots.iter().enumerate() {
            for (day, correction) in (0..).zip(corrections) {
                days += usize::from(day > 0 && index >= boot);
                let clock = SteadyClock { booted: date * DAY, correction: Correction(correction * DAY) };
                // The daemon restarts before each reading.
                calendar = serde_json::from_value(serde_json::to_value(&calendar).unwrap()).unwrap();
                let uptime = Duration::from_secs(day * 24 * 3600);
                calendar.advance(&index.to_string(), clock, uptime, KEEP_FOR);
                let cutoffs = calendar.cutoffs(KEEP_FOR);
                if cutoffs
                    .iter()
                    .any(|(id, cutoff)| *id == boot.to_string() && boots[boot].0 * DAY <= *cutoff)
                {
                    return Some(days);
                }
                calendar.forget(&cutoffs);
            }
        }
        None
    }

    fn up(date: i64, days: usize) -> (i64, Vec<i64>) {
        (date, vec![0; days + 1])
    }

    /// A boot of 100 days, whose clock is off by `jump` from its day `from` for `days`.
    fn jumping(date: i64, jump: i64, from: usize, days: usize) -> (i64, Vec<i64>) {
        (date, (0..100).map(|day| if (from..from + days).contains(&day) { jump } else { 0 }).collect())
    }

    #[test]
    fn no_jump_ages_the_rows_of_this_boot() {
        for jump in [0, 40, -40, -TODAY, 30_000] {
            assert_eq!(days_kept(0, &[jumping(TODAY, jump, 1, 100)]), Some(30), "{jump}");
        }
        assert_eq!(days_kept(0, &[jumping(0, TODAY, 1, 100)]), Some(30));
    }

    #[test]
    fn a_jump_that_is_put_right_does_not_age_earlier_boots() {
        for (jump, from) in [(40, 1), (40, 3), (40, 10), (-40, 1), (-TODAY, 10)] {
            assert_eq!(days_kept(0, &[up(TODAY, 1), jumping(TODAY + 1, jump, from, 3)]), Some(30), "{jump}");
        }
    }

    #[test]
    fn a_boot_with_a_wrong_clock_ages_nothing() {
        for wrong in [0, TODAY + 40, 50_000] {
            let put_right = jumping(wrong, TODAY + 1 - wrong, 1, 100);
            assert_eq!(days_kept(0, &[up(TODAY, 1), put_right]), Some(30), "{wrong}");
            let never_right = [up(TODAY, 1), up(wrong, 1), up(TODAY + 2, 100)];
            assert_eq!(days_kept(0, &never_right), Some(30), "{wrong}");
            assert_eq!(days_kept(1, &never_right), Some(30), "{wrong}");
        }
    }

    #[test]
    fn time_switched_off_counts_once_the_clock_is_confirmed() {
        assert_eq!(days_kept(0, &[up(TODAY, 1), up(TODAY + 200, 100)]), Some(1 + 3));
        assert_eq!(days_kept(0, &[up(TODAY, 1), up(TODAY + 11, 100)]), Some(20));
        let one_day_in_ten: Vec<_> = (0..20).map(|boot| up(TODAY + 10 * boot, 1)).collect();
        assert_eq!(days_kept(0, &one_day_in_ten), Some(7));
    }

    #[test]
    fn a_file_without_a_calendar_survives_a_wrong_clock() {
        let mut calendar = Calendar::default();
        calendar.include(vec![("earlier".into(), TODAY * DAY), ("this".into(), TODAY * DAY)], "this");
        let clock = SteadyClock { booted: (TODAY + 40) * DAY, correction: Correction(0) };
        calendar.advance("this", clock, Duration::ZERO, KEEP_FOR);
        let cutoff = (TODAY - 30) * DAY;
        assert_eq!(calendar.cutoffs(KEEP_FOR), [("earlier".into(), cutoff), ("this".into(), cutoff)]);
    }
}
