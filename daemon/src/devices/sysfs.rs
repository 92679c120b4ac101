//! Reads a driver's sysfs files, and says what each error means for a reading.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::readings::{ReadError, Result};

/// A sysfs file holds a page at most.
const MAX_PAGE_BYTES: u64 = 64 << 10;

pub fn contents(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|opened| opened.take(MAX_PAGE_BYTES).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| fault(file, &error))
}

/// A file's contents, trimmed.
pub fn text(file: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&contents(file)?).trim().to_owned())
}

/// A file's decimal number.
pub fn number(file: &Path) -> Result<i128> {
    text(file)?.parse().map_err(|_| ReadError::stale(format!("{} does not hold a number", name(file))))
}

/// The entries of a directory that are named `prefix` and a number, in the numbers' order.
pub fn entries(dir: &Path, prefix: &str) -> Result<Vec<(u32, PathBuf)>> {
    let numbered = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path()))
    };
    let listing = fs::read_dir(dir).map_err(|error| fault(dir, &error))?;
    let mut found: Vec<_> = listing.flatten().filter_map(numbered).collect();
    found.sort();
    Ok(found)
}

fn name(file: &Path) -> impl std::fmt::Display {
    file.file_name().unwrap_or_default().display()
}

fn fault(file: &Path, error: &io::Error) -> ReadError {
    let name = name(file);
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::OPNOTSUPP | Errno::INVAL) => {
            ReadError::unsupported(format!("the driver offers no {name} for this GPU"))
        }
        Some(Errno::NODEV) => ReadError::lost("the GPU has been removed"),
        Some(Errno::PERM) => {
            ReadError::stale(format!("the driver refuses {name}, as during a reset or a suspend"))
        }
        _ => ReadError::stale(format!("cannot read {name}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::ReadingStatus::{Lost, Stale, Unsupported};

    #[test]
    fn a_reset_is_not_taken_for_a_missing_sensor() {
        for (errno, status) in [
            (Errno::PERM, Stale),
            (Errno::BUSY, Stale),
            (Errno::OPNOTSUPP, Unsupported),
            (Errno::NODEV, Lost),
        ] {
            assert_eq!(fault(Path::new("gpu_busy_percent"), &errno.into()).status, status, "{errno}");
        }
    }
}
