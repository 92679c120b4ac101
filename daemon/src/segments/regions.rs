//! Reads one entry of a segment's region table.

use std::time::Duration;

use gputally_abi::clock::Ticks;
use gputally_abi::lanes::{FAMILIES, Family, LaneSums, LaneTotals};
use gputally_abi::layout::SLOTS;
use gputally_abi::region::RegionCopy;
use gputally_model::{Additive, ExcludedLanes, Lanes, Nanos, RegionTime, ThreadTotals};
use serde::{Deserialize, Serialize};

use super::states::smooth_jitter;
use crate::os::Scale;

/// What holds for all of a process's regions at one reading.
pub(crate) struct HostState {
    pub scale: Scale,
    /// The time up to which the process is known to have lived, and its totals then.
    pub until: Nanos,
    pub ticks: Ticks,
    pub lanes: LaneTotals,
    /// The process's age, which no time in a region can exceed.
    pub age: Duration,
    pub is_rank: bool,
    pub misses_gpu_calls: bool,
    /// The job was suspended for all the time since the last reading.
    pub was_suspended: bool,
}

/// What is kept between readings, so that no total falls.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RegionCursor {
    #[serde(skip)]
    most: LaneSums,
    /// The end of the last visit, which is converted once, since the scale drifts.
    #[serde(skip)]
    left: (Ticks, Nanos),
    #[serde(rename = "stay")]
    pub time: RegionTime,
    /// The last moment at which the process was in the region.
    pub last_inside: Nanos,
    /// When the open visit began, in ticks.
    #[serde(skip)]
    pub opened: Option<u64>,
    #[serde(default)]
    suspended: ExcludedLanes,
}

impl RegionCursor {
    /// Whether a new cursor would read other figures, or could not leave out a suspension that begins now.
    pub fn is_needed(&self) -> bool {
        self.time.open || !self.suspended.is_empty()
    }

    /// `was_suspended` says that the job was so for all the time since the last reading.
    pub fn read(&mut self, copy: &RegionCopy, host: &HostState, was_suspended: bool) {
        let sums = self.most.combine(&copy.sums_at(host.ticks, &host.lanes), u64::max);
        let time = |ticks| Duration::from_nanos(host.scale.nanos(ticks));
        let totals = |ticks: [u64; FAMILIES]| {
            let of = |family: Family| time(ticks[family as usize]);
            ThreadTotals {
                mpi: of(Family::Mpi).plus(of(Family::MpiSetup)),
                gpu_runtime: of(Family::GpuRuntime),
                serial_idle: of(Family::SerialIdle),
                barrier: of(Family::Barrier),
                scheduling: of(Family::Scheduling),
                ..ThreadTotals::default()
            }
        };
        let elapsed = time(sums.elapsed).min(host.age).max(self.time.elapsed());
        let LaneSums { mpi_calls, gpu_runtime_calls, .. } = sums;
        let main = ThreadTotals { mpi_calls, gpu_runtime_calls, ..totals(sums.main) };
        let workers = u32::try_from(sums.worker_count.min(SLOTS as u64)).unwrap_or(0);
        let mut lanes = Lanes::fold(elapsed, &[main]);
        lanes.add_workers(workers, time(sums.worker_lanes), &totals(sums.workers));
        lanes.set_any_in_mpi(time(sums.any_in_mpi));
        lanes = self.suspended.apply(lanes, was_suspended.then_some(self.time.lanes));
        smooth_jitter(&mut lanes.host, &self.time.lanes.host);
        if host.misses_gpu_calls {
            lanes.host.uncertain = lanes.host.useful;
        }
        let open = copy.open.is_some();
        self.opened = copy.open.as_ref().map(|(since, _)| since.0);
        if copy.left != self.left.0 {
            self.left = (copy.left, host.scale.point(copy.left));
        }
        let left = if open { host.until } else { self.left.1.min(host.until) };
        self.last_inside = self.last_inside.max(left);
        self.time =
            RegionTime { entries: self.time.entries.max(copy.entries), open, lanes, rank: host.is_rank };
        self.most = sums;
    }
}

/// A region's name as text. No two names give the same text, and most give themselves.
pub(crate) fn region_name(bytes: &[u8]) -> String {
    let mut name = String::new();
    let double_backslashes = |name: &mut String| {
        let run = name.len() - name.trim_end_matches('\\').len();
        name.push_str(&"\\".repeat(run));
    };
    for chunk in bytes.utf8_chunks() {
        for (index, letter) in chunk.valid().char_indices() {
            if let [b'x', b'8' | b'9' | b'a'..=b'f', b'0'..=b'9' | b'a'..=b'f', ..] =
                chunk.valid().as_bytes()[index..]
            {
                double_backslashes(&mut name);
            }
            name.push(letter);
        }
        for byte in chunk.invalid() {
            double_backslashes(&mut name);
            name.extend(byte.escape_ascii().map(char::from));
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::region_name;

    #[test]
    fn names_stay_apart() {
        let names: [&[u8]; 6] = [b"\xff", b"\xfe", br"\xff", b"\\\xff", br"\\xff", "é\\n\\x1b\n".as_bytes()];
        let texts = [r"\xff", r"\xfe", r"\\xff", r"\\\xff", r"\\\\xff", "é\\n\\x1b\n"];
        assert_eq!(names.map(region_name), texts);
    }
}
