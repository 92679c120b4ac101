//! Resolves a runtime's description of a device to its node-unique ID.

use gputally_abi::codes::Runtime;
use gputally_model::DeviceId;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, PciAddress, Vendor};

use super::inventory::{Gpu, Inventory, Partition};
use crate::segments::DeviceCopy;

impl Gpu {
    pub(crate) fn identity(&self, evidence: IdentityEvidence) -> DeviceIdentity {
        DeviceIdentity {
            id: self.id.clone(),
            evidence,
            name: self.name.clone(),
            vendor: Some(self.vendor),
            pci: self.pci,
        }
    }
}

impl Inventory {
    /// Resolves an entry of a segment's device table: by UUID, else PCI address, else description.
    pub fn resolve(&self, device: &DeviceCopy) -> DeviceIdentity {
        let vendor = Vendor::from_pci(device.vendor).or(match device.runtime {
            Runtime::Cuda => Some(Vendor::Nvidia),
            _ => None,
        });
        let pci = device.pci.and_then(PciAddress::from_packed);
        let uuid = device.uuid.filter(|uuid| uuid.iter().any(|&byte| byte != 0));
        let unique_id = uuid.as_ref().filter(|_| vendor != Some(Vendor::Nvidia)).and_then(amd_unique_id);
        let uuid = match (unique_id, vendor) {
            (Some(unique_id), _) => amd_uuid(unique_id),
            // AMD's runtimes make a UUID up for a GPU without a unique ID, and no driver knows it.
            (None, Some(Vendor::Amd)) => None,
            (None, _) => uuid.as_ref().map(format_uuid),
        };

        if let Some(gpu) = uuid.as_deref().and_then(|uuid| self.by_uuid(uuid, pci)) {
            return self.narrowed(gpu, pci, IdentityEvidence::Uuid);
        }
        // An NVIDIA UUID that no driver lists may be a MIG instance, whose address is its parent's.
        let own_identity = uuid.is_some() && vendor == Some(Vendor::Nvidia);
        let at = |pci| self.gpus.iter().find(|gpu| gpu.pci == Some(pci) && gpu.parent.is_none());
        let partitioned = || at(pci.filter(|_| vendor == Some(Vendor::Amd))?.first_function());
        let at_address = pci.and_then(at).or_else(partitioned);
        if let Some(gpu) = at_address.filter(|gpu| !own_identity || gpu.uuid.is_none()) {
            return self.narrowed(gpu, pci, IdentityEvidence::PciAddress);
        }

        let name = String::from_utf8_lossy(device.name.bytes()).trim().to_owned();
        let (id, evidence) = match (uuid, pci) {
            (Some(uuid), _) if unique_id.is_some() => (uuid, IdentityEvidence::Uuid),
            (Some(uuid), _) if own_identity => {
                let mig = name.contains(" MIG ") || at_address.is_some();
                (format!("{}-{uuid}", if mig { "MIG" } else { "GPU" }), IdentityEvidence::Uuid)
            }
            (_, Some(pci)) => (pci.to_string(), IdentityEvidence::PciAddress),
            // Other vendors' UUIDs are ignored: CPU runtimes give the same one to many devices.
            (_, None) => {
                (id_from_name(device.runtime, &name, device.namesakes), IdentityEvidence::Description)
            }
        };
        DeviceIdentity { id: DeviceId::new(id), evidence, name, vendor, pci }
    }

    /// The card, or the partition of it that `pci` names. An AMD partition may have its card's UUID, but has its
    /// own number in place of the PCI function.
    fn narrowed(&self, gpu: &Gpu, pci: Option<PciAddress>, evidence: IdentityEvidence) -> DeviceIdentity {
        let is_meant = |part: &&Gpu| matches!((part.partition, pci), (Some(Partition::Amd { number }), Some(pci)) if pci.function() == u64::from(number));
        let partition = self.partitions(&gpu.id).find(is_meant);
        partition.map_or_else(|| gpu.identity(evidence), |part| part.identity(IdentityEvidence::PciAddress))
    }

    /// A UUID that several GPUs share names none of them, unless the address tells them apart.
    fn by_uuid(&self, uuid: &str, pci: Option<PciAddress>) -> Option<&Gpu> {
        let named = |gpu: &&Gpu| gpu.uuid.as_deref().is_some_and(|own| own.ends_with(uuid));
        let found: Vec<_> = self.gpus.iter().filter(named).collect();
        match found[..] {
            [gpu] => Some(gpu),
            _ => found.into_iter().find(|gpu| pci.is_some() && gpu.pci == pci),
        }
    }
}

/// An AMD unique ID as `rocminfo` prints it. Zero means that the GPU has none.
pub(super) fn amd_uuid(unique_id: u64) -> Option<String> {
    (unique_id != 0).then(|| format!("GPU-{unique_id:016x}"))
}

/// AMD's runtimes fill a UUID with the 16 hexadecimal digits of the unique ID.
fn amd_unique_id(uuid: &[u8; 16]) -> Option<u64> {
    uuid.iter().try_fold(0, |id, &digit| Some(id << 4 | u64::from(char::from(digit).to_digit(16)?)))
}

fn format_uuid(uuid: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// A name that is safe in a shell and a terminal, and that cannot pass for a UUID or an address.
fn id_from_name(runtime: Runtime, name: &str, namesakes: u64) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let slug = words.collect::<Vec<_>>().join("-");
    format!("{runtime:?}:{}:{namesakes}", if slug.is_empty() { "device" } else { &slug }).to_ascii_lowercase()
}
