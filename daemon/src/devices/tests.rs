//! Identities and statuses, on inventories made from poller messages.

use std::time::{Duration, Instant};

use gputally_abi::codes::Runtime::{self, Cuda, Hip, OpenCl};
use gputally_abi::codes::device_flag::READY;
use gputally_abi::layout::Device;
use gputally_abi::read::DeviceCopy;
use gputally_model::DeviceId;
use gputally_model::report::{PciAddress, Vendor};

use super::driver::{self, GpuSample, GpuSlot, PollerMessage};
use super::inventory::GpuInfo;
use super::readings::{ReadError, Sensors};
use super::tracker::Tracker;
use super::{BackendState, GpuProcess, Inventory, Partition, ReadingStatus};
use crate::jobs::{GpuList, Numbering};
use crate::os::{Environment, monotonic};
use gputally_model::report::IdentityEvidence::{
    self, Description, DriverProcess, Uuid, VisibleIndex, VisibleUuid,
};

const PID: u32 = 77;
const TAIL: &str = "-0000-0000-0000-000000000000";

/// NVIDIA's GPU `n` is `GPU-aa0n…` and AMD's is `GPU-bb0n…`, both on bus `n`.
fn identity(vendor: Vendor, n: u32) -> GpuInfo {
    let id = match vendor {
        Vendor::Nvidia => format!("GPU-aa0{n}0000{TAIL}"),
        Vendor::Amd => format!("GPU-bb0{n}000000000000"),
    };
    let pci = PciAddress::from_packed(u64::from(n) << 8);
    GpuInfo {
        uuid: Some(id.clone()),
        id: DeviceId::new(id),
        name: "card".into(),
        pci,
        index: Some(n),
        minor: Some(if vendor == Vendor::Amd { 128 + n } else { n }),
        ..GpuInfo::default()
    }
}

fn instance() -> GpuInfo {
    let (gpu, id) = (identity(Vendor::Nvidia, 0), format!("MIG-cc050000{TAIL}"));
    GpuInfo {
        uuid: Some(id.clone()),
        id: DeviceId::new(id),
        parent: Some(gpu.id.clone()),
        partition: Some(Partition::Mig {
            gpu_instance: 5,
            compute_instance: 0,
            place: 0,
            capability_minors: None,
        }),
        index: None,
        minor: None,
        ..gpu
    }
}

fn round(tracker: &mut Tracker, n: u32, devices: Vec<GpuInfo>, used: bool, now: Instant) {
    let slot = GpuSlot(n.to_string());
    tracker.apply(PollerMessage::Devices(slot.clone(), Ok(devices.clone())), now);
    for GpuInfo { id, .. } in devices {
        let sensors = Sensors {
            utilization: Ok(0.5),
            memory_used_bytes: Ok(1),
            memory_total_bytes: Ok(2),
            power_watts: Ok(3.0),
            temperature_celsius: Ok(4.0),
            ..Sensors::none(&ReadError::unsupported("not read"))
        };
        let process = GpuProcess { pid: if used { PID } else { 1 }, ..GpuProcess::default() };
        let sample = GpuSample {
            id,
            began: monotonic(),
            sensors,
            processes: Some(Ok(vec![process])),
            memory_health: None,
        };
        tracker.apply(PollerMessage::Sample(Box::new(sample)), now);
    }
    tracker.apply(PollerMessage::Done(slot), now);
}

fn tracker(vendor: Vendor, count: u32, used: &[u32], now: Instant) -> Tracker {
    let mut tracker = Tracker::new(vendor, now);
    tracker.apply(PollerMessage::Slots((0..count).map(|n| GpuSlot(n.to_string())).collect()), now);
    (0..count).for_each(|n| round(&mut tracker, n, vec![identity(vendor, n)], used.contains(&n), now));
    tracker
}

fn inventory(tracker: &Tracker) -> Inventory {
    Inventory { gpus: tracker.gpus().collect(), ..Inventory::default() }
}

/// Eight GPUs, with the process on those in `used`.
fn node(vendor: Vendor, used: &[u32]) -> Inventory {
    inventory(&tracker(vendor, 8, used, Instant::now()))
}

