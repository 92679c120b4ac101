//! The fallback for a process whose runtime reported nothing: its `*_VISIBLE_DEVICES` environment variables.

use std::sync::Arc;

use gputally_abi::codes::Runtime;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, Vendor};
use itertools::Itertools;

use super::inventory::{Gpu, Inventory};
use super::names::{named, starts_with};
use super::readings::ReadingStatus;
use crate::os::Environment;

/// Environment variables of launchers that may hide GPUs, so that a job's indexes start at its own first GPU.
const LAUNCHER_VARIABLES: [&str; 5] =
    ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "NVIDIA_VISIBLE_DEVICES"];

/// The devices that a runtime would show to a process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VisibleDevices {
    /// By local ordinal, from 0.
    pub devices: Vec<Arc<DeviceIdentity>>,
    /// Why any further ordinals are unknown. `None` if there are no more.
    pub unknown_reason: Option<&'static str>,
}

impl Inventory {
    /// Works out the ordinals of `Runtime::Cuda` or `Runtime::Hip` from the bytes of `/proc/PID/environ`. `pid` is in
    /// the host's namespace. Makes no guess where an environment variable is ambiguous.
    pub fn visible(&self, runtime: Runtime, pid: u32, environ: &[u8]) -> VisibleDevices {
        let environment = Environment(environ);
        let vendor = match runtime {
            Runtime::Cuda => Vendor::Nvidia,
            Runtime::Hip => Vendor::Amd,
            _ => return VisibleDevices::default(),
        };
        let all: Vec<_> = self.gpus.iter().filter(|gpu| gpu.vendor == vendor).collect();
        if all.is_empty() {
            return VisibleDevices::default();
        }
        let mut whole: Vec<_> = all.iter().copied().filter(|gpu| gpu.index.is_some()).collect();
        whole.sort_by_key(|gpu| gpu.index);
        let every = (0..whole.len()).map(Selector::Index).collect();
        let (mask, unknown_order) = if vendor == Vendor::Nvidia {
            whole.sort_by_key(|gpu| gpu.pci);
            let mask =
                environment.get("CUDA_VISIBLE_DEVICES").map(|list| parse_cuda(list, self, whole.len()));
            let alike = whole.iter().map(|gpu| &gpu.name).all_equal();
            let ordered = alike || environment.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID");
            let unknown_order =
                "CUDA orders unlike GPUs by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs";
            (mask.unwrap_or((every, None)), (!ordered).then_some(unknown_order))
        } else {
            let mask = environment
                .get("ROCR_VISIBLE_DEVICES")
                .map_or((every, None), |list| parse_rocr(list, &whole));
            let upper = environment.get("HIP_VISIBLE_DEVICES").or(environment.get("CUDA_VISIBLE_DEVICES"));
            (if let Some(list) = upper { parse_hip(list, mask, &whole) } else { mask }, None)
        };

        let used: Vec<_> = whole.iter().copied().filter(|gpu| computes_on(gpu, pid)).collect();
        let renumbered = if vendor == Vendor::Nvidia && all.iter().any(|gpu| gpu.parent.is_some()) {
            Some("an index is ambiguous on a node with MIG instances; use UUIDs")
        } else if whole.iter().any(|gpu| gpu.readings.utilization.status == ReadingStatus::Lost) {
            Some("an index is ambiguous since a GPU was lost; use UUIDs")
        } else if whole.iter().any(|gpu| gpu.index >= u32::try_from(whole.len()).ok()) {
            Some("an index is ambiguous, as the driver counts devices that are not listed; use UUIDs")
        } else {
            None
        };
        let confined =
            LAUNCHER_VARIABLES.iter().any(|name| environment.get(name).is_some_and(|value| value != "all"));
        let order = GpuOrder { whole, used, unknown_order, renumbered, confined };
        let ((selectors, unknown_reason), mut devices) = (mask, Vec::new());
        for &selector in &selectors {
            match order.resolve(selector, &selectors) {
                Ok(found) => devices.push(Arc::new(found)),
                Err(reason) => return VisibleDevices { devices, unknown_reason: Some(reason) },
            }
        }
        VisibleDevices { devices, unknown_reason }
    }
}

fn computes_on(gpu: &Gpu, pid: u32) -> bool {
    gpu.processes.fresh().is_some_and(|all| all.iter().any(|found| found.pid == pid && !found.graphics_only))
}

/// One entry of a `*_VISIBLE_DEVICES` list.
#[derive(Clone, Copy, PartialEq)]
enum Selector<'a> {
    /// An index among the GPUs that the process may open.
    Index(usize),
    /// A GPU named by its UUID.
    Uuid(&'a Gpu),
}

/// The entries that a runtime accepts, and why any after them are unknown.
type Mask<'a> = (Vec<Selector<'a>>, Option<&'static str>);

const UNKNOWN_UUID: &str = "a UUID in *_VISIBLE_DEVICES does not name exactly one known device";

fn only_match<'a>(gpus: &[&'a Gpu], prefix: &str) -> Option<&'a Gpu> {
    let matches = |gpu: &&Gpu| gpu.uuid.as_deref().is_some_and(|uuid| starts_with(uuid, prefix));
    gpus.iter().copied().filter(matches).exactly_one().ok()
}

