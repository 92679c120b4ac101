//! Builds `libgputally.so`, which the binary carries inside it.
//!
//! The shim and `abi` depend on no other crate, so `rustc` is called directly: a nested Cargo would
//! resolve the whole workspace again, which needs the registry during `cargo install`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The only libraries that the shim needs. musl's loader answers to these names too.
const NEEDED: [&str; 3] = ["libc.so.6", "libdl.so.2", "libpthread.so.0"];

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let manifest = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let (abi, shim) = (manifest.with_file_name("abi/src"), manifest.with_file_name("shim/src"));
    println!("cargo::rerun-if-changed={}", abi.display());
    println!("cargo::rerun-if-changed={}", shim.display());

    let rlib = out.join("libgputally_abi.rlib");
    run(rustc(&abi).args(["--crate-name=gputally_abi", "--crate-type=rlib", "-o"]).arg(&rlib));

    let library = out.join("libgputally.so");
    let mut link = rustc(&shim);
    link.args(["--crate-name=gputally", "--crate-type=cdylib", "--cfg=standalone", "-Clto=fat", "-o"]);
    link.arg(&library).arg("--extern").arg(format!("gputally_abi={}", rlib.display()));
    link.args(["-Cstrip=debuginfo", "-Clink-arg=-nostartfiles"]).arg(format!("-Clinker={}", linker()));
    // Plain `-Bsymbolic` would also have `dlsym` find the shim's definitions before earlier ones.
    link.arg("-Clink-arg=-Wl,-soname,libgputally.so,-z,nodelete,-z,now,-Bsymbolic-functions,--no-as-needed");
    for name in NEEDED {
        link.arg(format!("-Clink-arg={}", empty_library(&out, name).display()));
    }
    run(&mut link);

    // The panic handler calls this undefined symbol, so it is imported only if a panic is reachable.
    let marker = b"gputally_shim_can_panic";
    let bytes = std::fs::read(&library).expect("rustc wrote the shim");
    assert!(
        !bytes.windows(marker.len()).any(|window| window == marker),
        "the shim can panic; find the caller with `objdump -dC {} | grep -B30 'call.*\\(panic\\|_fail\\)'`",
        library.display()
    );
    println!("cargo::rustc-env=GPUTALLY_SHIM={}", library.display());
}

fn rustc(source: &Path) -> Command {
    let mut command = Command::new(variable("RUSTC"));
    command.arg(source.join("lib.rs")).arg("--target").arg(variable("TARGET"));
    command.args(["--edition=2024", "-Copt-level=3", "-Ccodegen-units=1", "-Cpanic=abort"]);
    // The host's exceptions and thread cancellation must be able to unwind through a wrapper.
    command.arg("-Cforce-unwind-tables=yes");
    command
}

/// A library with a name and no symbols. Linking against it leaves every import unversioned.
fn empty_library(out: &Path, name: &str) -> PathBuf {
    let path = out.join(format!("empty-{name}"));
    let mut command = Command::new(linker());
    command.args(["-shared", "-nostdlib", "-xc", "/dev/null"]).arg(format!("-Wl,-soname,{name}"));
    run(command.arg("-o").arg(&path));
    path
}

fn linker() -> String {
    env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
