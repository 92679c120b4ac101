//! AMD's compute driver, KFD: the order in which runtimes see the GPUs, and which processes use them.

use std::path::{Path, PathBuf};

use gputally_model::report::PciAddress;

use super::driver;
use super::inventory::GpuProcess;
use super::readings::{ReadError, Result};
use super::sysfs::{entries, number, text};

/// A GPU, or a partition of one, in KFD's topology.
#[derive(Clone)]
pub struct Node {
    /// The position among the GPU nodes.
    pub index: u32,
    /// A partition has its number in place of the function.
    pub pci: PciAddress,
    /// Zero if the node has no unique ID. Under older kernels, partitions have their card's.
    pub unique_id: u64,
    pub render_minor: Option<u32>,
    gpu_id: u64,
    compute_units: Option<u32>,
    dir: PathBuf,
}

impl Node {
    /// The memory that a runtime finds on this node.
    pub fn memory_bytes(&self) -> Result<u64> {
        let size = property::<u64>(&text(&self.dir.join("mem_banks/0/properties"))?, "size_in_bytes");
        driver::bytes(size.ok_or_else(|| ReadError::unsupported("KFD does not give the size of its memory"))?)
    }
}

fn property<T: std::str::FromStr>(properties: &str, name: &str) -> Option<T> {
    properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The GPU nodes that this process may see, in order.
pub fn nodes(sysfs: &Path) -> Vec<Node> {
    let gpu = |(_, dir): (u32, PathBuf)| {
        let gpu_id = text(&dir.join("gpu_id")).ok()?.parse().ok().filter(|&id| id != 0)?;
        let properties = text(&dir.join("properties")).ok()?;
        let small = |name| property::<u32>(&properties, name);
        let packed = u64::from(small("domain").unwrap_or(0)) << 16 | u64::from(small("location_id")?);
        let simds = small("simd_count").zip(small("simd_per_cu"));
        Some(Node {
            index: 0,
            pci: PciAddress::from_packed(packed)?,
            unique_id: property(&properties, "unique_id").unwrap_or(0),
            render_minor: small("drm_render_minor"),
            gpu_id,
            compute_units: simds.and_then(|(all, each)| all.checked_div(each)),
            dir,
        })
    };
    let dirs = entries(&sysfs.join("class/kfd/kfd/topology/nodes"), "").unwrap_or_default();
    (0..).zip(dirs.into_iter().filter_map(gpu)).map(|(index, node)| Node { index, ..node }).collect()
}

/// The processes with memory or a queue on a node. KFD has files for a process on every GPU that it could use, so their
/// existence proves nothing.
pub fn processes(sysfs: &Path, node: &Node) -> Result<Vec<GpuProcess>> {
    let id = node.gpu_id;
    let process = |(pid, dir): (u32, PathBuf)| {
        let memory_bytes = number(&dir.join(format!("vram_{id}"))).and_then(driver::bytes).ok();
        let is_ours = |queue: &Path| number(&queue.join("gpuid")) == Ok(id.into());
        let queued =
            || entries(&dir.join("queues"), "").is_ok_and(|all| all.iter().any(|(_, queue)| is_ours(queue)));
        let occupancy = || {
            let filled = u32::try_from(number(&dir.join(format!("stats_{id}/cu_occupancy"))).ok()?).ok()?;
            let units = node.compute_units.filter(|&units| units >= filled.max(1))?;
            Some(f64::from(filled) / f64::from(units))
        };
        let is_user = memory_bytes > Some(0) || queued();
        is_user.then(|| GpuProcess { pid, memory_bytes, occupancy: occupancy(), ..GpuProcess::default() })
    };
    Ok(entries(&sysfs.join("class/kfd/kfd/proc"), "")?.into_iter().filter_map(process).collect())
}
