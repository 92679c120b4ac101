//! What the end-to-end tests share.

mod compile;
mod daemon;
mod mpi;
mod needs;
mod process;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use compile::{compile, compile_with};
pub use daemon::Daemon;
pub use mpi::{Mpi, compile_serial};
pub(crate) use needs::case;
pub use needs::{Need, trial};
pub use process::{Finished, Running, finish, gputally, measure, measure_with, shim};
pub use serde_json::Value;

/// A path inside the checkout.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// A path inside the directory that `scripts/setup.sh` fills with test tools.
pub fn tools(path: &str) -> PathBuf {
    repo(".tools").join(path)
}

/// A fresh directory that every user may enter, with a path short enough for sockets.
pub fn scratch() -> tempfile::TempDir {
    use std::os::unix::fs::PermissionsExt;
    let open = std::fs::Permissions::from_mode(0o755);
    tempfile::Builder::new().prefix("gputally-test-").permissions(open).tempdir().unwrap()
}

/// Polls until `probe` gives a value. The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// A number in protobuf JSON, which writes 64-bit integers as strings. Absence is a failure.
#[track_caller]
pub fn number(value: &Value) -> f64 {
    let parsed = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    parsed.unwrap_or_else(|| panic!("expected a number, found {value}"))
}

/// The items of a repeated field.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn assert_near(what: &str, actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{what} is {actual}, not {expected} +- {tolerance}");
}
