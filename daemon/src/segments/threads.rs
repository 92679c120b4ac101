//! Tells what a segment's threads are doing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gputally_abi::clock::Ticks;
use gputally_abi::read::SlotHead;
use gputally_model::Nanos;
use gputally_model::report::ThreadActivity;

use super::mapping::Segment;
use crate::os::Scale;

/// Several times the calls that any runtime has.
const MAX_NAMES: usize = 2048;

/// The names of the calls that a process has been seen in, by their places in its segment.
#[derive(Default)]
pub(super) struct CallNames(BTreeMap<usize, Arc<str>>);

impl CallNames {
    /// No age is longer than the process's `life` so far.
    pub fn activity(
        &mut self,
        segment: &Segment,
        scale: &Scale,
        life: [Nanos; 2],
        slot: &SlotHead,
    ) -> ThreadActivity {
        let [first_call, now] = life;
        let age = |ticks: Ticks| now.since(scale.point(ticks).max(first_call));
        ThreadActivity {
            thread: slot.thread,
            state: slot.current.and_then(|(activity, _)| activity.state()),
            state_age: slot.current.map_or(Duration::ZERO, |(_, since)| age(since)),
            progress_age: (slot.progress.0 != 0).then(|| age(slot.progress)),
            call: slot.current.and_then(|(activity, _)| self.name(segment, activity.name())),
        }
    }

    fn name(&mut self, segment: &Segment, word: usize) -> Option<Arc<str>> {
        if word == 0 {
            return None;
        }
        if let Some(name) = self.0.get(&word) {
            return Some(Arc::clone(name));
        }
        let name = segment.name(word)?;
        if self.0.len() == MAX_NAMES {
            self.0.clear();
        }
        Some(Arc::clone(self.0.entry(word).or_insert(name.into())))
    }
}