/// CUDA's rules: the first entry sets the form, an invalid entry ends the list, and a duplicate empties it.
fn parse_cuda<'a>(list: &str, inventory: &'a Inventory, count: usize) -> Mask<'a> {
    let is_uuid = |entry: &str| entry.starts_with("GPU-") || entry.starts_with("MIG-");
    let by_uuid = is_uuid(list.trim_start());
    let mut selectors = Vec::new();
    for entry in list.split(',').map(str::trim).take_while(|entry| is_uuid(entry) == by_uuid) {
        let selector = if by_uuid {
            let [gpu @ Gpu { vendor: Vendor::Nvidia, .. }] = named(inventory, entry)[..] else {
                return (selectors, Some(UNKNOWN_UUID));
            };
            Selector::Uuid(gpu)
        } else {
            let digits = entry.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
            let Some(index) = digits.parse().ok().filter(|&index| index < count) else { break };
            Selector::Index(index)
        };
        if selectors.contains(&selector) {
            return (Vec::new(), None);
        }
        selectors.push(selector);
    }
    (selectors, None)
}

/// ROCR's rules: forms may be mixed, numbers are as in C, and an invalid entry or a duplicate ends the list.
fn parse_rocr<'a>(list: &str, gpus: &[&'a Gpu]) -> Mask<'a> {
    let mut selectors = Vec::new();
    for entry in list.split(',').take(gpus.len()).map(|entry| entry.trim().to_ascii_lowercase()) {
        let selector = if entry.starts_with("gpu-") {
            let Some(gpu) = only_match(gpus, &entry).filter(|_| entry != "gpu-") else {
                return (selectors, Some(UNKNOWN_UUID));
            };
            Selector::Uuid(gpu)
        } else {
            let number = match entry.strip_prefix("0x") {
                Some(digits) => usize::from_str_radix(digits, 16),
                None => usize::from_str_radix(&entry, if entry.starts_with('0') { 8 } else { 10 }),
            };
            let Some(index) = number.ok().filter(|&index| index < gpus.len()) else { break };
            Selector::Index(index)
        };
        if selectors.iter().any(|earlier: &Selector| earlier.among(gpus).id == selector.among(gpus).id) {
            break;
        }
        selectors.push(selector);
    }
    (selectors, None)
}

/// HIP selects among the GPUs that ROCR's list leaves. Numbers are plain decimals, and a duplicate is skipped.
fn parse_hip<'a>(list: &str, (lower, unknown_reason): Mask<'a>, gpus: &[&'a Gpu]) -> Mask<'a> {
    let mut selectors = Vec::new();
    for entry in list.split(',') {
        let selector = if entry.starts_with("GPU-") {
            let mut left = lower.iter().map(|selector| selector.among(gpus));
            left.find(|gpu| gpu.uuid.as_deref().is_some_and(|uuid| uuid.starts_with(entry)))
                .map(Selector::Uuid)
        } else {
            let index = entry.parse::<usize>().ok().filter(|index| index.to_string() == entry);
            index.and_then(|index| lower.get(index).copied())
        };
        let Some(selector) = selector else {
            return (selectors, unknown_reason);
        };
        if !selectors.iter().any(|earlier: &Selector| earlier.among(gpus).id == selector.among(gpus).id) {
            selectors.push(selector);
        }
    }
    (selectors, None)
}

impl<'a> Selector<'a> {
    /// The GPU, for a process that may open all of `gpus`.
    fn among(self, gpus: &[&'a Gpu]) -> &'a Gpu {
        match self {
            Self::Index(index) => gpus[index],
            Self::Uuid(gpu) => gpu,
        }
    }
}

/// What is known of how a process counts GPUs.
struct GpuOrder<'a> {
    /// The node's GPUs, in the runtime's order as far as it is known.
    whole: Vec<&'a Gpu>,
    /// Those of them on which the driver lists the process.
    used: Vec<&'a Gpu>,
    /// Why the runtime's order is unknown.
    unknown_order: Option<&'static str>,
    /// Why the runtime may count other devices than `whole`.
    renumbered: Option<&'static str>,
    /// Whether a launcher may have hidden some GPUs.
    confined: bool,
}

impl GpuOrder<'_> {
    fn resolve(&self, selector: Selector, selectors: &[Selector]) -> Result<DeviceIdentity, &'static str> {
        let index = match selector {
            Selector::Uuid(gpu) => return Ok(gpu.identity(IdentityEvidence::VisibleUuid)),
            Selector::Index(index) => index,
        };
        if let ([_], [gpu], None) = (selectors, &self.used[..], self.renumbered) {
            return Ok(gpu.identity(IdentityEvidence::DriverProcess));
        }
        if let Some(unknown_reason) = self.renumbered.or(self.unknown_order) {
            return Err(unknown_reason);
        }
        // Hiding GPUs keeps their order, so a process seen on as many GPUs as it picks has just those.
        if self.used.len() == selectors.len()
            && selectors.iter().all(|selector| matches!(selector, Selector::Index(_)))
        {
            let before =
                selectors.iter().filter(|other| matches!(other, Selector::Index(other) if *other < index));
            return Ok(self.used[before.count()].identity(IdentityEvidence::DriverProcess));
        }
        if self.confined && self.whole.len() > 1 {
            return Err(
                "a scheduler or container may have renumbered the GPUs, and the driver does not show how",
            );
        }
        let is_named = |gpu: &&Gpu| selectors.iter().any(|selector| selector.among(&self.whole).id == gpu.id);
        if !self.used.iter().all(is_named) {
            return Err("the driver lists the process on a GPU that its environment variables do not name");
        }
        let gpu = self.whole[index];
        let seen = self.used.iter().any(|used| used.id == gpu.id);
        Ok(gpu.identity(if seen { IdentityEvidence::DriverProcess } else { IdentityEvidence::VisibleIndex }))
    }
}
