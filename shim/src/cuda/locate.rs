//! Finds a libcupti without changing which one the job itself gets.

use core::ffi::CStr;

use crate::os::libc::variable;
use crate::os::loader::{self, Library, Path};
use crate::text::{Message, Text, contains};

const FIRST_MAJOR: u32 = 11;

/// Where CUPTI lies, seen from a directory that holds libcudart: in conda and NVIDIA's newer wheels,
/// in its older wheels, and in a toolkit with and without `targets/`.
const BESIDE_RUNTIME: [&str; 4] =
    ["", "/../../cuda_cupti/lib", "/../extras/CUPTI/lib64", "/../../../extras/CUPTI/lib64"];
const IN_TOOLKIT: [&str; 3] = ["/extras/CUPTI/lib64", "/lib64", "/lib"];
/// The loader's own search is not used: it would give what it found to every later user of the name.
/// The last is where a site puts one for containers.
const SYSTEM: [&str; 5] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/lib/gputally/cupti",
];
/// A function that every libcupti has, and the shim does not wrap.
const MARK: &CStr = c"cuptiGetCallbackName";

/// The copy that the job has loaded, else the configured one, else the newest that the driver can run.
pub fn cupti(driver_version: u32) -> Result<Library, Message> {
    if let Some(loaded) = holder(MARK) {
        return Ok(loaded);
    }
    if let Some(path) = variable(c"GPUTALLY_CUPTI") {
        let failure =
            || Message::new().and("GPUTALLY_CUPTI names no libcupti that loads: ").and(path.to_bytes());
        return load_unlisted(path).ok_or_else(failure);
    }
    let newest = (driver_version / 1000).clamp(FIRST_MAJOR, 99);
    let names = || {
        let name = |major: u32| Text::<32>::new().and("libcupti.so.").and_number(major.into());
        (FIRST_MAJOR..=newest)
            .rev()
            .map(move |major| name(major).and(if major == FIRST_MAJOR { ".8" } else { "" }))
    };
    let within = |directory: &[u8], below: &[&str], load: fn(&CStr) -> Option<Library>| {
        let path = |below, name: &Text<32>| Path::new().and(directory).and(below).and("/").and(name);
        names().find_map(|name| below.iter().find_map(|below| load(path(below, &name).as_c_str())))
    };

    let beside_runtime = || {
        let runtime = holder(c"cudaRuntimeGetVersion")?.path()?;
        let directory = runtime.as_ref().rsplitn(2, |&byte| byte == b'/').nth(1)?;
        // Among the job's own wheels it is PyTorch's too, which may load it by path and then need its soname.
        within(
            directory,
            &BESIDE_RUNTIME,
            if contains(directory, b"/nvidia/cu") { Library::load } else { load_unlisted },
        )
    };
    let on_library_path = || {
        let directories = variable(c"LD_LIBRARY_PATH")?.to_bytes().split(|&byte| byte == b':');
        directories
            .filter(|directory| !directory.is_empty())
            .find_map(|directory| within(directory, &[""], load_unlisted))
    };
    let in_toolkit = || {
        let roots =
            [variable(c"CUDA_HOME"), variable(c"CUDA_PATH"), Some(c"/usr/local/cuda"), Some(c"/opt/cuda")];
        roots.into_iter().flatten().find_map(|root| within(root.to_bytes(), &IN_TOOLKIT, load_unlisted))
    };
    let in_system = || within(b"", &SYSTEM, load_unlisted);
    beside_runtime().or_else(on_library_path).or_else(in_toolkit).or_else(in_system).ok_or_else(|| {
        Message::new()
            .and("no libcupti was found; install the CUDA toolkit's CUPTI or `pip install nvidia-cuda-cupti")
            .and(match newest {
                11 => "-cu11",
                12 => "-cu12",
                _ => "",
            })
            .and("`, and name its libcupti.so in GPUTALLY_CUPTI")
    })
}

/// The loaded library that defines a symbol.
fn holder(name: &CStr) -> Option<Library> {
    Library::around(loader::libraries().find_map(|library| library.symbol(name))?.addr().get())
}

/// A later `import torch` asks for "libcupti.so.N" and would be given this copy, whose release may
/// lack what PyTorch needs. With its soname hidden, the job loads its own as it always did.
fn load_unlisted(path: &CStr) -> Option<Library> {
    let library = Library::load(path).filter(|library| library.symbol(MARK).is_some())?;
    if let Some(image) = library.image() {
        image.hide_soname();
    }
    Some(library)
}