fn node_with_mig() -> Inventory {
    let mut tracker = tracker(Vendor::Nvidia, 2, &[], Instant::now());
    round(&mut tracker, 0, vec![identity(Vendor::Nvidia, 0), instance()], false, Instant::now());
    inventory(&tracker)
}

/// The GPUs' numbers by ordinal, then `?` if the rest is unknown. Variables are split by `;`.
fn visible(node: &Inventory, runtime: Runtime, variables: &str) -> String {
    let visible = node.visible(runtime, PID, variables.replace(';', "\0").as_bytes());
    let numbers = visible.devices.iter().map(|device| &device.id.as_str()[7..8]);
    numbers.chain(visible.unknown_reason.map(|_| "?")).collect()
}

#[test]
fn cuda_lists_follow_cudas_rules() {
    let node = node(Vendor::Nvidia, &[]);
    assert_eq!(visible(&node, Cuda, "X_CUDA_VISIBLE_DEVICES=1;CUDA_VISIBLE_DEVICES_X=1"), "01234567");
    let full = identity(Vendor::Nvidia, 6).id.to_string();
    let cases = [
        ("1", "1"),
        ("3, 1", "31"),
        ("", ""),
        ("-1", ""),
        ("2,8,1", "2"),
        ("2,,1", "2"),
        ("1gpu2,0", "10"),
        ("1,2,1", ""),
        ("99999999999999999999999", ""),
        (&full, "6"),
        ("GPU-aa03,GPU-aa01", "31"),
        ("GPU-aa03,1", "3"),
        ("1,GPU-aa03", "1"),
        ("GPU-aa0", "?"),
        ("GPU-aa03,GPU-ff", "3?"),
    ];
    for (list, expected) in cases {
        assert_eq!(visible(&node, Cuda, &format!("CUDA_VISIBLE_DEVICES={list}")), expected, "{list}");
    }
}

#[test]
fn amds_masks_stack() {
    let node = node(Vendor::Amd, &[]);
    let cases = [
        ("ROCR_VISIBLE_DEVICES=0,3,4,7;HIP_VISIBLE_DEVICES=0,1", "03"),
        ("ROCR_VISIBLE_DEVICES=0,3,4,7;CUDA_VISIBLE_DEVICES=3,4,0", "7"),
        ("HIP_VISIBLE_DEVICES=2;CUDA_VISIBLE_DEVICES=3", "2"),
        ("ROCR_VISIBLE_DEVICES=0x2, 07,GPU-BB01", "271"),
        ("ROCR_VISIBLE_DEVICES=1,2,1,3", "12"),
        ("ROCR_VISIBLE_DEVICES=GPU-bb0", "?"),
        ("ROCR_VISIBLE_DEVICES=", ""),
        ("HIP_VISIBLE_DEVICES=1,2,1,3", "123"),
        ("HIP_VISIBLE_DEVICES=2,01,3", "2"),
        ("HIP_VISIBLE_DEVICES=2, 3", "2"),
        ("ROCR_VISIBLE_DEVICES=5,4;HIP_VISIBLE_DEVICES=GPU-bb0", "5"),
    ];
    for (variables, expected) in cases {
        assert_eq!(visible(&node, Hip, variables), expected, "{variables}");
    }
    assert_eq!(visible(&node, Cuda, ""), "");
}

#[test]
fn different_models_have_no_known_order_unless_pci_order_is_set() {
    let mut node = node(Vendor::Nvidia, &[]);
    node.gpus[1].info.name = "faster GPU".into();
    assert_eq!(visible(&node, Cuda, "CUDA_VISIBLE_DEVICES=0"), "?");
    assert_eq!(visible(&node, Cuda, "CUDA_VISIBLE_DEVICES=0;CUDA_DEVICE_ORDER=PCI_BUS_ID"), "0");
    assert_eq!(visible(&node, Cuda, "CUDA_VISIBLE_DEVICES=GPU-aa01"), "1");
}

