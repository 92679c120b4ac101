//! A thread's part in [the time for which any thread is in a runtime](gputally_abi::overlap).

use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::layout::Activity;
use gputally_abi::overlap::Group;

use super::Thread;
use crate::process::Process;

impl Thread {
    /// Counts the beginning of an outermost call on a thread other than the first.
    #[inline(never)]
    pub(super) fn enter_groups(&self, activity: Activity) {
        let (Some(process), Some(state)) = (Process::existing(), activity.state()) else { return };
        let mut entered = 0;
        for group in Group::ALL.into_iter().filter(|group| group.has(state, self.is_worker.load(Relaxed))) {
            process.segment.enter_group(group, || self.clock().ticks());
            entered |= 1 << group as u8;
        }
        self.groups.store(entered, Relaxed);
    }

    #[inline(never)]
    pub(super) fn leave_groups(&self) {
        let (Some(process), entered) = (Process::existing(), self.groups.swap(0, Relaxed)) else { return };
        for group in Group::ALL.into_iter().filter(|&group| entered & 1 << group as u8 != 0) {
            process.segment.leave_group(group, || self.clock().ticks());
        }
    }
}
