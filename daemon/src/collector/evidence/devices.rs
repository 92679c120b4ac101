//! What the drivers and the shim say of one process's devices.

use std::time::Duration;

use gputally_abi::codes::Runtime;
use gputally_model::verdict::{Activity, PowerDraw, ProcessState, Spin};
use gputally_model::{DeviceId, report};

use super::gpus;
use super::input::Tick;
use crate::collector::process::Process;

/// Work whose intervals are later than this is in flight. Less is the lag of their delivery.
const LAG: Duration = Duration::from_secs(1);

/// The devices that a process uses, each with whether its work there is traced.
pub(super) fn used(view: &report::Process) -> impl Iterator<Item = (&DeviceId, bool)> {
    let adapters_work = !has_stopped(view, |runtime| runtime.traits().drives_gpu);
    let used = view.devices.iter().filter(|device| device.used);
    used.map(move |device| (&device.device.id, adapters_work && device.counts.is_some()))
}

pub(super) fn has_stopped(view: &report::Process, which: fn(Runtime) -> bool) -> bool {
    view.runtimes.iter().any(|adapter| adapter.status.has_stopped() && which(adapter.runtime))
}

/// Whether the shim sees the calls by which the process gives its devices work.
pub(super) fn sees_gpu_calls(view: &report::Process) -> bool {
    let drives_gpu = |runtime: Runtime| runtime.traits().drives_gpu;
    view.runtimes.iter().any(|adapter| drives_gpu(adapter.runtime)) && !has_stopped(view, drives_gpu)
}

#[derive(Default)]
pub(super) struct Devices {
    pub has_work_in_flight: bool,
    /// One of the devices is busy, or has work in flight, though perhaps for another process.
    pub is_busy: bool,
    /// The readings of the one that is busy and draws the most.
    pub draw: Option<PowerDraw>,
    /// Why one of them could be at work unseen, as the end of a sentence about the process.
    doubt: Option<String>,
    /// For each that is not idle, whether it spins.
    spins: Vec<Spin>,
    /// For each of those, whether its memory is known to rest.
    resting: Vec<bool>,
}

impl Devices {
    pub fn of(process: &Process, view: &report::Process, tick: &Tick) -> Self {
        let (mut all, inventory) = (Self::default(), tick.poll.inventory);
        for (id, is_traced) in used(view) {
            let utilization = gpus::utilization(inventory, id);
            // A command that has ended can go unreported until the process's next call.
            if utilization.as_ref().is_ok_and(|&busy| busy < tick.settings.idle_below) {
                continue;
            }
            all.draw = PowerDraw::highest(all.draw.into_iter().chain(gpus::draw(inventory, id)));
            all.spins.push(gpus::spin(inventory, id, tick.settings));
            all.resting.push(gpus::is_memory_at_rest(inventory, id) == Some(true));
            all.is_busy |= utilization.is_ok();
            match utilization {
                _ if is_traced => {
                    all.has_work_in_flight |=
                        process.complete_until(id).is_some_and(|it| tick.now.since(it) > LAG);
                }
                Err(why) => all.doubt = Some(format!("may have work on a device, since {why}")),
                Ok(_) if gpus::has_only(inventory, id, |pid| pid == view.pid) => {
                    all.has_work_in_flight = true
                }
                Ok(_) => {
                    all.doubt = Some(format!("may have work on {id}, which is busy and has other users"))
                }
            }
        }
        all.is_busy |= all.has_work_in_flight;
        all
    }

    /// Adds what the devices show to the state that a process's threads are in.
    pub fn refine(self, state: ProcessState, tick: &Tick) -> ProcessState {
        let has_high_power = self.draw.is_some_and(|it| it.share() >= tick.settings.high_power);
        match state {
            ProcessState::OnDevice if has_high_power => ProcessState::Working(Activity::Kernel),
            // A small GPU draws much of its limit when it only spins.
            ProcessState::InNccl(_) if has_high_power && self.resting.contains(&false) => {
                ProcessState::Working(Activity::Kernel)
            }
            ProcessState::InNccl(_) if self.spins.is_empty() => ProcessState::InNccl(Spin::DoesNotSpin),
            ProcessState::InNccl(_) => {
                let found = [Spin::DoesNotSpin, Spin::Unknown].into_iter().find(|it| self.spins.contains(it));
                ProcessState::InNccl(found.unwrap_or(Spin::Spins))
            }
            ProcessState::Still { .. } => self.doubt.map_or(state, ProcessState::Unknown),
            other => other,
        }
    }
}
