//! Builds the C workloads and fake libraries under `tests/`, each once in a run.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

/// Compiles `tests/<source>` with the system's compiler.
pub fn compile(source: &str, flags: &[&str]) -> PathBuf {
    compile_with("cc", source, flags)
}

/// The result is named after the source, less `.c`, in a directory of its own.
pub fn compile_with(compiler: &str, source: &str, flags: &[&str]) -> PathBuf {
    static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

    let mut hasher = DefaultHasher::new();
    (compiler, source, flags).hash(&mut hasher);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:016x}", hasher.finish()));
    let output = directory.join(Path::new(source).file_stem().unwrap());

    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(&output) {
        std::fs::create_dir_all(&directory).unwrap();
        // Another run of the tests may be using the file.
        let draft = directory.join(format!("{}.draft", std::process::id()));
        let mut command = Command::new(compiler);
        command.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&draft);
        super::finish(command.arg(super::repo("tests").join(source)).args(flags)).succeeded();
        std::fs::rename(draft, &output).unwrap();
        built.insert(output.clone());
    }
    output
}
