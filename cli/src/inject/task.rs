//! The variables for a task of Slurm's, as the lines that a TaskProlog prints.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result};
use gputally_daemon::settings::Slurm;

use super::{CUDA_HIP_LEVEL, Variables, hooks_for, others, sockets};
use crate::arguments::DEFAULT_RUNTIME_DIR;

/// Slurm reads its TaskProlog's lines into 4,096 bytes.
const LONGEST_LINE: usize = 4000;
const LEVEL: &str = "GPUTALLY_LEVEL";

/// It runs for the batch script and again for each task, which has the script's variables.
pub fn task_prolog(shim: &Path, site: &Slurm, runtime_dir: &Path) -> Result<Vec<u8>> {
    let now = |name| env::var_os(name).filter(|value| !value.is_empty());
    let chosen = now(LEVEL).map(|level| level.to_ascii_lowercase());
    // As in the shim, a level that is not known may well be an attempt to opt out.
    let is_on = chosen.as_ref().map_or(site.inject, |level| level == "states" || level == "full");
    let cuda_hip_level = now(CUDA_HIP_LEVEL).unwrap_or_else(|| site.cuda_hip_level.into());

    let mut variables = if is_on {
        // The loader would complain in every program of a file that is not there.
        std::fs::File::open(shim).with_context(|| format!("cannot read the shim {}", shim.display()))?;
        hooks_for(shim, &of_task)?
    } else {
        without_shim()
    };
    if runtime_dir != Path::new(DEFAULT_RUNTIME_DIR) {
        variables.push(sockets(None, runtime_dir)?);
    }
    let level = if is_on { chosen.unwrap_or_default() } else { "off".into() };
    // `apptainer --cleanenv` passes on only these. Under the plain names it would warn of a later change.
    variables.extend([
        ("APPTAINERENV_GPUTALLY_TASK_LEVEL", level),
        ("APPTAINERENV_GPUTALLY_TASK_CUDA_HIP_LEVEL", cuda_hip_level.clone()),
        (CUDA_HIP_LEVEL, cuda_hip_level),
    ]);
    Ok(variables.iter().filter_map(|(name, value)| line(name, value)).flatten().collect())
}

/// The hook renames `LD_PRELOAD`, so that the task's libraries are not loaded into this program.
fn of_task(name: &str) -> Option<OsString> {
    let aside = env::var_os("GT_PRELOAD").filter(|_| name == "LD_PRELOAD");
    aside.or_else(|| env::var_os(name))
}

/// The hooks that name the shim, less the shim.
fn without_shim() -> Variables {
    let hooks = ["LD_PRELOAD", "OPENCL_LAYERS", "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"];
    let stripped = |name| {
        let (now, separators) = (of_task(name)?, if name == "LD_PRELOAD" { &b": "[..] } else { b":" });
        let names_shim = now.as_bytes().split(|byte| separators.contains(byte)).any(super::is_shim);
        names_shim.then(|| (name, OsString::from_vec(others(&now, separators).join(&b':'))))
    };
    hooks.into_iter().filter_map(stripped).collect()
}

/// Slurm takes the rest of the line as it is. A value that no line can hold stays as it was.
fn line(name: &str, value: &OsStr) -> Option<Vec<u8>> {
    if value.is_empty() {
        return of_task(name).map(|_| format!("unset {name}\n").into());
    }
    let fits = value.len() < LONGEST_LINE && !value.as_bytes().contains(&b'\n');
    fits.then(|| [format!("export {name}=").as_bytes(), value.as_bytes(), b"\n"].concat())
}
