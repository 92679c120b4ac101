//! A made-up sysfs tree, laid out as `amdgpu` and KFD lay out theirs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::support::{Daemon, scratch};

pub struct FakeSysfs {
    root: tempfile::TempDir,
}

pub fn uuid(card: usize) -> String {
    format!("GPU-00c0ffee0000000{card}")
}

/// The buses run against the cards' order, so that neither can pass for the other.
pub fn address(card: usize) -> String {
    format!("0000:{:02x}:00.0", bus(card))
}

fn bus(card: usize) -> usize {
    0xc8 - card
}

/// A path in a card's PCI directory.
pub fn in_card(card: usize, path: &str) -> String {
    format!("devices/pci0000:00/{}/{path}", address(card))
}

/// KFD's name for a card.
pub fn gpu_id(card: usize) -> usize {
    41_000 + card
}

impl FakeSysfs {
    /// Cards with values of their own, after KFD's node for the CPU.
    pub fn with_cards(count: usize) -> Self {
        let tree = Self { root: scratch() };
        tree.write("class/kfd/kfd/topology/nodes/0/gpu_id", "0");
        tree.write(
            "class/kfd/kfd/topology/nodes/0/properties",
            "cpu_cores_count 64\nlocation_id 0\ndomain 0",
        );
        for directory in ["class/drm", "class/kfd/kfd/proc"] {
            fs::create_dir_all(tree.path(directory)).unwrap();
        }
        (0..count).for_each(|card| tree.add_card(card));
        tree
    }

    pub fn add_card(&self, n: usize) {
        let files = [
            ("vendor", "0x1002"),
            ("device", "0x740f"),
            ("product_name", "Fake MI210"),
            ("unique_id", &uuid(n)[4..]),
            ("power/control", "on"),
            ("power/runtime_status", "active"),
            ("gpu_busy_percent", &format!("{}", 10 * n + 3)),
            ("mem_info_vram_used", &format!("{}", 1000 * n + 512)),
            ("mem_info_vram_total", "68702699520"),
            ("hwmon/hwmon4/name", "amdgpu"),
            ("hwmon/hwmon4/power1_average", &format!("20{n}500000")),
            ("hwmon/hwmon4/temp1_input", &format!("5{n}000")),
        ];
        files.into_iter().for_each(|(file, value)| self.write(&in_card(n, file), value));

        let node = format!("class/kfd/kfd/topology/nodes/{}", n + 1);
        let properties = format!("location_id {}\ndomain 0\ndrm_render_minor {}", bus(n) << 8, 128 + n);
        self.write(&format!("{node}/properties"), &properties);
        self.write(&format!("{node}/gpu_id"), &gpu_id(n).to_string());

        for name in [format!("card{n}"), format!("renderD{}", 128 + n)] {
            let directory = in_card(n, &format!("drm/{name}"));
            fs::create_dir_all(self.path(&directory)).unwrap();
            symlink(format!("../../../{}", address(n)), self.path(&directory).join("device")).unwrap();
            symlink(format!("../../{directory}"), self.path("class/drm").join(name)).unwrap();
        }
    }

    /// Makes the last card's node the first of several, each with 38 compute units and 24 GiB. KFD's
    /// names for them follow the card's.
    pub fn partition(&self, card: usize, unique_ids: &[u64]) {
        for (number, unique_id) in unique_ids.iter().enumerate() {
            let node = format!("class/kfd/kfd/topology/nodes/{}", card + 1 + number);
            let (location, minor) = (bus(card) << 8 | number, 128 + card + number);
            let facts =
                format!("location_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id {unique_id}");
            self.write(&format!("{node}/mem_banks/0/properties"), "heap_type 1\nsize_in_bytes 25769803776");
            self.write(&format!("{node}/properties"), &format!("simd_count 152\nsimd_per_cu 4\n{facts}"));
            self.write(&format!("{node}/gpu_id"), &gpu_id(card + number).to_string());
        }
    }

    /// Gives a card a `gpu_metrics` of format 1 with one 64-bit field. The rest is all ones.
    pub fn metrics(&self, card: usize, revision: u8, offset: usize, value: u64) {
        let mut bytes = [0xff; 360];
        bytes[..4].copy_from_slice(&[104, 1, 1, revision]);
        bytes[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
        self.replace(&in_card(card, "gpu_metrics"), &bytes);
    }

    /// Gives a process memory on a card.
    pub fn hold(&self, pid: u32, card: usize, bytes: u64) {
        self.write(&format!("class/kfd/kfd/proc/{pid}/vram_{}", gpu_id(card)), &bytes.to_string());
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn write(&self, path: &str, value: &str) {
        self.replace(path, format!("{value}\n").as_bytes());
    }

    /// Replaces a file at one moment.
    pub fn replace(&self, path: &str, contents: &[u8]) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path("next"), contents).unwrap();
        fs::rename(self.path("next"), self.path(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    /// Makes a file one whose readers block.
    pub fn block(&self, path: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path("next"), rustix::fs::Mode::RUSR).unwrap();
        fs::rename(self.path("next"), self.path(path)).unwrap();
    }

    pub fn daemon(&self) -> Daemon {
        Daemon::start_with(|command| {
            command.arg("--sysfs").arg(self.root.path());
        })
    }
}
