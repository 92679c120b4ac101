//! The variables that put the shim into a process, for `run`, `env` and Slurm's TaskProlog.

mod files;
mod platforms;
mod task;
pub mod unpack;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path};

use anyhow::{Result, bail, ensure};

pub use self::task::task_prolog;

pub type Variables = Vec<(&'static str, OsString)>;

pub const CUDA_HIP_LEVEL: &str = "GPUTALLY_CUDA_HIP_LEVEL";
const NCCL_THREAD_NAMES: &str = "NCCL_SET_THREAD_NAME";

/// Sanitizer runtimes stop a program in which they are not the first library.
const SANITIZERS: [&str; 6] = ["libasan.", "libhwasan.", "liblsan.", "libtsan.", "libubsan.", "libclang_rt."];

/// Unpacks the shim, and gives the hooks' values with it added to what they are now.
pub fn hooks() -> Result<Variables> {
    check_level()?;
    hooks_for(&unpack::shim()?, &|name| env::var_os(name))
}

/// The same for a shim that is in place, and a process with the `inherited` environment.
pub fn hooks_for(shim: &Path, inherited: &dyn Fn(&str) -> Option<OsString>) -> Result<Variables> {
    let now = |name| inherited(name).unwrap_or_default();
    let mut variables = vec![
        ("LD_PRELOAD", preload(&now("LD_PRELOAD"), &platforms::preload_entry(shim, inherited))),
        ("OPENCL_LAYERS", layers(&now("OPENCL_LAYERS"), shim)),
    ];
    if wants_nvtx(&now("GPUTALLY_NVTX"))? {
        let hook = now("NVTX_INJECTION64_PATH");
        if !is_other_tool(&hook) {
            variables.extend([("GPUTALLY_NVTX", "1".into()), ("NVTX_INJECTION64_PATH", shim.into())]);
        } else {
            eprintln!(
                "gputally: NVTX_INJECTION64_PATH names another tool, so NVTX ranges will not be regions"
            );
        }
    }
    if !is_other_tool(&now("CUDA_INJECTION64_PATH")) {
        variables.push(("CUDA_INJECTION64_PATH", shim.into()));
    }
    // Only their names tell NCCL's threads, which spin while it waits, from the program's.
    if now(NCCL_THREAD_NAMES).is_empty() {
        variables.push((NCCL_THREAD_NAMES, "1".into()));
    }
    Ok(variables)
}

/// The tool that has CUDA's one hook already, and keeps it.
pub fn other_cuda_tool() -> Option<OsString> {
    env::var_os("CUDA_INJECTION64_PATH").filter(|path| is_other_tool(path))
}

fn is_other_tool(hook: &OsStr) -> bool {
    !hook.is_empty() && !is_shim(hook.as_bytes())
}

/// `GPUTALLY_SOCKETS`: the private daemon's socket, if any, then those that are listed now or else the node's.
pub fn sockets(private_dir: Option<&Path>, node_dir: &Path) -> Result<(&'static str, OsString)> {
    const NAME: &str = "GPUTALLY_SOCKETS";
    let socket = |dir: &Path| {
        let socket = path::absolute(dir.join("shim.sock"))?.into_os_string();
        let has_colon = socket.as_bytes().contains(&b':');
        ensure!(!has_colon, "{NAME} cannot carry {}, which has a colon", dir.display());
        Ok(socket)
    };
    let listed = env::var_os(NAME).filter(|list| !list.is_empty()).map_or_else(|| socket(node_dir), Ok)?;
    let sockets: Vec<_> = private_dir.map(socket).transpose()?.into_iter().chain([listed]).collect();
    Ok((NAME, sockets.join(OsStr::new(":"))))
}

/// `export` lines for a POSIX shell.
pub fn exports(variables: &Variables) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    for (name, value) in variables {
        lines.extend(format!("export {name}=").bytes());
        lines.extend(&*shlex::bytes::try_quote(value.as_bytes())?);
        lines.push(b'\n');
    }
    Ok(lines)
}

/// The shim cannot complain about a value, so it is checked here.
fn check_level() -> Result<()> {
    match env::var_os("GPUTALLY_LEVEL") {
        Some(level) if !["", "off", "states", "full"].iter().any(|known| level == *known) => {
            bail!("GPUTALLY_LEVEL is \"{}\"; set it to off, states or full, or unset it", level.display())
        }
        _ => Ok(()),
    }
}

fn wants_nvtx(value: &OsStr) -> Result<bool> {
    match value.to_ascii_lowercase().as_bytes() {
        b"1" | b"true" | b"yes" | b"on" => Ok(true),
        b"" | b"0" | b"false" | b"no" | b"off" => Ok(false),
        _ => bail!("GPUTALLY_NVTX is \"{}\"; set it to 1 or 0, or unset it", value.display()),
    }
}

fn preload(now: &OsStr, shim: &Path) -> OsString {
    let mut entries = others(now, b": ");
    let is_sanitizer =
        |entry: &[u8]| SANITIZERS.iter().any(|name| file_name(entry).starts_with(name.as_bytes()));
    let place = entries.iter().take_while(|entry| is_sanitizer(entry)).count();
    entries.insert(place, shim.as_os_str().as_bytes());
    OsString::from_vec(entries.join(&b':'))
}

fn layers(now: &OsStr, shim: &Path) -> OsString {
    let mut entries = others(now, b":");
    entries.insert(0, shim.as_os_str().as_bytes());
    OsString::from_vec(entries.join(&b':'))
}

/// The entries of a list, less any version of the shim.
fn others<'a>(list: &'a OsStr, separators: &[u8]) -> Vec<&'a [u8]> {
    let entries = list.as_bytes().split(|byte| separators.contains(byte));
    entries.filter(|entry| !entry.is_empty() && !is_shim(entry)).collect()
}

fn is_shim(entry: &[u8]) -> bool {
    file_name(entry) == unpack::FILE_NAME.as_bytes()
}

fn file_name(entry: &[u8]) -> &[u8] {
    entry.rsplit(|&byte| byte == b'/').next().unwrap_or(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shim_is_preloaded_once_and_first_but_for_a_sanitizer() {
        let shim = Path::new("/new/libgputally.so");
        for (before, after) in [
            ("", "/new/libgputally.so"),
            ("a.so  b.so:", "/new/libgputally.so:a.so:b.so"),
            ("a.so:/old/libgputally.so libgputally.so", "/new/libgputally.so:a.so"),
            ("/x/notlibgputally.so", "/new/libgputally.so:/x/notlibgputally.so"),
            ("/lib/libasan.so.8 a.so", "/lib/libasan.so.8:/new/libgputally.so:a.so"),
            ("libclang_rt.asan-x86_64.so", "libclang_rt.asan-x86_64.so:/new/libgputally.so"),
        ] {
            assert_eq!(preload(before.as_ref(), shim), after);
            assert_eq!(preload(after.as_ref(), shim), after);
        }
    }

    #[test]
    fn a_layer_may_have_a_space_in_its_path() {
        let list = layers("/my layers/a.so:/old/libgputally.so".as_ref(), Path::new("/new/libgputally.so"));
        assert_eq!(list, "/new/libgputally.so:/my layers/a.so");
    }
}
