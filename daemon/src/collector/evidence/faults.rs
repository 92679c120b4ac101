//! Whether a hardware fault is what has stopped a job.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gputally_model::DeviceId;
use gputally_model::verdict::has_had_xid;
use serde::{Deserialize, Serialize};

use super::devices::used;
use super::input::{Subject, Tick};
use super::progress::Progress;
use crate::devices::{XidCause, explain_xid};

/// Hosts run ahead of their devices, so a job's last progress can come this long after the fault that stops it.
const RUN_AHEAD: Duration = Duration::from_secs(30);

/// The time and XID of each device's latest hardware fault. A restarted daemon gets none from before.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Faults(BTreeMap<DeviceId, (SystemTime, u32)>);

impl Faults {
    /// Takes note of new faults, and describes one after which its device has finished nothing for the job.
    pub fn update(&mut self, job: &Subject, progress: &Progress, tick: &Tick) -> Option<String> {
        let clock = tick.poll.clock;
        let mut finished = BTreeMap::new();
        for (process, view) in job.members() {
            let slots = progress.slots(process.number()).iter().filter(|slot| slot.launches > 0);
            let waited = slots.map(|slot| clock.wall(slot.waited_at)).fold(job.view.started, SystemTime::max);
            for (id, _) in used(view) {
                let latest = finished.entry(id).or_insert(waited);
                *latest = waited.max(*latest);
            }
        }
        for &id in finished.keys() {
            let xids = tick.poll.inventory.gpu(id).into_iter().flat_map(|gpu| &gpu.xids);
            let faults = xids.filter(|(code, _)| explain_xid(**code).1 == XidCause::Hardware);
            self.0.extend(faults.map(|(&code, seen)| (seen.latest, code)).max().map(|it| (id.clone(), it)));
        }
        finished.into_iter().find_map(|(id, finished)| {
            let &(at, code) = self.0.get(id)?;
            (at > finished && at + RUN_AHEAD >= clock.wall(progress.latest)).then(|| has_had_xid(id, code))
        })
    }
}
