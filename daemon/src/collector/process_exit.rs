//! Notices that a process has ended.

use gputally_model::report::ProcessEnd;

use super::context::PollContext;
use super::process::{OpenSegment, Process};
use crate::os::{ExitWatch, Stat};
use crate::segments::Admitted;

/// How the end of a process was noticed.
#[derive(Clone, Copy)]
pub(super) struct ProcessExit {
    /// The cause, unless the segment shows an ordinary exit.
    pub cause: ProcessEnd,
    /// The process ended just now, rather than at some time since it was last seen.
    pub just_now: bool,
}

impl Process {
    /// Looks for the ends that no pidfd tells of.
    pub fn poll_end(&self, poll: &PollContext) -> Option<ProcessExit> {
        let Some(OpenSegment { admitted: Admitted { segment, watch, .. }, .. }) = &self.shim else {
            if self.is_torch_rank && !self.has_segment() {
                let (has_ended, cause) = match &self.outside_watch {
                    Some(ExitWatch::Pidfd(_)) => (false, ProcessEnd::Killed),
                    Some(watch) => (watch.has_exited(&self.identity), ProcessEnd::Killed),
                    None => (ExitWatch::Polled.has_exited(&self.identity), ProcessEnd::Unseen),
                };
                return has_ended.then_some(ProcessExit { cause, just_now: self.absent.is_none() });
            }
            let listed = poll.listings.contains_key(&self.identity.pid);
            if self.absent.is_some() {
                let left = !self.has_segment() && poll.can_resolve && !listed;
                let gone = left || ExitWatch::Polled.has_exited(&self.identity);
                return gone.then_some(ProcessExit { cause: ProcessEnd::Unseen, just_now: false });
            }
            return (!listed).then_some(ProcessExit { cause: ProcessEnd::LeftDevices, just_now: true });
        };
        let killed = Some(ProcessExit { cause: ProcessEnd::Killed, just_now: poll.watching });
        if !matches!(watch, ExitWatch::Pidfd(_)) && watch.has_exited(&self.identity) {
            return killed;
        }
        if !segment.has_lost_lock() {
            return None;
        }
        // An exit frees the lock too, a little before the pidfd fires.
        if Stat::of(self.identity.pid).is_some_and(|stat| stat.dying) || watch.has_exited(&self.identity) {
            // The pidfds tell the order of deaths, so they get one poll's time.
            let has_pidfd = self.was_watched && matches!(watch, ExitWatch::Pidfd(_));
            return killed.filter(|_| !has_pidfd || poll.last || self.was_dying.replace(true));
        }
        Some(ProcessExit { cause: ProcessEnd::Replaced, just_now: false })
    }
}
