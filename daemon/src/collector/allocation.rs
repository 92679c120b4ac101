//! Which devices a job holds, and what becomes of those that it leaves unused.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::{Allocation, AllocationEvidence, IdentityEvidence};
use gputally_model::{DeviceId, DeviceIndex, DeviceTime, Interval, Nanos, Sums, Work};
use serde::{Deserialize, Serialize};

use super::context::PollContext;
use super::usage::{Usage, utilization};
use crate::devices::Gpu;
use crate::jobs::{
    GpuList, JobKey, JobStatus, ResolvedGpus, Variables, is_schedulers_job, permits_only_some,
    permitted_gpus, pod_gpus,
};
use crate::os::{Pid, Stat};

/// In a longer time between two polls, a process could have come and gone.
const MAX_POLL_GAP: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct AllocationTracker {
    /// The character devices that the job's cgroup allowed when it last allowed any.
    device_files: Vec<(u32, u32)>,
    /// The kubelet's IDs of the pod's GPUs when it last had any.
    #[serde(default)]
    pod_gpus: Vec<String>,
    /// The devices in the `/dev` of the job's containers, and whether root made those containers.
    #[serde(default)]
    container_files: (Vec<(u32, u32)>, bool),
    /// All GPUs that the environments of the job's processes have named.
    #[serde(rename = "variables")]
    environment: GpuList,
    #[serde(default, rename = "variables_seen")]
    variables: Variables,
    /// Root made the job's cgroup, so its variables are taken to be a scheduler's.
    #[serde(default)]
    is_made_by_root: bool,
    allocation: Option<Allocation>,
    /// The number of used devices that `allocation` was computed with. `None` if it must be computed again.
    #[serde(skip)]
    computed_with: Option<usize>,
    #[serde(rename = "looked")]
    last_poll: Option<Nanos>,
    /// The time for which the job held its devices before any daemon knew of it.
    #[serde(default)]
    pub missed: Duration,
}

impl AllocationTracker {
    pub fn take(&mut self, key: &JobKey, status: &JobStatus, poll: &PollContext) {
        if let Some(pod) = poll.pod(key).filter(|pod| !pod.gpus.is_empty() && status.is_alive == Some(true)) {
            self.pod_gpus = pod.gpu_ids();
        }
        // The kubelet does not list an init container's GPUs. A monitor has every GPU's files, and holds none.
        let is_other_pod = key.name.starts_with("k8s:") && self.pod_gpus.is_empty();
        let files = Vec::from_iter(status.hints.device_files.iter().copied());
        if !files.is_empty() && (!is_other_pod || permits_only_some(poll.inventory, &files)) {
            self.container_files = (files, key.uid == 0);
        }
        let holds_none = is_other_pod && poll.pods.is_some_and(|pods| pods.are_gpus_known);
        if !status.device_files.is_empty() && !holds_none {
            self.device_files.clone_from(&status.device_files);
        }
        self.is_made_by_root = key.uid == 0 && is_schedulers_job(&key.name);
        self.environment.add(status.hints.gpus.clone());
        self.variables = self.variables.max(status.hints.variables);
        self.reconsider();
    }

    pub fn is_from_kubelet(&self) -> bool {
        !self.pod_gpus.is_empty()
    }

    pub fn reconsider(&mut self) {
        self.computed_with = None;
    }

    /// Whether the status of a job that is not in the table yet shows any GPU allocated to it.
    pub fn shows_any(key: &JobKey, status: &JobStatus, poll: &PollContext) -> bool {
        let mut tracker = Self::default();
        tracker.take(key, status, poll);
        tracker.resolve(&[], poll).1 != ResolvedGpus::default()
    }

