//! The check of the GPU drivers. A daemon's pollers read them, so one that hangs costs only the wait.

use std::path::Path;

use anyhow::Result;
use gputally_model::report::Vendor;
use gputally_proto::v1::{self as pb, BackendState, HealthState};

use super::finding::Finding;
use super::witness::Witness;
use crate::view::text::{counted, words};

const HUNG: &str = "look for the driver's errors in `dmesg`, then reset the card or reboot";
/// The PCI classes of display controllers and of accelerators.
const GPU_CLASSES: [u64; 2] = [0x03, 0x12];

/// Whether it is safe and useful to start CUDA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nvidia {
    Absent,
    Usable,
    /// It fails, or an operator wants it left alone.
    Unusable,
}

pub fn check(witness: &Witness, sysfs: &Path) -> (Finding, Nvidia) {
    let (backends, cards) = match settled(witness) {
        Ok(found) => found,
        Err(error) => return (Finding::from_error("cannot ask for the devices", &error), Nvidia::Unusable),
    };
    let mut parts = vec![Finding::skipped("there is no NVIDIA or AMD GPU")];
    for backend in &backends {
        let own = cards.iter().filter(|card| card.vendor() == backend.vendor());
        parts.extend(judge(backend, own.clone().count(), witness, sysfs));
        parts.extend(own.filter_map(unwell));
    }
    let nvidia = match backends.iter().find(|it| it.vendor() == pb::Vendor::Nvidia).map(pb::Backend::state) {
        Some(BackendState::Absent) => Nvidia::Absent,
        Some(BackendState::Active) => Nvidia::Usable,
        _ => Nvidia::Unusable,
    };
    (Finding::of_all(parts), nvidia)
}

fn health(device: &pb::Device) -> HealthState {
    device.health.as_ref().map_or(HealthState::Unknown, pb::DeviceHealth::state)
}

/// The back ends once they have started, or as they are when the time is up, and the whole cards.
fn settled(witness: &Witness) -> Result<(Vec<pb::Backend>, Vec<pb::Device>)> {
    let mut backends = Vec::new();
    witness.wait_for(|| {
        backends = witness.node()?.backends;
        let is_starting =
            backends.is_empty() || backends.iter().any(|it| it.state() == BackendState::Starting);
        Ok((!is_starting).then_some(()))
    })?;
    let mut cards = witness.devices()?;
    cards.retain(|device| device.parent_id.is_none() && health(device) != HealthState::Unknown);
    Ok((backends, cards))
}

fn judge(backend: &pb::Backend, cards: usize, witness: &Witness, sysfs: &Path) -> Option<Finding> {
    let (vendor, cure) = match backend.vendor() {
        pb::Vendor::Amd => (Vendor::Amd, "load amdgpu, and see whether `rocm-smi` works"),
        _ => (
            Vendor::Nvidia,
            "see whether `nvidia-smi` works. After an upgrade, reload the kernel module or reboot. \
             If libnvidia-ml.so.1 is not on the loader's path, set devices.nvml_library",
        ),
    };
    let (reason, reader) = (&backend.reason, witness.name());
    let version = backend.driver_version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
    Some(match backend.state() {
        BackendState::Active if cards == 0 => {
            let cure =
                "let the daemon open the device files, which a container or a device cgroup can forbid";
            Finding::warning(format!("{vendor}{version} shows {reader} no card"), cure)
        }
        BackendState::Active => Finding::ok(format!(
            "{vendor}{version} shows {reader} {}",
            counted(cards as u64, "card", "cards")
        )),
        BackendState::Absent => {
            let address = card_on_bus(sysfs, vendor)?;
            Finding::warning(format!("the {vendor} card at {address} has no driver that can be read"), cure)
        }
        BackendState::Released => Finding::warning(
            format!("an operator has made the daemon let go of {vendor}'s driver"),
            "wait for the lease's end, or run `gputally release --end`",
        ),
        BackendState::Starting => {
            let timeout = humantime::format_duration(witness.timeout);
            let cure = format!("try a longer --timeout; if that does not help, {HUNG}");
            Finding::failed(format!("{vendor}'s driver gave no answer in {timeout}"), cure)
        }
        BackendState::Degraded => Finding::failed(format!("{vendor}: {reason}"), HUNG),
        BackendState::Failed | BackendState::Unspecified => {
            Finding::failed(format!("{vendor}: {reason}"), cure)
        }
    })
}

fn unwell(card: &pb::Device) -> Option<Finding> {
    let (state, reason) = (health(card), &card.health.as_ref()?.reason);
    let detail = format!("{} is {} ({reason})", card.id, words(state.as_str_name(), "HEALTH_STATE_"));
    match state {
        HealthState::Lost | HealthState::Unresponsive => Some(Finding::failed(detail, HUNG)),
        HealthState::Degraded => {
            Some(Finding::warning(detail, "see `gputally gpus --long`, and drain the card"))
        }
        _ => None,
    }
}

/// The address of one of the vendor's GPUs, whether or not a driver has it.
fn card_on_bus(sysfs: &Path, vendor: Vendor) -> Option<String> {
    let mut devices = std::fs::read_dir(sysfs.join("bus/pci/devices")).ok()?.flatten();
    let found = devices.find(|device| {
        let number = |name| {
            let text = std::fs::read_to_string(device.path().join(name)).ok()?;
            u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
        };
        number("vendor").and_then(Vendor::from_pci) == Some(vendor)
            && number("class").is_some_and(|class| GPU_CLASSES.contains(&(class >> 16)))
    });
    Some(found?.file_name().to_string_lossy().into_owned())
}