#[test]
fn a_confined_jobs_index_counts_among_the_cards_that_the_driver_lists_it_on() {
    let cases: [(&[u32], _, _); 5] = [
        (&[5], "CUDA_VISIBLE_DEVICES=0", "5"),
        (&[2, 6], "CUDA_VISIBLE_DEVICES=1,0;SLURM_JOB_ID=9", "62"),
        (&[], "CUDA_VISIBLE_DEVICES=0;SLURM_JOB_ID=9", "?"),
        (&[6], "CUDA_VISIBLE_DEVICES=0,1", "?"),
        (&[1], "CUDA_VISIBLE_DEVICES=0,1", "01"),
    ];
    for (used, variables, expected) in cases {
        assert_eq!(visible(&node(Vendor::Nvidia, used), Cuda, variables), expected, "{used:?} {variables}");
    }
}

#[test]
fn each_mapping_names_its_evidence() {
    let evidence = |environ: &[u8]| {
        let devices = node(Vendor::Nvidia, &[1]).visible(Cuda, PID, environ).devices;
        devices.iter().map(|device| device.evidence).collect::<Vec<_>>()
    };
    assert_eq!(evidence(b"CUDA_VISIBLE_DEVICES=0,1,\xff"), [VisibleIndex, DriverProcess]);
    assert_eq!(evidence(b"\xff\0CUDA_VISIBLE_DEVICES=GPU-aa01"), [VisibleUuid]);
}

#[test]
fn beside_mig_only_a_uuid_is_certain() {
    assert_eq!(visible(&node_with_mig(), Cuda, "CUDA_VISIBLE_DEVICES=MIG-cc05"), "5");
    assert_eq!(
        visible(&node_with_mig(), Cuda, &format!("CUDA_VISIBLE_DEVICES=MIG-GPU-aa000000{TAIL}/5/0")),
        "5"
    );
    assert_eq!(visible(&node_with_mig(), Cuda, "CUDA_VISIBLE_DEVICES=1"), "?");
}

#[test]
fn every_tools_spelling_names_its_gpu() {
    let (nvidia, amd, mig) = (node(Vendor::Nvidia, &[]), node(Vendor::Amd, &[]), node_with_mig());
    let read = |node, name: &str| GpuList::checked(&[name.to_owned()], Numbering::Driver, node);
    let old_mig = format!("MIG-GPU-aa000000{TAIL}/5/0");
    for (node, names, id) in [
        (
            &nvidia,
            vec!["00000000:01:00.0", "01:00.0", "/dev/nvidia1", &format!("AA010000{TAIL}")],
            "GPU-aa01",
        ),
        (&amd, vec!["0xbb01000000000000", "/dev/dri/renderD129"], "GPU-bb01"),
        (&mig, vec![&old_mig], "MIG-cc05"),
    ] {
        for name in names {
            assert_eq!(read(node, name), Ok(read(node, id).unwrap()), "{name}");
        }
    }
    for name in ["/dev/nvidia129", "0x", "", "bb01", "MIG-/0/0", "01:00.1"] {
        assert!(read(&amd, name).is_err(), "{name}");
    }
}

fn reported(
    runtime: Runtime,
    vendor: u64,
    uuid: Option<[u8; 16]>,
    bus: Option<u64>,
    name: &[u8],
) -> DeviceCopy {
    // SAFETY: an entry is made of atomic words, and starts as zeros in a segment too.
    #[allow(unsafe_code)]
    let entry: Device = unsafe { std::mem::zeroed() };
    entry.name.set(name);
    entry.flags.set(READY);
    let mut copy = entry.copy().unwrap();
    (copy.runtime, copy.vendor, copy.uuid, copy.pci) = (runtime, vendor, uuid, bus.map(|bus| bus << 8));
    copy
}

fn uuid(start: u16) -> Option<[u8; 16]> {
    Some((u128::from(start) << 112).to_be_bytes())
}

#[track_caller]
fn assert_resolves(node: &Inventory, device: DeviceCopy, id: &str, evidence: IdentityEvidence) {
    let resolved = node.resolve(&device);
    assert_eq!((resolved.id.as_str(), resolved.evidence), (id, evidence));
}

