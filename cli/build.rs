//! Builds `libgputally.so`, which the binary carries inside it.
//!
//! The shim and `abi` depend on no other crate, so `rustc` is called directly: a nested Cargo would
//! resolve the whole workspace again, which needs the registry during `cargo install`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The only library that the shim needs. musl's loader answers to this name too.
const NEEDED: &str = "libc.so.6";
/// The shim's indirect function, which `shim/src/sanitizer.rs` explains.
const INDIRECT: &str = "_dl_debug_addr";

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
    link.arg("-Clink-arg=-Wl,-soname,libgputally.so,-z,nodelete,-z,now,--no-as-needed");
    // The linker binds every other reference to the shim's own functions.
    let for_loader = out.join("left-to-the-loader.list");
    std::fs::write(&for_loader, format!("{{ {INDIRECT}; }};")).expect("OUT_DIR is writable");
    link.arg(format!("-Clink-arg=-Wl,--dynamic-list={}", for_loader.display()));
    link.arg(format!("-Clink-arg={}", empty_library(&out, NEEDED, &[]).display()));
    run(&mut link);

    let mut bytes = std::fs::read(&library).expect("rustc wrote the shim");
    protect(&mut bytes, INDIRECT).expect("the shim exports its indirect function");
    std::fs::write(&library, &bytes).expect("OUT_DIR is writable");

    // The panic handler calls this undefined symbol, so it is imported only if a panic is reachable.
    let marker = b"gputally_shim_can_panic";
    assert!(
        !bytes.windows(marker.len()).any(|window| window == marker),
        "the shim can panic; find the caller with `objdump -dC {} | grep -B30 'call.*\\(panic\\|_fail\\)'`",
        library.display()
    );
    println!("cargo::rustc-env=GPUTALLY_SHIM={}", library.display());

    // A linker that the user has chosen, such as mold, may not read such scripts.
    if variable("PROFILE") == "release" && !variable("CARGO_ENCODED_RUSTFLAGS").contains("link") {
        let script = manifest.join("code-order.ld");
        println!("cargo::rerun-if-changed={}", script.display());
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }

    if variable("CARGO_CFG_TARGET_ARCH") == "x86_64" {
        let stand_in = empty_library(&out, "libgputally.so", &["-m32", "-s", "-Wl,-z,noexecstack"]);
        println!("cargo::rustc-env=GPUTALLY_32_BIT_STAND_IN={}", stand_in.display());
    }
}

/// Gives a symbol protected visibility, so that a second copy of the shim does not bind to the first one's.
/// If the source asked for that, the linker would make a kind of relocation that musl refuses.
fn protect(library: &mut [u8], name: &str) -> Option<()> {
    const VISIBILITY_OFFSET: u64 = 5;
    let file = elf::ElfBytes::<elf::endian::AnyEndian>::minimal_parse(library).ok()?;
    let (symbols, strings) = file.dynamic_symbol_table().ok()??;
    let index = symbols.iter().position(|symbol| strings.get(symbol.st_name as usize).ok() == Some(name))?;
    let table = file.section_header_by_name(".dynsym").ok()??;
    let place = table.sh_offset + index as u64 * table.sh_entsize + VISIBILITY_OFFSET;
    library[usize::try_from(place).ok()?] = elf::abi::STV_PROTECTED;
    Some(())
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
fn empty_library(out: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let path = out.join(format!("empty-{name}"));
    let mut command = Command::new(linker());
    command.args(["-shared", "-nostdlib", "-xc", "/dev/null"]).arg(format!("-Wl,-soname,{name}"));
    run(command.args(flags).arg("-o").arg(&path));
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
