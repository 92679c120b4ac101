//! PBS: `PREFIX.service/jobid/JOB`, and in older versions `pbspro/JOB` or `PREFIX.slice/PREFIX-JOB.slice`.

use super::{Grant, Numbering, Scheduler, Variables};
use crate::jobs::service::unescaped;

pub(super) struct Pbs;

impl Scheduler for Pbs {
    fn source(&self) -> &'static str {
        "pbs"
    }

    fn job(&self, above: &[&str], folder: &str) -> Option<String> {
        let id = match above {
            [.., service, "jobid"] if service.ends_with(".service") => folder.to_owned(),
            [.., "pbspro"] => folder.to_owned(),
            // Any slice's children are named so, as `user-1000.slice` is.
            [.., slice] if slice.starts_with("pbs") => {
                let rest = folder.strip_prefix(slice.strip_suffix(".slice")?)?;
                unescaped(rest.strip_prefix('-')?.strip_suffix(".slice")?)
            }
            _ => return None,
        };
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_[]".contains(&byte));
        let is_id = is_plain && id.starts_with(|first: char| first.is_ascii_digit());
        (is_id && !id.ends_with(".orphan")).then_some(id)
    }

    fn marker(&self) -> Option<&'static str> {
        Some("PBS_JOBID")
    }

    /// Its cgroups hook writes UUIDs.
    fn grant(&self, variables: Variables) -> Grant {
        Grant::of(variables.visible_devices(), Numbering::Unknown)
    }

    fn nodes(&self, variables: Variables) -> Option<u32> {
        variables.number("PBS_NUM_NODES")
    }
}
