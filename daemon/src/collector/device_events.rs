//! Raises events for changes of devices' health and for XIDs, tied to the jobs that used or held the device.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::DeviceId;
use gputally_model::report::{Event, EventKind, HealthState, Job, Process};

use super::context::PollContext;
use crate::devices::{Gpu, HardwareFaults, Health, XidCause, XidRecord, explain_xid};

/// A fault often ends a process before the daemon hears of the fault.
const JUST_ENDED: Duration = Duration::from_secs(2);

/// Any program can cause XIDs at will, and must not push other events out of the history. So one code
/// on one device raises this many events in each `QUOTA_PERIOD`. The counts miss none.
const QUOTA: u32 = 10;
const QUOTA_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct DeviceEvents {
    /// The health that each device's last event reported.
    reported: HashMap<DeviceId, Health>,
    /// The same from an earlier daemon, until this one has read the device.
    inherited: HashMap<DeviceId, Health>,
    /// The sequence number of the last XID.
    last_xid: u64,
    /// When each code's period began, and its XIDs since.
    spent: HashMap<(DeviceId, u32), (SystemTime, u32)>,
}

impl DeviceEvents {
    /// Goes on from an earlier daemon's events. Also gives the damage that XIDs have shown since the boot,
    /// which no reading would show again.
    pub fn resume(events: &[Event]) -> (Self, HardwareFaults) {
        let boot = SystemTime::UNIX_EPOCH + Duration::from_secs(procfs::boot_time_secs().unwrap_or(0));
        let (mut inherited, mut damage) = (HashMap::new(), HardwareFaults::new());
        for Event { device, kind, time, .. } in events {
            let (Some(device), EventKind::DeviceHealth { state, reason, .. }) = (device, kind) else {
                continue;
            };
            let health = Health { state: *state, reason: reason.clone() };
            if *time > boot
                && [HealthState::Healthy, HealthState::Degraded, HealthState::Released].contains(state)
            {
                damage.remove(device);
                damage.extend(health.damage().map(|xid| (device.clone(), xid.to_owned())));
            }
            inherited.insert(device.clone(), health);
        }
        (Self { inherited, ..Self::default() }, damage)
    }

    pub fn raise(&mut self, poll: &PollContext, jobs: &[Arc<Job>]) {
        let PollContext { inventory, clock, .. } = poll;
        let now = clock.wall(clock.now());
        let raise = |device: &DeviceId, pids: &[u32], kind, message| {
            let is_hit = |id: &DeviceId| {
                id == device || inventory.gpu(id).is_some_and(|gpu| gpu.parent.as_ref() == Some(device))
            };
            let was_there = |process: &Arc<Process>| {
                let recent = process.ended.is_none_or(|(end, _)| age(end, now) <= JUST_ENDED);
                (recent || pids.contains(&process.pid))
                    && process.devices.iter().any(|entry| entry.used && is_hit(&entry.device.id))
            };
            let holds = |job: &Job| {
                job.ended.is_none() && job.devices.iter().any(|it| it.allocated && is_hit(&it.device.id))
            };
            let jobs = jobs.iter().filter(|job| holds(job) || job.processes.iter().any(was_there));
            let jobs = jobs.map(|job| (job.id.clone(), job.uid)).collect();
            poll.events.raise(Event { jobs, ..Event::of_device(device, kind, message) });
        };

        self.spent.retain(|_, (began, _)| age(*began, now) < QUOTA_PERIOD);
        let last_xid = self.last_xid;
        for xid in inventory.xids.iter().filter(|xid| xid.sequence > last_xid) {
            let &XidRecord { sequence, ref device, code, count, .. } = xid;
            self.last_xid = sequence;
            let (_, spent) = self.spent.entry((device.clone(), code)).or_insert((now, 0));
            *spent = spent.saturating_add(1);
            if *spent <= QUOTA {
                raise(device, &xid.pids, EventKind::Xid { code, count }, xid_message(xid));
            }
        }

        self.reported.retain(|id, _| inventory.gpu(id).is_some());
        for gpu in inventory.gpus.iter().filter(|gpu| !gpu.health.is_unread()) {
            let Health { state, reason } = &gpu.health;
            let before = self.reported.insert(gpu.id.clone(), gpu.health.clone());
            let before = before.or_else(|| self.inherited.remove(&gpu.id));
            let has_changed = before.as_ref().map_or(*state != HealthState::Healthy, |before| {
                before.state != *state || *state == HealthState::Degraded && before.reason != *reason
            });
            if has_changed {
                let previous = before.map(|before| before.state);
                let kind = EventKind::DeviceHealth { state: *state, reason: reason.clone(), previous };
                raise(&gpu.id, &[], kind, health_message(gpu));
            }
        }
    }
}

/// The distance between two times, either of which may be the later, since the clock can be set back.
fn age(then: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(then).unwrap_or_else(|early| early.duration())
}

fn xid_message(XidRecord { code, count, .. }: &XidRecord) -> String {
    let (meaning, blame) = explain_xid(*code);
    let blame = match blame {
        XidCause::Application => " It points at a program, and not at the device.",
        XidCause::Hardware => " It points at the device.",
        XidCause::Unclear => "",
    };
    let times = if *count > 1 { format!(" The device has had it {count} times.") } else { String::new() };
    format!("XID {code}: {meaning}.{blame}{times}")
}

fn health_message(gpu: &Gpu) -> String {
    let state = match gpu.health.state {
        HealthState::Healthy => return "The device is healthy.".to_owned(),
        HealthState::Lost if gpu.is_former_partition() => "The partition is gone",
        HealthState::Degraded => "The device is degraded",
        HealthState::Unresponsive => "The device is unresponsive",
        HealthState::Lost => "The device is lost",
        HealthState::Released => "The device is not watched",
        HealthState::Unknown => "The device's health is unknown",
    };
    format!("{state}: {}.", gpu.health.reason)
}
