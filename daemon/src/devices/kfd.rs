//! AMD's compute driver, KFD: the order in which runtimes see the cards, and who uses them.

use std::path::{Path, PathBuf};

use super::driver::{self, Fault};
use super::sysfs::{entries, number, text};
use super::{CardProcess, PciAddress};

/// A GPU, or a partition of one, in KFD's topology.
pub struct Node {
    /// Its place among the GPU nodes.
    pub index: u32,
    pub gpu_id: u64,
    pub pci: PciAddress,
}

/// The GPU nodes that this process may see, in order.
pub fn nodes(sysfs: &Path) -> Vec<Node> {
    let gpu = |(_, folder): (u32, PathBuf)| {
        let gpu_id = text(&folder.join("gpu_id")).ok()?.parse().ok().filter(|&id| id != 0)?;
        let properties = text(&folder.join("properties")).ok()?;
        let property = |name: &str| {
            properties
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u32>().ok())
        };
        let packed = u64::from(property("domain").unwrap_or(0)) << 16 | u64::from(property("location_id")?);
        Some((gpu_id, PciAddress::from_packed(packed)?))
    };
    let folders = entries(&sysfs.join("class/kfd/kfd/topology/nodes"), "").unwrap_or_default();
    let gpus = folders.into_iter().filter_map(gpu);
    (0..).zip(gpus).map(|(index, (gpu_id, pci))| Node { index, gpu_id, pci }).collect()
}

/// The processes with memory or a queue on any of these nodes. KFD has files for a process on every
/// card that it could use, so those alone mean nothing.
pub fn processes(sysfs: &Path, gpu_ids: &[u64]) -> Result<Vec<CardProcess>, Fault> {
    if gpu_ids.is_empty() {
        return Err(Fault::unsupported("KFD, which lists the processes, does not show this card"));
    }
    let process = |(pid, folder): (u32, PathBuf)| {
        let held = |id| number(&folder.join(format!("vram_{id}"))).and_then(driver::bytes).ok();
        let memory_bytes = gpu_ids.iter().filter_map(held).reduce(u64::saturating_add);
        let is_ours = |queue: &Path| {
            number(&queue.join("gpuid")).is_ok_and(|id| gpu_ids.iter().any(|&ours| id == i128::from(ours)))
        };
        let queued = || {
            entries(&folder.join("queues"), "").is_ok_and(|all| all.iter().any(|(_, queue)| is_ours(queue)))
        };
        (memory_bytes > Some(0) || queued()).then_some(CardProcess {
            pid,
            memory_bytes,
            ..CardProcess::default()
        })
    };
    Ok(entries(&sysfs.join("class/kfd/kfd/proc"), "")?.into_iter().filter_map(process).collect())
}
