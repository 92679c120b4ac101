//! When a new verdict takes the place of the old one.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Nanos;
use crate::verdict::Kind;

/// For how long after a restart the evidence may be missing without an event.
const GRACE: Duration = Duration::from_secs(10);

/// `IDLE` is not given again within this many holds, as its threshold could be crossed back and forth.
const IDLE_RETURN: u32 = 10;

/// The moment of a finding.
#[derive(Clone, Copy)]
pub struct Moment {
    /// The monotonic time.
    pub now: Nanos,
    /// The time of day.
    pub wall: SystemTime,
    /// For how long another kind must be found before it is given.
    pub hold: Duration,
    /// When the daemon last came back, if it has been away.
    pub returned: Option<Nanos>,
}

/// What to do with a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Keep the verdict that was given before.
    Hold,
    /// Give it, with no event.
    Give,
    /// Give it, and tell of the change from this kind.
    Change(Kind),
}

/// Keeps a verdict from changing back and forth.
#[derive(Serialize, Deserialize)]
pub struct Debouncer {
    /// The kind that events last told of.
    told: Kind,
    /// Since when that kind has been given.
    pub since: SystemTime,
    /// The kind that was last given.
    given: Kind,
    /// Since when other kinds have been found.
    differs: Option<Nanos>,
    /// When `IDLE` was last taken back.
    left_idle: Option<Nanos>,
    has_changed: bool,
}

impl Debouncer {
    /// Starts as `UNKNOWN`.
    pub fn new(since: SystemTime) -> Self {
        let told = Kind::Unknown;
        Self { told, since, given: told, differs: None, left_idle: None, has_changed: false }
    }

    /// The kind that events last told of.
    pub fn told(&self) -> Kind {
        self.told
    }

    /// Whether an event has told of any verdict.
    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// Says what to do with the kind that was just `found`.
    pub fn step(&mut self, found: Kind, Moment { now, wall, hold, returned }: Moment) -> Step {
        let is_back = returned.is_some_and(|returned| now.since(returned) < GRACE);
        if found == self.told || found == Kind::Unknown && is_back {
            (self.given, self.differs) = (found, None);
            return Step::Give;
        }
        let differed = now.since(*self.differs.get_or_insert(now));
        let is_due = match found {
            // A verdict that can end a job, or says that it does not go on, is taken back at once.
            _ if self.told == Kind::Idle || is_standstill(self.told) => true,
            _ if self.given != self.told => true,
            // These are facts, or have waited out their own thresholds.
            _ if is_standstill(found) => true,
            Kind::Idle => self.left_idle.is_none_or(|left| now.since(left) >= hold * IDLE_RETURN),
            _ => differed >= hold || !self.has_changed,
        };
        if !is_due {
            return Step::Hold;
        }
        self.left_idle = self.left_idle.max((self.told == Kind::Idle).then_some(now));
        (self.given, self.since, self.differs, self.has_changed) = (found, wall, None, true);
        Step::Change(std::mem::replace(&mut self.told, found))
    }
}

fn is_standstill(kind: Kind) -> bool {
    matches!(kind, Kind::Stalled | Kind::Waiting | Kind::Failed | Kind::Suspended)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Kind::*;

    /// The changes that follow from one finding a second, each with its second.
    fn changes(findings: &[(Kind, u64)], returned: Option<u64>) -> Vec<(u64, Kind)> {
        let at = |second| Nanos(0).after(Duration::from_secs(second));
        let mut debouncer = Debouncer::new(SystemTime::UNIX_EPOCH);
        let kinds = findings.iter().flat_map(|&(kind, seconds)| (0..seconds).map(move |_| kind));
        let changed = |&(second, kind): &(u64, Kind)| {
            let returned = returned.filter(|&returned| returned <= second).map(at);
            let (wall, hold) = (SystemTime::UNIX_EPOCH, Duration::from_secs(30));
            let step = debouncer.step(kind, Moment { now: at(second), wall, hold, returned });
            assert!(debouncer.given == kind || !matches!(debouncer.given, Stalled | Idle), "at {second}");
            matches!(step, Step::Change(_))
        };
        (0..).zip(kinds).filter(changed).collect()
    }

    #[test]
    fn a_job_on_a_threshold_does_not_flap() {
        let mut findings = [(Computing, 20), (HostBound, 20)].repeat(5);
        findings.push((HostBound, 20));
        assert_eq!(changes(&findings, None), [(0, Computing), (210, HostBound)]);
        let findings = [(Idle, 50), (Underused, 10)].repeat(6);
        assert_eq!(changes(&findings, None), [(0, Idle), (50, Underused)]);
    }

    #[test]
    fn a_stall_is_told_and_taken_back_at_once() {
        let findings = [(Computing, 5), (Stalled, 5), (Imbalanced, 1)];
        assert_eq!(changes(&findings, None), [(0, Computing), (5, Stalled), (10, Imbalanced)]);
    }

    #[test]
    fn a_restart_alone_raises_no_event() {
        assert_eq!(changes(&[(Stalled, 5), (Unknown, 3), (Stalled, 5)], Some(5)), [(0, Stalled)]);
        assert_eq!(changes(&[(Stalled, 5), (Unknown, 20)], Some(5)), [(0, Stalled), (15, Unknown)]);
    }
}
