//! The check of the GPU drivers. A daemon's pollers read them, so a driver that hangs only costs the timeout.

use std::path::Path;

use anyhow::Result;
use gputally_model::report::Vendor;
use gputally_proto::v1::{self as pb, BackendState, HealthState};

use super::daemon_link::DaemonLink;
use super::finding::Finding;
use crate::view::gpus;
use crate::view::text::counted;

const HANG_CURE: &str = "look for the driver's errors in `dmesg`, then reset the GPU or reboot";
/// The PCI classes of display controllers and of accelerators.
const GPU_CLASSES: [u64; 2] = [0x03, 0x12];

/// Also gives the state of NVIDIA's driver, which says whether it is safe and useful to start CUDA.
pub fn check(link: &DaemonLink, sysfs: &Path) -> (Finding, Option<BackendState>) {
    let (backends, gpus) = match wait_for_backends(link) {
        Ok(found) => found,
        Err(error) => return (Finding::from_error("cannot ask for the devices", &error), None),
    };
    let mut parts = vec![Finding::skipped("there is no NVIDIA or AMD GPU")];
    for backend in &backends {
        let own = gpus.iter().filter(|gpu| gpu.vendor() == backend.vendor());
        parts.extend(check_backend(backend, own.clone().count(), link, sysfs));
        parts.extend(own.filter_map(check_health));
    }
    let nvidia = backends.iter().find(|it| it.vendor() == pb::Vendor::Nvidia).map(pb::Backend::state);
    (Finding::of_all(parts), nvidia)
}

/// The back ends, once they have started or the timeout has passed, and the GPUs without their partitions.
fn wait_for_backends(link: &DaemonLink) -> Result<(Vec<pb::Backend>, Vec<pb::Device>)> {
    let mut backends = Vec::new();
    link.wait_for(|| {
        backends = link.node()?.backends;
        let is_starting =
            backends.is_empty() || backends.iter().any(|it| it.state() == BackendState::Starting);
        Ok((!is_starting).then_some(()))
    })?;
    let mut gpus = link.devices()?;
    gpus.retain(|device| device.parent_id.is_none() && gpus::health_state(device) != HealthState::Unknown);
    Ok((backends, gpus))
}

fn check_backend(backend: &pb::Backend, gpus: usize, link: &DaemonLink, sysfs: &Path) -> Option<Finding> {
    let (vendor, cure) = match backend.vendor() {
        pb::Vendor::Amd => (Vendor::Amd, "load amdgpu, and see whether `rocm-smi` works"),
        _ => (
            Vendor::Nvidia,
            "see whether `nvidia-smi` works. After an upgrade, reload the kernel module or reboot. \
             If libnvidia-ml.so.1 is not on the loader's path, set devices.nvml_library",
        ),
    };
    let (reason, reader) = (&backend.reason, link.name());
    let version = backend.driver_version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
    Some(match backend.state() {
        BackendState::Active if gpus == 0 => {
            let cure =
                "let the daemon open the device files, which a container or a device cgroup can forbid";
            Finding::warning(format!("{vendor}{version} shows {reader} no GPU"), cure)
        }
        BackendState::Active => {
            Finding::ok(format!("{vendor}{version} shows {reader} {}", counted(gpus as u64, "GPU", "GPUs")))
        }
        BackendState::Absent => {
            let address = gpu_on_bus(sysfs, vendor)?;
            Finding::warning(format!("the {vendor} GPU at {address} has no driver that can be read"), cure)
        }
        BackendState::Released => Finding::warning(
            format!("an operator has made the daemon let go of {vendor}'s driver"),
            "wait for the lease's end, or run `gputally release --end`",
        ),
        BackendState::Starting => {
            let timeout = humantime::format_duration(link.timeout);
            let cure = format!("try a longer --timeout; if that does not help, {HANG_CURE}");
            Finding::failed(format!("{vendor}'s driver gave no answer in {timeout}"), cure)
        }
        BackendState::Degraded => Finding::failed(format!("{vendor}: {reason}"), HANG_CURE),
        BackendState::Failed | BackendState::Unspecified => {
            Finding::failed(format!("{vendor}: {reason}"), cure)
        }
    })
}

fn check_health(gpu: &pb::Device) -> Option<Finding> {
    let detail = format!("{} is {} ({})", gpu.id, gpus::health(gpu), gpu.health.as_ref()?.reason);
    match gpus::health_state(gpu) {
        HealthState::Lost | HealthState::Unresponsive => Some(Finding::failed(detail, HANG_CURE)),
        HealthState::Degraded => {
            Some(Finding::warning(detail, "see `gputally gpus --long`, and drain the GPU"))
        }
        _ => None,
    }
}

/// The PCI address of one of the vendor's GPUs, whether or not a driver is bound to it.
fn gpu_on_bus(sysfs: &Path, vendor: Vendor) -> Option<String> {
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