#[test]
fn an_nvidia_card_has_one_id_through_every_runtime_with_or_without_nvml() {
    let (listed, id) = (node(Vendor::Nvidia, &[]), identity(Vendor::Nvidia, 3).id.to_string());
    for node in [&listed, &Inventory::default()] {
        assert_resolves(node, reported(Cuda, 0, uuid(0xaa03), None, b""), &id, Uuid);
        assert_resolves(node, reported(OpenCl, 0x10de, uuid(0xaa03), Some(3), b"T4"), &id, Uuid);
    }
    assert_resolves(
        &listed,
        reported(OpenCl, 0x10de, uuid(0), Some(3), b""),
        &id,
        IdentityEvidence::PciAddress,
    );
}

#[test]
fn a_mig_instance_is_never_taken_for_its_parent() {
    let id = instance().id.to_string();
    for node in [node_with_mig(), node(Vendor::Nvidia, &[])] {
        assert_resolves(&node, reported(Cuda, 0x10de, uuid(0xcc05), Some(0), b""), &id, Uuid);
    }
    let named = reported(Cuda, 0x10de, uuid(0xcc05), Some(0), b"NVIDIA H100 MIG 1g.10gb");
    assert_resolves(&Inventory::default(), named, &id, Uuid);
}

#[test]
fn an_amd_card_has_one_id_through_every_runtime() {
    let (node, id) = (node(Vendor::Amd, &[]), identity(Vendor::Amd, 2).id.to_string());
    let digits = reported(Hip, 0, Some(*b"BB02000000000000"), None, b"");
    assert_resolves(&node, digits, &id, Uuid);
    assert_resolves(&Inventory::default(), digits, &id, Uuid);
    for uuid in [None, uuid(0x5858), Some(*b"0000000000000000")] {
        assert_resolves(
            &node,
            reported(OpenCl, 0x1002, uuid, Some(2), b""),
            &id,
            IdentityEvidence::PciAddress,
        );
    }
}

/// Card 1 is in two partitions, of which only the first has a UUID of its own.
fn node_with_amd_partitions() -> Inventory {
    let mut tracker = tracker(Vendor::Amd, 2, &[], Instant::now());
    let gpu = GpuInfo { index: None, ..identity(Vendor::Amd, 1) };
    let partition = |number, id: &str, uuid: bool| GpuInfo {
        id: DeviceId::new(id),
        uuid: uuid.then(|| id.to_owned()),
        parent: Some(gpu.id.clone()),
        partition: Some(Partition::Amd { number }),
        index: Some(1 + number),
        ..gpu.clone()
    };
    let devices =
        vec![gpu.clone(), partition(0, "GPU-dd07000000000000", true), partition(1, "GPU-bb08-p1", false)];
    round(&mut tracker, 1, devices, false, Instant::now());
    inventory(&tracker)
}

#[test]
fn amds_runtimes_count_partitions_in_place_of_their_card() {
    assert_eq!(visible(&node_with_amd_partitions(), Hip, "ROCR_VISIBLE_DEVICES=2,0,1"), "807");
}

#[test]
fn an_amd_partition_is_told_by_its_own_uuid_else_by_its_pci_function() {
    let node = node_with_amd_partitions();
    assert_resolves(
        &node,
        reported(Hip, 0, Some(*b"dd07000000000000"), Some(1), b""),
        "GPU-dd07000000000000",
        Uuid,
    );
    for uuid in [Some(*b"bb01000000000000"), None] {
        let mut device = reported(Hip, 0x1002, uuid, None, b"");
        device.pci = Some(0x101);
        assert_resolves(&node, device, "GPU-bb08-p1", IdentityEvidence::PciAddress);
    }
}

#[test]
fn a_device_that_only_a_runtime_knows_is_named_by_address_else_description() {
    let node = node(Vendor::Nvidia, &[]);
    assert_resolves(
        &node,
        reported(OpenCl, 0x8086, uuid(7), Some(9), b"Arc"),
        "0000:09:00.0",
        IdentityEvidence::PciAddress,
    );
    let mut device = reported(OpenCl, 0, uuid(7), None, b" pthread-Xeon(R) \x1b[2J\xff");
    assert_resolves(&node, device, "opencl:pthread-xeon-r-2j:0", Description);
    (device.namesakes, device.pci) = (6, Some(u64::MAX));
    assert_resolves(&node, device, "opencl:pthread-xeon-r-2j:6", Description);
}

