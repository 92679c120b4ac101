//! Keeps the loader quiet in 32-bit programs, which cannot load the shim.
//!
//! glibc replaces `${PLATFORM}` in `LD_PRELOAD` with the name of the program's kind of processor. So a
//! directory beside the shim has an entry for each name: a link to the shim, or an empty 32-bit library.

use std::ffi::{CStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use super::files::{create_directory, write_file, write_link};
use super::unpack::FILE_NAME;

const DIRECTORY: &str = "preload";
/// musl takes the name as it stands.
const TOKEN: &str = "${PLATFORM}";
const FOR_THE_SHIM: [&str; 4] = ["x86_64", "haswell", "xeon_phi", TOKEN];
const FOR_32_BITS: [&str; 2] = ["i586", "i686"];

#[cfg(target_arch = "x86_64")]
const STAND_IN: Option<&[u8]> = Some(include_bytes!(env!("GPUTALLY_32_BIT_STAND_IN")));
#[cfg(not(target_arch = "x86_64"))]
const STAND_IN: Option<&[u8]> = None;

/// Fills in the directory, in the one that holds the shim.
pub fn write_beside_shim(parent: &Path) -> io::Result<()> {
    let directory = parent.join(DIRECTORY);
    let entry = |name| create_directory(&directory.join(name)).map(|()| directory.join(name).join(FILE_NAME));
    // A launcher that passes the variable through a shell replaces the token with nothing.
    write_link(&entry("")?, &Path::new("..").join(FILE_NAME))?;
    let Some(stand_in) = STAND_IN else { return Ok(()) };
    for name in FOR_32_BITS {
        write_file(&entry(name)?, stand_in)?;
    }
    // The token's entry comes last, and so shows that the others are there.
    FOR_THE_SHIM
        .into_iter()
        .try_for_each(|name| write_link(&entry(name)?, &Path::new("../..").join(FILE_NAME)))
}

/// The shim's entry in `LD_PRELOAD`.
pub fn preload_entry(shim: &Path, inherited: &dyn Fn(&str) -> Option<OsString>) -> PathBuf {
    let by_platform = shim.with_file_name(DIRECTORY).join(TOKEN).join(FILE_NAME);
    // A shell would replace the token with a variable of that name.
    let is_safe = kernel_names_platform() && inherited("PLATFORM").is_none();
    if is_safe && by_platform.exists() { by_platform } else { shim.to_owned() }
}

/// Some sandboxes name none, and glibc then cannot replace the token.
#[allow(unsafe_code)]
fn kernel_names_platform() -> bool {
    // SAFETY: the value is null, or a C string on the process's first stack.
    unsafe {
        let name = libc::getauxval(libc::AT_PLATFORM) as *const libc::c_char;
        !name.is_null() && CStr::from_ptr(name) == c"x86_64"
    }
}
