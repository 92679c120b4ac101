//! Tells the user's own code from libraries.

use std::sync::Arc;

use super::Frame;
use crate::process_facts::Place;

/// Runtimes are often built by their users, with debug information, so their paths do not give them away.
const RUNTIMES: [&str; 32] = [
    "ld-",
    "libc.",
    "libc-",
    "libm.",
    "libpthread",
    "libgcc",
    "libstdc++",
    "libc++",
    "libgfortran",
    "libgomp",
    "libomp",
    "libiomp",
    "libmpi",
    "libopen-",
    "libpmi",
    "mca_",
    "libevent",
    "libuc",
    "libfabric",
    "libnccl",
    "librccl",
    "libcu",
    "libamdhip",
    "libhsa",
    "libOpenCL",
    "libpocl",
    "libtorch",
    "libc10",
    "libopenblas",
    "libpetsc",
    "libhdf5",
    "libgputally",
];

fn is_installed(path: &str) -> bool {
    ["/site-packages/", "/dist-packages/", "/lib/python2", "/lib/python3", "/lib64/python2", "/lib64/python3"]
        .iter()
        .any(|part| path.contains(part))
}

impl Frame {
    /// A frame of native code. `path` is that of its module, and `is_program` says that this is no library.
    pub fn native(place: Place, path: &str, is_program: bool) -> Self {
        let is_library = is_installed(path)
            || ["/lib", "/usr/lib"].iter().any(|start| path.starts_with(start))
            || RUNTIMES.iter().any(|start| place.module.starts_with(start));
        // A shell or a launcher is no more the user's than a library is.
        let is_program =
            is_program && !["/bin/", "/usr/bin/", "/usr/sbin/"].iter().any(|it| path.starts_with(it));
        // A program holds start-up code, and what it has inlined from the system's headers.
        let is_systems = place.file.starts_with("/usr/include/")
            || place.file.contains("/include/c++/")
            || &*place.function == "_start"
            || ["std::", "__libc_"].iter().any(|start| place.function.starts_with(start));
        let is_own = !is_systems
            && !place.is_in_interpreter()
            && (is_program || !is_library && !place.file.is_empty());
        Self { place, is_python: false, is_own }
    }

    /// A frame of Python.
    pub fn python(function: Arc<str>, file: Arc<str>, line: Option<u32>) -> Self {
        let is_own = !is_installed(&file) && !file.starts_with('<');
        Self {
            place: Place { function, file, line, module: "python".into(), address: 0 },
            is_python: true,
            is_own,
        }
    }
}
