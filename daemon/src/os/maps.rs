//! The mappings of a process's memory.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::process::Pid;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub(crate) struct Mapping {
    pub addresses: Range<u64>,
    pub is_shared: bool,
    pub is_executable: bool,
    /// Where in the file the mapping starts.
    pub offset: u64,
    /// The major and minor number of the file's device.
    pub device: (u32, u32),
    /// Zero if no file is mapped.
    pub inode: u64,
    /// As the kernel prints it, so a deleted file's ends in ` (deleted)`.
    pub path: PathBuf,
}

impl Mapping {
    /// The mappings in the text of a `maps` file, whose paths may be no UTF-8.
    pub fn all(maps: &[u8]) -> impl Iterator<Item = Self> {
        maps.split(|&byte| byte == b'\n').filter_map(Self::parse)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), permissions, offset) = (field()?.split_once('-')?, field()?, field()?);
        let ((major, minor), inode) = (field()?.split_once(':')?, field()?);
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            is_shared: !permissions.ends_with('p'),
            is_executable: permissions.contains('x'),
            offset: hex(offset)?,
            device: (hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?),
            inode: inode.parse().ok()?,
            path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
        })
    }
}

impl Pid {
    pub fn mapping_at(self, address: u64) -> Option<Mapping> {
        Mapping::all(&self.read("maps").ok()?).find(|mapping| mapping.addresses.contains(&address))
    }
}
