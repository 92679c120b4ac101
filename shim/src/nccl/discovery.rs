//! Has NCCL find the plug-in, unless it would find another.
//!
//! Unless `NCCL_PROFILER_PLUGIN` names a plug-in, NCCL asks the loader for a default name, and the loader looks
//! among the loaded libraries' sonames first. So the shim takes that soname. A variable in its place would hide a
//! plug-in that `nccl.conf` names, or that a container's image or the network plug-in brings.

use core::ffi::CStr;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::os::elf::Image;
use crate::os::libc;
use crate::os::loader;
use crate::settings;

/// Which soname the shim has.
#[derive(Clone, Copy)]
enum Soname {
    Own,
    Nccl,
    Rccl,
    /// Its own for good, since there is another plug-in.
    Withdrawn,
}

impl Soname {
    fn text(self) -> &'static CStr {
        match self {
            Self::Own | Self::Withdrawn => c"libgputally.so",
            Self::Nccl => c"libnccl-profiler.so",
            Self::Rccl => c"librccl-profiler.so",
        }
    }

    fn is_current(self) -> bool {
        CURRENT.load(Relaxed) == self as u8
    }
}

/// The loader's lock is held while this changes.
static CURRENT: AtomicU8 = AtomicU8::new(Soname::Own as u8);

/// Looks at a library that has just been loaded. The CUDA driver stands for an NCCL that is linked in statically.
pub fn note_library(library: Image) {
    if Soname::Withdrawn.is_current() {
        return;
    }
    if !Soname::Own.is_current() && is_other_plugin(library) {
        take(Soname::Withdrawn);
    } else if library.defines(c"ncclCommInitRank") || Soname::Own.is_current() && library.defines(c"cuInit") {
        libc::unnoticed(|| offer(library));
    }
}

#[cold]
fn offer(library: Image) {
    let Some(path) = settings::level().and_then(|_| loader::path(library)) else { return };
    let file_name = path.as_ref().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let soname = if file_name.starts_with(b"librccl") { Soname::Rccl } else { Soname::Nccl };
    let has_other = libc::variable(c"NCCL_PROFILER_PLUGIN").is_some()
        || loader::any(is_other_plugin)
        || [library]
            .into_iter()
            .chain(loader::program())
            .any(|it| loader::is_on_search_path(it, soname.text()))
        || !soname.is_current() && loader::would_find(soname.text());
    take(if has_other { Soname::Withdrawn } else { soname });
}

fn take(soname: Soname) {
    CURRENT.store(soname as u8, Relaxed);
    libc::unnoticed(|| {
        loader::shim().inspect(|shim| shim.set_soname(soname.text()));
        if Soname::Withdrawn.is_current() {
            settings::debug("NCCL's operations are not recorded, because there is another profiler plug-in");
        }
    });
}

fn is_other_plugin(library: Image) -> bool {
    let is_exported = |version: u64| {
        library.defines(crate::text::Text::<32>::new().and("ncclProfiler_v").and_number(version).as_c_str())
    };
    (1..=12).any(is_exported) && !library.defines(c"gputally_region_begin")
}