#[test]
fn a_card_that_moves_to_another_slot_is_never_lost() {
    let start = Instant::now();
    let mut tracker = tracker(Vendor::Nvidia, 2, &[], start);
    tracker.apply(PollerMessage::Slots(vec![GpuSlot("0".into())]), start);
    tracker.age(start);
    assert!(tracker.gpus().all(|gpu| gpu.readings.utilization.status == ReadingStatus::Ok));

    round(&mut tracker, 0, vec![identity(Vendor::Nvidia, 1)], false, start);
    let later = start + Duration::from_secs(60);
    round(&mut tracker, 0, vec![identity(Vendor::Nvidia, 1)], false, later);
    tracker.age(later);
    let statuses: Vec<_> = tracker.gpus().map(|gpu| gpu.readings.utilization.status).collect();
    assert_eq!(statuses, [ReadingStatus::Lost, ReadingStatus::Ok]);
}

#[test]
fn a_lost_partition_is_forgotten_in_the_end_but_a_card_never() {
    let start = Instant::now();
    let mut tracker = tracker(Vendor::Nvidia, 1, &[], start);
    round(&mut tracker, 0, vec![identity(Vendor::Nvidia, 0), instance()], false, start);
    tracker.apply(PollerMessage::Slots(Vec::new()), start);
    for (seconds, listed) in [(60, 2), (3600, 1), (86_400, 1)] {
        tracker.age(start + Duration::from_secs(seconds));
        assert_eq!(tracker.gpus().count(), listed);
    }
}

#[test]
fn a_driver_that_hangs_at_the_start_does_not_stay_starting() {
    let start = Instant::now();
    let mut tracker = Tracker::new(Vendor::Nvidia, start);
    assert!(!tracker.age(start + Duration::from_secs(1)));
    assert!(tracker.age(start + Duration::from_secs(60)));
    assert_eq!(tracker.backend.state, BackendState::Degraded);
}

#[test]
fn all_ones_and_impossible_numbers_are_not_values() {
    for raw in [u16::MAX.into(), u32::MAX.into(), u64::MAX, 9_223_372_036_854_775_794] {
        assert!(driver::fraction(raw).is_err() && driver::bytes(raw).is_err(), "{raw}");
        assert!(driver::watts(raw, 1e6).is_err() && driver::celsius(raw, 1e3).is_err(), "{raw}");
    }
    assert!(driver::fraction(101).is_err());
    assert_eq!((driver::fraction(0), driver::celsius(-5000, 1e3)), (Ok(0.0), Ok(-5.0)));
}

#[test]
fn fuzz_visibility_lists() {
    #[rustfmt::skip]
    let words = [
        "\0CUDA_VISIBLE_DEVICES=", "\0ROCR_VISIBLE_DEVICES=", "\0HIP_VISIBLE_DEVICES=", "\0SLURM_JOB_ID=1",
        "\0CUDA_DEVICE_ORDER=PCI_BUS_ID", ",", ",", ",", "0", "1", "2", "7", "8", "-", "0x", " ", "é", "GPU-",
        "GPU-aa0", "GPU-bb0", "MIG-cc", "0000", TAIL, "18446744073709551616",
    ];
    let nodes = [(node(Vendor::Nvidia, &[2]), Cuda), (node(Vendor::Amd, &[]), Hip), (node_with_mig(), Cuda)];
    gputally_fuzz::explore(5000, |input| {
        let environ = gputally_fuzz::text(input, &words);
        for (node, runtime) in &nodes {
            let ids: Vec<_> =
                node.visible(*runtime, PID, &environ).devices.into_iter().map(|it| it.id.clone()).collect();
            for (place, id) in ids.iter().enumerate() {
                assert!(node.gpu(id).is_some() && !ids[..place].contains(id), "{ids:?}");
            }
            for numbering in [Numbering::Slurm, Numbering::Pci, Numbering::Driver] {
                let grant = GpuList::of(Environment(&environ).get("CUDA_VISIBLE_DEVICES"), numbering);
                assert!(grant.resolve(node, &Default::default(), &ids).gpus.len() <= node.gpus.len());
            }
        }
    });
}