    /// The strongest evidence but for a registration, and the GPUs that it shows.
    fn resolve<'a>(
        &self,
        used: &[DeviceId],
        poll: &PollContext<'a>,
    ) -> (AllocationEvidence, ResolvedGpus<'a>) {
        use AllocationEvidence::{DeviceCgroup, DeviceFiles, Kubelet};
        let of_files =
            |files| ResolvedGpus { gpus: permitted_gpus(poll.inventory, files), ..Default::default() };
        let mut all = vec![
            (Kubelet, pod_gpus(&self.pod_gpus, poll.inventory)),
            (DeviceCgroup, of_files(&self.device_files)),
            (DeviceFiles, of_files(&self.container_files.0)),
            (AllocationEvidence::Variables, self.by_variables(used, poll)),
        ];
        let named = all.iter().position(|(_, resolved)| !resolved.gpus.is_empty());
        all.swap_remove(named.unwrap_or(if self.pod_gpus.is_empty() { 3 } else { 0 }))
    }

    fn by_variables<'a>(&self, used: &[DeviceId], poll: &PollContext<'a>) -> ResolvedGpus<'a> {
        match self.variables == Variables::Overwritten && self.environment.is_empty() {
            true => ResolvedGpus::unreadable(poll.inventory),
            false => self.environment.resolve(poll.inventory, &poll.settings.jobs, used),
        }
    }

    /// Call this after reading the job's processes and before updating its ledger.
    pub fn update(
        &mut self,
        registered: Option<&GpuList>,
        is_held: bool,
        usage: &mut Usage,
        poll: &PollContext,
    ) {
        let used = usage.devices.iter().filter(|device| device.used).count();
        if poll.can_resolve && self.computed_with.replace(used) != Some(used) {
            self.recompute(registered, usage, poll);
        }
        let now = poll.clock.now();
        let since = Interval { start: self.last_poll.replace(now).unwrap_or(now), end: now };
        let devices = usage.devices.iter_mut().enumerate().filter(|(_, device)| device.allocated.is_some());
        for (index, device) in devices {
            let (index, gpu) = (DeviceIndex(index), poll.inventory.gpu(&device.device.id));
            usage.ledger.set_unused(index, !device.used);
            if !is_held || device.now.in_use {
                continue;
            }
            let gpu = gpu.filter(|_| since.length() <= MAX_POLL_GAP);
            if let Some(more) = gpu.and_then(|gpu| utilization(gpu, since.length())) {
                usage.ledger.sample(index, more);
            }
            if !device.used && !gpu.is_some_and(shows_its_users) {
                device.unwatched += since.length();
                usage.ledger.record(index, Work::Unknown, since);
            }
        }
    }

    fn recompute(&mut self, registered: Option<&GpuList>, usage: &mut Usage, poll: &PollContext) {
        let (inventory, settings) = (poll.inventory, &poll.settings.jobs);
        let used: Vec<_> = usage.devices.iter().filter(|it| it.used).map(|it| it.device.id.clone()).collect();
        let (evidence, resolved) = match registered {
            Some(list) => (AllocationEvidence::Registration, list.resolve(inventory, settings, &used)),
            None => self.resolve(&used, poll),
        };
        // A job can lie about the devices that it uses, so they play no part in `reserved`, which others rely on.
        let reserved = match (registered.map(|it| it.resolve(inventory, settings, &[])), evidence) {
            (Some(listed), _) => [listed.gpus, listed.candidates].concat(),
            (_, AllocationEvidence::Kubelet | AllocationEvidence::DeviceCgroup) => resolved.gpus.clone(),
            (_, AllocationEvidence::DeviceFiles) if self.container_files.1 => resolved.gpus.clone(),
            (_, AllocationEvidence::Variables) if self.is_made_by_root => {
                let listed = self.by_variables(&[], poll);
                [listed.gpus, listed.candidates].concat()
            }
            _ => Vec::new(),
        };
        let reserved = reserved.into_iter().map(|gpu| gpu.id.clone()).collect();
        // A driver that has not answered yet takes nothing away. Only a registration can say "none".
        if resolved == ResolvedGpus::default() && !registered.is_some_and(GpuList::is_empty) {
            // An intact environment without GPUs ends the doubt that an overwritten one raised.
            self.allocation.take_if(|it| {
                it.evidence == AllocationEvidence::Variables
                    && self.variables == Variables::Intact
                    && self.environment.is_empty()
            });
            return;
        }
        for device in &mut usage.devices {
            device.allocated.take_if(|earlier| *earlier > evidence && device.used);
        }
        for gpu in resolved.gpus {
            usage.hold(&Arc::new(gpu.identity(IdentityEvidence::Uuid)), evidence);
        }
        let unconfirmed =
            resolved.ambiguity.map(|(count, why)| (count.try_into().unwrap_or(u32::MAX), why.into()));
        self.allocation = Some(Allocation { evidence, held: Duration::ZERO, unconfirmed, reserved });
    }

    /// Adds the time for which the job has held its devices to its whole `sums`.
    pub fn view(&self, lifetime: Duration, usage: &Usage, sums: &mut Sums) -> Option<Allocation> {
        let allocation = Allocation { held: lifetime.max(sums.elapsed), ..self.allocation.clone()? };
        let holds_any = usage.devices.iter().any(|device| device.allocated.is_some());
        sums.held = (holds_any && allocation.unconfirmed.is_none()).then_some(allocation.held);
        // Where nothing was measured, the job's length is its lifetime.
        if sums.elapsed.is_zero() {
            for (device, sums) in usage.devices.iter().zip(&mut sums.devices).filter(|(it, _)| !it.used) {
                let incomplete = device.unwatched.saturating_add(self.missed).min(lifetime);
                sums.time = Some(DeviceTime { span: lifetime, incomplete, ..DeviceTime::default() });
            }
        }
        Some(allocation)
    }
}

/// Whether the driver lists the GPU's processes, by IDs that mean something to the daemon.
fn shows_its_users(gpu: &Gpu) -> bool {
    let mut users = gpu.processes.value.iter().flatten().filter(|process| process.computes());
    gpu.processes.fresh().is_some()
        && users.all(|process| Pid(process.pid).is_stuck() || Stat::of(Pid(process.pid)).is_some())
}
